"""Sums and quadrature over the missing values."""
