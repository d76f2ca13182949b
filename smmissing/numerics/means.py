"""What a regression predicts, as a function of its linear predictors: a mean, or each category's chance."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from smmissing.numerics.families import Family
from smmissing.numerics.links import IDENTITY, Link


class Means(NamedTuple):
    """Values (categories, ...), with slopes (categories, predictors, ...) and (categories, shape, ...)."""

    value: np.ndarray
    in_eta: np.ndarray
    in_shape: np.ndarray


class MeanFunction(ABC):
    """Predictions from linear predictors ``eta`` (predictors, ..., rows) and a ``shape`` (shape, ..., 1).

    Parameters
    ----------
    layout : ndarray
        Takes the parameters to each predictor's coefficients in turn, followed by the shape.
    n_predictors, width : int
        The number of linear predictors, and of the design's columns.
    """

    #: A label for each prediction of a row. A single mean has an empty one.
    categories: tuple[str, ...] = ("",)
    #: The scale on which a prediction is nearly normal.
    link: Link = IDENTITY
    is_linear = False

    def __init__(self, layout: np.ndarray, n_predictors: int, width: int) -> None:
        self.layout, self.n_predictors, self.width = layout, n_predictors, width

    @abstractmethod
    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means: ...

    def along(self, eta: np.ndarray, shape: np.ndarray, direction: np.ndarray) -> Means:
        """Return the derivative of each part of the answer, as `eta` moves in a `direction`."""
        size = np.abs(direction).max(axis=0)
        step = 1e-5 * self.unit(shape) / np.where(size > 0, size, 1.0)
        ahead, behind = self(eta + step * direction, shape), self(eta - step * direction, shape)
        return Means(*((after - before) / (2 * step) for after, before in zip(ahead, behind, strict=True)))

    def unit(self, shape: np.ndarray) -> np.ndarray | float:
        """Return a change in `eta` over which the function bends."""
        return 1.0

    def split(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients (predictors, ..., columns) and the shape, of one or many `params`."""
        natural, count = params @ self.layout.T, self.n_predictors * self.width
        coefficients = natural[..., :count].reshape(*params.shape[:-1], self.n_predictors, self.width)
        return np.moveaxis(coefficients, -2, 0), np.moveaxis(natural[..., count:], -1, 0)[..., None]

    def join(self, in_coefficients: np.ndarray, in_shape: np.ndarray) -> np.ndarray:
        """Turn derivatives (predictors, columns, ...) and (shape, ...) into those in the parameters."""
        flat = in_coefficients.reshape(-1, *in_coefficients.shape[2:])
        return self.layout.T @ np.concatenate([flat, in_shape])


class LinkMean(MeanFunction):
    """A GLM's mean; NaN where its family cannot have it."""

    def __init__(self, family: Family, width: int) -> None:
        super().__init__(np.eye(width), 1, width)
        self.link, self.is_linear = family.link, family.link.name == "identity"
        self._may_be_invalid = not (family.always_valid or self.is_linear)

    def _means(self, eta: np.ndarray, value: np.ndarray, slope: np.ndarray) -> Means:
        if self._may_be_invalid:
            is_valid = self.link.mean(eta) > 0
            value, slope = np.where(is_valid, value, np.nan), np.where(is_valid, slope, np.nan)
        return Means(value, np.broadcast_to(slope, eta.shape)[None], np.empty((1, 0, *eta.shape[1:])))

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        return self._means(eta, self.link.mean(eta), self.link.derivative(eta))

    def along(self, eta: np.ndarray, shape: np.ndarray, direction: np.ndarray) -> Means:
        link = self.link
        return self._means(eta, link.derivative(eta) * direction, link.second_derivative(eta) * direction)


class LogMean(MeanFunction):
    """The logarithm of another's predictions, for elasticities."""

    def __init__(self, inner: MeanFunction) -> None:
        super().__init__(inner.layout, inner.n_predictors, inner.width)
        self.categories, self._inner = inner.categories, inner

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        value, *slopes = self._inner(eta, shape)
        value = np.where(value > 0, value, np.nan)
        return Means(np.log(value), *(slope / value[:, None] for slope in slopes))

    def along(self, eta: np.ndarray, shape: np.ndarray, direction: np.ndarray) -> Means:
        (value, *slopes), (speed, *bends) = self._inner(eta, shape), self._inner.along(eta, shape, direction)
        value = np.where(value > 0, value, np.nan)
        rate = (speed / value)[:, None]
        parts = ((bend - slope * rate) / value[:, None] for slope, bend in zip(slopes, bends, strict=True))
        return Means(rate[:, 0], *parts)
