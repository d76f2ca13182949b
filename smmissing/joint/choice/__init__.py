"""Choosing each conditional model's terms and distribution from the data."""
