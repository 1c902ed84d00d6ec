"""Regression of a series on its covariates."""
