"""How far the data must be from missing at random before a conclusion changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from smmissing.errors import DataError, SizeLimitError, SmmissingError
from smmissing.models.base import Model
from smmissing.results.base import Results
from smmissing.results.hypotheses import critical_value, two_sided_pvalue
from smmissing.results.imputed import ImputedResults
from smmissing.results.tipping import TippingResults
from smmissing.sensitivity.departures import DEPARTURES, ImputationShifts, Target, TippingRequest
from smmissing.sensitivity.grids import GridSearch, round_down, tipping_values
from smmissing.sensitivity.quantities import Term, Tracked, track
from smmissing.sensitivity.refits import Refits, split_by
from smmissing.sensitivity.surface import Inference, Surface

MOST_POINTS = 1001
#: The change, in standard errors, below which a further exact fit is not worth making.
TOLERANCE = 0.01


def tipping_point(
    model: Model | Results,
    term: Term,
    variable: str | Sequence[str],
    *,
    method: str | None = None,
    subgroup: str | Sequence[str] | None = None,
    by: str | None = None,
    null: float | None = None,
    label: str | None = None,
    grid: ArrayLike | None = None,
    points: int = 25,
    alpha: float = 0.05,
    exact: bool = False,
    **options: object,
) -> TippingResults:
    """Trace an estimate as the data depart from missing at random, and solve for where its verdict changes.

    Parameters
    ----------
    model : model or result
        Any model with the `method`, or a result to start from, with its method and options. The imputations
        of a result are reused.
    term : str or callable
        A coefficient, or one linear hypothesis such as ``"a - b"`` or ``"x = 1"``. Or a function from a fit
        to one row of results, such as ``lambda fit: fit.contrasts("arm").loc[12]``, or to one margin.
    variable : str, or two of them
        The incomplete variable, spelt as a key of ``delta``. Two give a two-dimensional analysis.
    method : {"mi", "conditional_mean", "ipw", "dr", "ml"}
        Under the first two the parameter shifts the imputed values. Under the others it is the change in the
        log-odds of being observed, per unit of the variable. The default for a model is "mi".
    subgroup : str, or two of them, optional
        The rows that it applies to, such as ``"arm == 'active'"``. Two give each its own parameter.
    by : str, optional
        A column with two values, short for those two subgroups.
    null : float, optional
        The value to test against, such as a non-inferiority margin. The default is 0, or 1 for a ratio.
    label : str, optional
        What summaries and plots call the term.
    grid : array, or two of them, optional
        The parameter's values. By default they are scaled to the data, and widened until the result tips.
    points : int
        The number of values in a default grid, along each dimension.
    alpha : float
        The significance level.
    exact : bool
        Refit at every value of the grid. By default a spline through a few fits gives the rest, and is
        checked against further fits.
    **options
        Options of ``fit``, such as ``m`` and ``rng``.

    Returns
    -------
    TippingResults

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.glm("wt82_71 ~ qsmk + age + sex", smm.datasets.load("nhefs"))
    >>> tipping = smm.tipping_point(model, "qsmk", "wt82_71", subgroup="qsmk == 1", rng=0)
    >>> bool(tipping.sign < tipping.significance < 0)
    True
    """
    critical_value(alpha, np.ones(1))
    if by is not None:
        if subgroup is not None:
            raise TypeError("Give by or subgroup, not both.")
        subgroup = split_by(_model_of(model).source, by)
    targets = _read_targets(variable, subgroup)
    _read_grids(grid, points, len(targets))
    request = TippingRequest(method or "mi", options, targets, partial(track, term, null=null))
    refits = _start_from(model, request, method) if isinstance(model, Results) else _depart(model, request)
    refits.tracked.label = label or refits.tracked.label
    return trace_tipping(refits, grid, points, alpha, exact)


def trace_tipping(
    refits: Refits, grid: ArrayLike | None, points: int, alpha: float, exact: bool
) -> TippingResults:
    """Follow any kind of refits over their grid. The other arguments are those of `tipping_point`."""
    grids = _read_grids(grid, points, len(refits.axes))
    surface, grids, error, notes = _trace(refits, grids, points, alpha, exact)
    return _results(refits, surface, grids, alpha, None if exact else error, notes)


def _model_of(start: Model | Results) -> Model:
    model = start.model if isinstance(start, Results) else start
    if not isinstance(model, Model):
        raise TypeError(
            f"tipping_point takes a model of smmissing or its fit, not this {type(start).__name__}."
        )
    return model


def _depart(model: Model, request: TippingRequest) -> Refits:
    if request.method not in DEPARTURES:
        raise ValueError(f"method must be one of {', '.join(map(repr, DEPARTURES))}, not {request.method!r}.")
    return DEPARTURES[request.method](_model_of(model), request)


def _start_from(result: Results, request: TippingRequest, method: str | None) -> Refits:
    fitted = result.request
    is_own = method in (None, result.method) and not set(request.options) - {"delta", "n_jobs"}
    if is_own and isinstance(result, ImputedResults):
        return ImputationShifts(result, request)
    if not is_own or fitted is None or fitted.method not in DEPARTURES:
        raise TypeError(
            f"Of fitted results, tipping_point reuses only those of {', '.join(DEPARTURES)}, as they are. "
            "Give it the model, with method= and the options of the fit."
        )
    own = {target.variable for target in request.targets}
    options = dict(fitted.options)
    if delta := options.pop("delta", None):
        options["delta"] = {name: shift for name, shift in delta.items() if name not in own}
    if result.description.seed is not None:
        options["rng"] = result.description.seed
    return _depart(
        _model_of(result), request._replace(method=fitted.method, options={**options, **request.options})
    )


def _read_targets(variable: str | Sequence[str], subgroup: str | Sequence[str] | None) -> list[Target]:
    variables, subgroups = ([v] if v is None or isinstance(v, str) else list(v) for v in (variable, subgroup))
    count = max(len(variables), len(subgroups))
    if count > 2 or not all(isinstance(v, str) for v in variables) or not variables or not subgroups:
        raise TypeError("Give one or two variables, and at most two subgroups.")
    if not all(rows is None or isinstance(rows, str) for rows in subgroups):
        raise TypeError("A subgroup is an expression in the columns, such as \"arm == 'active'\".")
    targets = list(
        map(Target, map(str, variables * (count // len(variables))), subgroups * (count // len(subgroups)))
    )
    if count == 2 and variables[0] == variables[-1] and (None in subgroups or subgroups[0] == subgroups[-1]):
        raise TypeError("Two dimensions need two variables, or two different subgroups.")
    return targets


def _read_grids(grid: ArrayLike | None, points: int, count: int) -> list[np.ndarray] | None:
    if not isinstance(points, Integral) or points < 3:
        raise ValueError(f"points must be a whole number, at least 3, not {points!r}.")
    grids = None
    if grid is not None:
        nested = list(grid) if np.iterable(grid) and any(np.ndim(each) for each in grid) else [grid] * count
        grids = [np.unique(np.asarray(each, dtype=float)) for each in nested]
        if len(grids) != count or not all(len(each) > 1 and np.isfinite(each).all() for each in grids):
            raise DataError(f"grid must hold two or more finite values for each of the {count} dimension(s).")
    if (size := max(map(len, grids)) if grids else points) > MOST_POINTS:
        raise SizeLimitError(
            f"The grid has {size:,} values along one dimension; the limit is {MOST_POINTS:,}."
        )
    return grids


def _trace(
    refits: Refits, grids: list[np.ndarray] | None, points: int, alpha: float, exact: bool
) -> tuple[Surface, list[np.ndarray], float | None, list[str]]:
    """Return the refined surface, its grids, its error (None if it has none) and notes."""
    axes = refits.axes
    is_rough, is_linear = any(axis.is_rough for axis in axes), refits.tracked.contrast is not None

    def tolerance() -> float:
        # Where values jump, each exact fit carries Monte Carlo error, and so do both splines being compared.
        # A function of the fit may jump too, as a responder rate does.
        return max(TOLERANCE, refits.monte_carlo * (2 if is_rough else 0 if is_linear else 0.5))

    def refined(
        grids: list[np.ndarray], nodes: list[list[float]] | None = None
    ) -> tuple[Surface, float | None]:
        if exact or nodes is None:
            nodes = [list(dict.fromkeys([0.0, *(grid if exact else grid[[0, -1]])])) for grid in grids]
        surface = Surface(refits, [axis.pace for axis in axes], nodes, is_rough)
        spans = [np.r_[0, grid] for grid in grids]
        if is_linear and all(axis.is_quadratic for axis in axes):
            surface.refine(spans, alpha, lambda: np.finfo(float).max, 3)
            return surface, None
        is_dense = exact and min(map(len, grids)) >= 9
        return surface, 0.0 if is_dense else surface.refine(spans, alpha, tolerance, 3 if is_rough else 4)

    if grids is not None:
        surface, error = refined(grids)
        return surface, grids, error, []
    if len(axes) == 1:
        search = GridSearch(refits, axes[0], alpha, refits.likely_side())
        grids = [search.grid(points)]
        surface, error = refined(grids, search.curve.nodes)
        return surface, grids, error, search.notes
    alone = [lambda at: refits((at[0], 0.0)), lambda at: refits((0.0, at[0]))]
    widths = np.array(
        [GridSearch(fit, axis, alpha).half_width() for fit, axis in zip(alone, axes, strict=True)]
    )
    if axes[0].variable == axes[1].variable:
        widths[:] = widths.max()
    notes: list[str] = []
    for attempts_left in reversed(range(5)):
        steps = np.arange(points) - points // 2
        grids = [
            np.array([float(f"{k * round_down(w / (points // 2)):.12g}") for k in steps]) for w in widths
        ]
        try:
            surface, error = refined(grids)
            break
        except SmmissingError as failure:
            if not attempts_left:
                raise
            widths, notes = (
                widths / 2,
                [f"The grid was narrowed, because a fit at its edge failed. {failure}"],
            )
    assert grids is not None
    return surface, grids, error, notes


def _line(surface: Surface, axis: int, other: float, at: np.ndarray) -> Inference:
    """Evaluate along one axis of two, with the `other` parameter held."""
    grids = (at, np.array([other]))
    return Inference(*(part.ravel() for part in surface(*(grids[::-1] if axis else grids))))


def _tidy(inference: Inference, tracked: Tracked, alpha: float) -> pd.DataFrame:
    estimate, half = inference.effect + tracked.null, inference.half_width(alpha)
    back = np.exp if tracked.is_ratio else np.asarray
    return pd.DataFrame(
        {
            "estimate": back(estimate),
            "std_error": inference.error * (back(estimate) if tracked.is_ratio else 1.0),
            "df": inference.df,
            "p_value": two_sided_pvalue(inference.effect / inference.error, inference.df),
            "conf_low": back(estimate - half),
            "conf_high": back(estimate + half),
        }
    )


def _results(
    refits: Refits,
    surface: Surface,
    grids: list[np.ndarray],
    alpha: float,
    error: float | None,
    notes: list[str],
) -> TippingResults:
    names, tracked = [axis.name for axis in refits.axes], refits.tracked
    table = pd.MultiIndex.from_product(grids, names=names).to_frame(index=False)
    table = table.join(_tidy(Inference(*(part.ravel() for part in surface(*grids))), tracked, alpha))
    spans = [(min(grid[0], 0.0), max(grid[-1], 0.0)) for grid in grids]
    curves: Sequence[Callable[[np.ndarray], Inference]] = (
        [surface] if len(grids) == 1 else [partial(_line, surface, axis, 0.0) for axis in (0, 1)]
    )
    kinds = ["significance", "sign"]
    at_zero = Inference.unpack(refits((0.0,) * len(grids))[None])
    # A significant result is lost where the limit that faces the null value reaches it.
    facing = [-1 if at_zero.effect[0] > 0 else 1]
    sides = facing if at_zero.margin(alpha)[0] > 0 else [-1, 1]
    alone = [tipping_values(curve, *span, alpha, sides) for curve, span in zip(curves, spans, strict=True)]
    boundary = None
    if len(grids) == 2:
        lines = [
            tipping_values(partial(_line, surface, 0, other), *spans[0], alpha, facing) for other in grids[1]
        ]
        boundary = pd.DataFrame(lines, pd.Index(grids[1], name=names[1]), kinds)
    if error is not None:
        noise = f"; the Monte Carlo error is up to {refits.monte_carlo:.2f}" * (refits.monte_carlo > 0)
        notes = [
            *notes,
            f"Values are interpolated between {len(refits.parts)} exact fits. The last of them moved the "
            f"intervals by {error:.3f} standard errors or less{noise}.",
        ]
    return TippingResults(
        term=tracked.label,
        null=float(np.exp(tracked.null)) if tracked.is_ratio else tracked.null,
        alpha=alpha,
        labels={axis.name: axis.label for axis in refits.axes},
        table=table,
        tipping=pd.DataFrame(alone, names, kinds),
        boundary=boundary,
        baseline=refits.baseline,
        at_zero=_tidy(at_zero, tracked, alpha).iloc[0],
        notes=notes,
    )
