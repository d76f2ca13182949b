"""Fitted results, their hypothesis tests and their summaries."""
