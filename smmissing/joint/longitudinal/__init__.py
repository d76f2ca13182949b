"""The sequential model for repeated measures."""
