"""The chain of conditional models, and how to integrate or sample its missing values."""
