"""Results and imputations as plain data, which outlives a release."""
