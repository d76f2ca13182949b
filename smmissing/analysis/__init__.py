"""The interface that every analysis model has, and that every method is written against."""
