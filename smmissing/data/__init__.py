"""Typed columns, patterns and compiled formulas: the only place that takes in user data."""
