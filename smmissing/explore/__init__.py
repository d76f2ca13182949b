"""Look at, test and simulate missingness."""
