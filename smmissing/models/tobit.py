"""Censored and bracketed outcomes: a normal linear model for a latent value (Tobin 1958; Stewart 1983)."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from smmissing.analysis.censored import LatentRegression
from smmissing.data.completion import Cells
from smmissing.data.design import Design, parse_formula, quote
from smmissing.data.expression import Values
from smmissing.data.intake import DataOptions, Intake
from smmissing.data.outcome import Outcome, compile_formula, require_in_range
from smmissing.data.source import Source
from smmissing.distributions.censored import Censored
from smmissing.distributions.intervals import IntervalCensored
from smmissing.distributions.scales import Scale
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.imputation.layout import Layout
from smmissing.imputation.setup import Setup, set_up
from smmissing.joint.formula_plan import Models
from smmissing.joint.plan import Plan
from smmissing.models.base import ALL_METHODS, StandardModel, constructor
from smmissing.numerics.families import resolve_family
from smmissing.numerics.intervals import NORMAL
from smmissing.numerics.means import MeanFunction, Means
from smmissing.results.records import Description

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CensoredMean(MeanFunction):
    """The mean of the outcome as it is recorded, between the two `limits`."""

    def __init__(self, width: int, limits: tuple[float, float]) -> None:
        super().__init__(np.eye(width + 1), 1, width)
        self._limits, self.is_linear = limits, bool(np.isinf(limits).all())

    def unit(self, shape: np.ndarray) -> np.ndarray:
        return np.exp(shape[0])

    def __call__(self, eta: np.ndarray, shape: np.ndarray) -> Means:
        scale, value, in_eta, in_scale = np.exp(shape), eta.copy(), np.ones_like(eta), np.zeros_like(eta)
        for side, limit in zip((1, -1), self._limits, strict=True):
            if np.isfinite(limit):
                z = side * (limit - eta) / scale
                beyond, height = ndtr(z), NORMAL.density(z)
                value += side * scale * (z * beyond + height)
                in_eta -= beyond
                in_scale += side * scale * height
        return Means(value, in_eta[None], in_scale[None])


@dataclass(frozen=True, eq=False, kw_only=True)
class Tobit(LatentRegression):
    """The outcome is recorded at a limit when the latent value is at or beyond it."""

    title = "Tobit regression"

    limits: tuple[float, float] = (-np.inf, np.inf)

    @property
    def means(self) -> MeanFunction:
        return CensoredMean(len(self.design.names), self.limits)

    def describe(self, method: str) -> Description:
        y, (left, right) = self.outcome.observed, self.limits
        sides = {f"At or below {left:g}": (left, y <= left), f"At or above {right:g}": (right, y >= right)}
        counts = {label: int(rows.sum()) for label, (limit, rows) in sides.items() if np.isfinite(limit)}
        return super().describe(method).adding(statistics=counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bracketed(Tobit):
    """The outcome is a variable of the source that codes the interval in the user's two columns, `ends`."""

    title = "Interval regression"
    has_residuals = False

    law: IntervalCensored
    ends: tuple[str, str]


@dataclass(frozen=True, eq=False, kw_only=True)
class _BracketLayout(Layout):
    """Writes an imputed interval to its two columns."""

    analysis: Bracketed

    def cells(self, plan: Plan, values: Values, number: int) -> Cells:
        name, source = self.analysis.outcome.variables[0], self.source
        others = Layout(source, columns=tuple(column for column in self.columns if column != name))
        cells = dict(others.cells(plan, {key: each for key, each in values.items() if key != name}, number))
        if name in values:
            missing = source.variable(name).missing
            for column, ends in zip(
                self.analysis.ends, self.analysis.law.ends(values[name][missing]), strict=True
            ):
                cells[source.label(column)] = pd.Series(ends, index=source.rows[missing])
        return cells


@set_up.register
def _set_up(analysis: Bracketed, models: Models) -> Setup:
    setup = set_up.dispatch(Tobit)(analysis, models)
    return replace(
        setup, layout=_BracketLayout(analysis.source, columns=setup.layout.columns, analysis=analysis)
    )


def _read_ends(call: ast.Call, source: Source) -> tuple[tuple[str, str], np.ndarray, np.ndarray]:
    """Return the two columns of ``Interval(low, high)``, in which infinity is an open end."""
    codes = [ast.unparse(argument) for argument in call.args]
    names = [ast.literal_eval(code[2:-1]) if code.startswith("Q(") else code for code in codes]
    if (
        len(names) != 2
        or call.keywords
        or not all(code.isidentifier() or code.startswith("Q(") for code in codes)
    ):
        raise FormulaError(f"Write Interval(low, high) with two columns, not {ast.unparse(call)!r}.")
    low, high = (source.numbers_with_infinity(name) for name in names)
    faults = {
        "has only one end": (np.isnan(low) != np.isnan(high), "Write an open end as -np.inf or np.inf."),
        "has its ends reversed": ((low > high) | (low == np.inf) | (high == -np.inf), "Correct these rows."),
    }
    for fault, (rows, remedy) in faults.items():
        if rows.any():
            raise DataError(f"{ast.unparse(call)} {fault} in {source.name_rows(rows)}. {remedy}")
    says_nothing = np.isinf(low) & np.isinf(high)
    return (names[0], names[1]), np.where(says_nothing, np.nan, low), np.where(says_nothing, np.nan, high)


def _bracketed(formula: str, call: ast.Call, intake: Intake) -> Bracketed:
    columns, low, high = _read_ends(call, intake.source)
    terms = parse_formula(formula)[1]
    if len(np.unique(np.r_[low[np.isfinite(low)], high[np.isfinite(high)]])) < 2:
        raise IdentificationError(
            f"The intervals of {ast.unparse(call)} have fewer than two distinct finite ends, so the scale is "
            "unknown. For a single threshold, use smm.probit."
        )
    law = IntervalCensored(low, high, NORMAL, centred=() in terms)
    intake.source, name = intake.source.with_variable(ast.unparse(call), law.pairs.observed)
    outcome, design = Outcome(quote(name), intake.source), Design(terms, intake.source)
    return Bracketed(
        source=intake.source,
        formula=formula,
        outcome=outcome,
        design=design,
        law=law,
        centre=law.centre,
        ends=columns,
    )


def _censored(formula: str, source: Source, left: float | None, right: float | None) -> Tobit:
    if left is None and right is None:
        raise TypeError(
            "Give left=, right= or both, as in left=0; or write the outcome as Interval(low, high)."
        )
    limits = (-np.inf if left is None else float(left), np.inf if right is None else float(right))
    outcome, design = compile_formula(formula, source)
    require_in_range(outcome, resolve_family("gaussian"), source)
    seen = outcome.observed[~np.isnan(outcome.observed)]
    if outcome.event is not None or not ((seen > limits[0]) & (seen < limits[1])).any():
        raise IdentificationError(
            f"None of the {len(seen)} values of {outcome.name!r} is a number strictly between the limits "
            f"{limits[0]:g} and {limits[1]:g}. Check them; they are on the scale of the formula's outcome."
        )
    seen = seen.clip(*limits)
    scale = Scale(centre=float(seen.mean()) * design.has_intercept, spread=float(seen.std()) or 1.0)
    law = Censored(scale, limits, limits)
    return Tobit(
        source=source,
        formula=formula,
        outcome=outcome,
        design=design,
        law=law,
        centre=scale.centre,
        limits=limits,
    )


@constructor
def tobit(
    formula: str,
    data: Any,
    left: float | None = None,
    right: float | None = None,
    **arguments: Unpack[DataOptions],
) -> StandardModel[Tobit]:
    """Set up a linear model for a censored or bracketed outcome, which like any covariate may be missing.

    Parameters
    ----------
    formula : str
        The outcome is one column, or ``Interval(low, high)`` of two. An open end is infinite, equal ends are
        an exact value, and a missing outcome has neither end.
    data : DataFrame
    left, right : float, optional
        For one column: a value at or beyond a limit says only that the latent value was there or beyond.
    **arguments
        ``auxiliary``, ``weights`` and ``groups``, as for `smmissing.glm`.

    Returns
    -------
    Model
        Its results have the latent value's coefficients, and then ``"log(scale)"``. With limits, predictions
        and margins are of the recorded outcome's mean; ``which="linear"`` predicts the latent one's.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.tobit("hrsemp ~ grant + lemploy", smm.datasets.load("jtrain"), left=0, groups="fcode")
    >>> list(model.fit("cc").params.index)
    ['Intercept', 'grant', 'lemploy', 'log(scale)']
    """
    intake, written = Intake(data, **arguments), parse_formula(formula)[0]
    call = ast.parse(written[0][0], mode="eval").body if len(written) == 1 and len(written[0]) == 1 else None
    if not (isinstance(call, ast.Call) and ast.unparse(call.func) == "Interval"):
        return StandardModel(_censored(formula, intake.source, left, right), intake, ALL_METHODS)
    if left is not None or right is not None:
        raise TypeError("An Interval outcome has its own ends, so it takes no left= or right=.")
    return StandardModel(_bracketed(formula, call, intake), intake, ALL_METHODS)
