"""Chained equations on arrays: each column given the others (van Buuren 2007)."""
