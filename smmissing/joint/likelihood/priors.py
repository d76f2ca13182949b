"""Priors on the coefficients that users read: weak defaults, and their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smmissing.distributions.regression import Prior
from smmissing.errors import DataError, FormulaError
from smmissing.joint.likelihood.model import JointModel
from smmissing.joint.likelihood.readout import Readout, read_factor
from smmissing.joint.likelihood.selection_models import ByCoefficient, Selection
from smmissing.joint.sequential import Factor

# Prior sds of the linear predictor along any direction: in outcome sds, and on a logit or log scale.
_LINEAR_SD, _LINK_SD = 10.0, 5.0
_QUARTILE = 0.6744897501960817


@dataclass(frozen=True, eq=False)
class Stated:
    """The user's `distribution` for the coefficient ``row @ params + shift``.

    A normal distribution with the same quartiles stands in for it in the factor's `Prior`.
    """

    row: np.ndarray
    shift: float
    distribution: Any
    centre: float
    spread: float

    @classmethod
    def of(cls, readout: Readout, name: str, distribution: Any) -> Stated:
        quartiles = _quartiles(name, distribution)
        at, spread = readout.names.index(name), (quartiles[2] - quartiles[0]) / (2 * _QUARTILE)
        return cls(readout.matrix[at], float(readout.shift[at]), distribution, quartiles[1], spread)

    @property
    def is_normal(self) -> bool:
        return bool(self.distribution.dist.name == "norm")

    def excess(self, values: np.ndarray) -> np.ndarray:
        """Return the log density at these values of the coefficient, less that of the stand-in."""
        return self.distribution.logpdf(values) + 0.5 * np.square((values - self.centre) / self.spread)


def _quartiles(name: str, distribution: Any) -> np.ndarray:
    if not all(hasattr(distribution, method) for method in ("dist", "logpdf", "ppf")):
        raise TypeError(
            f"The prior for {name!r} must be a frozen continuous scipy distribution, such as "
            f"scipy.stats.norm(0, 2), not {distribution!r}."
        )
    quartiles = np.asarray(distribution.ppf([[0.25], [0.5], [0.75]]), dtype=float).ravel()
    if len(quartiles) != 3 or not (np.diff(quartiles) > 0).all():
        raise DataError(f"The prior for {name!r}, {spell(distribution)}, is no distribution of one number.")
    return quartiles


def spell(distribution: Any) -> str:
    arguments = [
        *map(str, distribution.args),
        *(f"{key}={value}" for key, value in distribution.kwds.items()),
    ]
    return f"{distribution.dist.name}({', '.join(arguments)})"


def _with_stated(prior: Prior, stated: Sequence[Stated]) -> Prior:
    """Replace the prior's margin for the stated coefficients, keeping that of the rest given them."""
    if not stated:
        return prior
    rows = np.array([own.row / own.spread for own in stated])
    centres = np.array([(own.centre - own.shift) / own.spread for own in stated])
    along = np.linalg.solve(prior.precision, rows.T)
    lengths = np.sqrt(np.einsum("ij,ji->i", rows, along))
    margin = np.linalg.inv(rows @ along / np.outer(lengths, lengths)) / np.outer(lengths, lengths)
    precision = prior.precision + rows.T @ (np.eye(len(rows)) - margin) @ rows
    mean = prior.mean + along @ margin @ (centres - rows @ prior.mean)
    return replace(prior, mean=mean, precision=(precision + precision.T) / 2)


def _is_contrast(factor: Factor) -> np.ndarray:
    """Mark the columns that compare groups, and whose meaning depends on no variable's origin."""
    grouping = {
        code
        for code, expression in factor.columns.design.expressions.items()
        if expression.levels is not None
        or len(np.unique(expression.observed[~np.isnan(expression.observed)])) == 2
    }
    sloped = {
        name for term in factor.terms if not grouping.issuperset(term.factors) for name in term.variables
    }
    marks = [bool(term.factors) and sloped.isdisjoint(term.variables) for term in factor.terms]
    return np.array(marks)[factor.columns.term_of]


def _default(model: JointModel) -> Prior:
    """Zellner's prior is on the linear predictor as a whole, so no unit, origin or coding changes it."""
    factor = model.sequential.factors[model.position]
    prior, width = factor.regression.prior, factor.width
    assert prior is not None
    sd = _LINEAR_SD if model.analysis.has_scale else _LINK_SD
    own = model.mean_squares(model.position) / sd**2 + 1e-16 * np.eye(width)
    if factor.columns.has_intercept and not model.analysis.has_scale:
        # That alone would let a rare level's log odds ratio run to dozens under separation.
        own[np.diag_indices(width)] += _is_contrast(factor) / sd**2
    free, precision = factor.regression.free[: factor.regression.n_coefficients], prior.precision.copy()
    precision[: free.sum(), : free.sum()] = np.kron(np.eye(len(factor.law.predictors)), own)[
        np.ix_(free, free)
    ]
    return replace(prior, precision=precision)


def _texts(readout: Readout, prior: Prior, stated: Mapping[str, Stated]) -> dict[str, str]:
    """Describe each coefficient's own prior, in the user's units."""
    sds = np.sqrt(
        np.abs(
            np.einsum("ij,ji->i", readout.matrix, np.linalg.pinv(prior.precision, 1e-15) @ readout.matrix.T)
        )
    )
    return {
        name: spell(stated[name].distribution)
        if name in stated
        else f"norm({mean:.3g}, {sd:.3g}), the default"
        for name, mean, sd in zip(
            readout.names, np.round(readout.values(prior.mean) / sds, 9) * sds + 0.0, sds, strict=True
        )
    }


@dataclass(frozen=True, eq=False)
class Priors:
    """A model with its priors in place.

    Attributes
    ----------
    others : dict
        By position of the factor, the stated priors that are not normal.
    texts : dict
        What to print.
    informed : dict
        By factor and column, the median of each stated prior on a selection coefficient of unseen values.
    """

    model: JointModel
    others: dict[int, list[Stated]]
    texts: dict[str, str]
    informed: dict[tuple[int, int], float]


def _find(name: str, names: Sequence[str]) -> str:
    for known in names:
        if "".join(known.split()) == "".join(str(name).split()):
            return known
    raise FormulaError(f"priors names {name!r}, which is not a coefficient. Use one of {list(names)}.")


def read_priors(priors: Mapping[str, Any] | None, names: Sequence[str]) -> dict[str, Any]:
    """Check the option ``priors``, and return it by the coefficients' own `names`."""
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError("priors must be a dict such as {'x': scipy.stats.norm(0, 2)}.")
    for name, distribution in (priors or {}).items():
        _quartiles(name, distribution)
    return {_find(name, names): prior for name, prior in (priors or {}).items()}


def set_priors(
    model: JointModel, priors: Mapping[str, Any] | None, selection_priors: ByCoefficient | None
) -> Priors:
    """Apply the options ``priors`` and ``selection_priors``."""
    wished = read_priors(priors, model.coefficients.names)
    jobs = [(model.position, "", model.coefficients, _default(model), wished)]
    given = dict(Selection.match(model.selections, selection_priors, "selection_priors"))
    for selection in model.selections:
        factor, held = model.sequential.factors[selection.position], selection.held(model.sequential)
        wished = {selection.names[column]: prior for column, prior in given.get(selection, {}).items()}
        if both := sorted(wished.keys() & held.keys()):
            raise FormulaError(
                f"The selection coefficient {both[0]!r} is both fixed and given a prior. Choose one."
            )
        assert factor.regression.prior is not None
        readout = read_factor(factor).renamed([name for name in selection.names if name not in held])
        jobs.append(
            (
                selection.position,
                f" in observing {selection.variable}",
                readout,
                factor.regression.prior,
                wished,
            )
        )
    others, texts = {}, {}
    for position, label, readout, default, wished in jobs:
        stated = {name: Stated.of(readout, name, distribution) for name, distribution in wished.items()}
        prior, factor = _with_stated(default, list(stated.values())), model.sequential.factors[position]
        factor = replace(factor, regression=replace(factor.regression, prior=prior))
        model = model.with_factor(position, factor, model.state.params[position])
        texts.update({name + label: text for name, text in _texts(readout, prior, stated).items()})
        if rest := [own for own in stated.values() if not own.is_normal]:
            others[position] = rest
    informed = {
        (selection.position, column): float(distribution.median())
        for selection, own in given.items()
        for column, distribution in own.items()
        if selection.unseen[column]
    }
    return Priors(model, others, texts, informed)
