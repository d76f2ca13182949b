"""Marginal effects and predictive margins, averaged over the whole population."""
