"""Imputation without a formula: chained equations that keep curves and interactions."""
