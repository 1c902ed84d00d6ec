"""Regression of each horizon step on seasonal lags, calendar features and covariates."""
