"""Regression on data with missing values, in the style of statsmodels."""

import lazy_loader

__version__ = "0.4.0"

# The public names are in __init__.pyi. Each is imported when first used, so a fit loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
