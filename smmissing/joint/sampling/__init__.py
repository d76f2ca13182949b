"""Markov chain Monte Carlo for the missing values and the parameters."""
