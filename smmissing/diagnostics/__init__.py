"""Checks of a fit on the user's own data, and measures of its predictions."""
