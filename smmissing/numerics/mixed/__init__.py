"""Likelihoods of mixed models."""
