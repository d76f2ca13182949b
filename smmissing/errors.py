"""The library's exceptions and warnings."""


class SmmissingError(ValueError):
    """Base of every error that smmissing raises about data, formulas or fits."""


class DataError(SmmissingError):
    """A column or argument holds values that cannot be used as they are."""


class FormulaError(SmmissingError):
    """A formula cannot be read, or would not mean what it seems to."""


class IdentificationError(SmmissingError):
    """The data cannot answer the question that was asked."""


class ConvergenceError(SmmissingError):
    """An iterative fit found no solution."""


class SizeLimitError(SmmissingError):
    """The request is past a stated size limit."""


class SmmissingWarning(UserWarning):
    """Base of every warning that smmissing gives."""


class DataWarning(SmmissingWarning):
    """The data look like a mistake, but may be meant."""


class ConvergenceWarning(SmmissingWarning):
    """A sampler or an integral stopped short of its accuracy target."""
