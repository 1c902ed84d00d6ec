"""Column roles, series ids, row times and covariates of a table."""
