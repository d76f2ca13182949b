"""Conditional distributions: the density of one variable given its linear predictors."""
