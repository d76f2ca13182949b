"""The joint model of ml and bayes: its maximum, its priors and its selection models."""
