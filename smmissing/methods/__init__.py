"""The ways to fit a model when values are missing."""
