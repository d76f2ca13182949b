"""Lee's (2009) bounds on the effect of a randomised treatment that also affects who responds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from smmissing.data.intake import FlatIntake
from smmissing.data.outcome import compile_formula
from smmissing.data.rules import Rules
from smmissing.data.screening import require_well_coded
from smmissing.errors import DataError, FormulaError, IdentificationError
from smmissing.results.bounds import TrimmingBounds
from smmissing.results.records import Description
from smmissing.sensitivity.bounds import read_levels

_FEWEST_RESPONDERS = 5


class _Linearised(NamedTuple):
    """An estimate, with each row's influence on it."""

    value: float
    influence: np.ndarray


def _mean(values: np.ndarray, weights: np.ndarray) -> _Linearised:
    mean = float(np.average(values, weights=weights))
    return _Linearised(mean, weights * (values - mean) / weights.sum())


def _lowest_mean(y: np.ndarray, weights: np.ndarray, share: _Linearised) -> _Linearised:
    """Return the mean of the lowest `share` of the weighted outcomes.

    It equals ``q + E[min(y - q, 0)] / share`` at their quantile q, which splits ties, and in which an error
    in q has no first-order effect.
    """
    order = np.flatnonzero(weights)[np.argsort(y[weights > 0])]
    totals = np.cumsum(weights[order])
    quantile = y[order[np.searchsorted(totals, share.value * totals[-1] * (1 - 1e-12))]]
    below = _mean(np.minimum(y - quantile, 0), weights)
    influence = (below.influence - below.value * share.influence / share.value) / share.value
    return _Linearised(quantile + below.value / share.value, influence)


def _cell_bounds(
    y: np.ndarray, seen: np.ndarray, more: np.ndarray, fewer: np.ndarray
) -> tuple[list[_Linearised], _Linearised]:
    """Bound the arm that responds `more` less the other, given as weights. Add the share always seen."""
    high, low = _mean(seen, more), _mean(seen, fewer)
    ratio = low.value / high.value
    share = _Linearised(min(ratio, 1.0), (low.influence - ratio * high.influence) / high.value)
    other, ends = _mean(y, fewer * seen), []
    for sign in (1, -1):
        trimmed = _lowest_mean(sign * y, more * seen, share)
        ends.append(
            _Linearised(sign * trimmed.value - other.value, sign * trimmed.influence - other.influence)
        )
    return ends, low


def lee_bounds(
    formula: str,
    data: Any,
    *,
    reference: Any = None,
    weights: Any = None,
    groups: Any = None,
    rules: Rules = None,
) -> TrimmingBounds:
    """Bound a randomised treatment's effect among those who would respond in either arm.

    The arm that responds more is trimmed, from above and then from below, to the other's response rate. This
    assumes that treatment moves everyone's response in the same direction, and nothing about why.

    Parameters
    ----------
    formula : str
        ``"y ~ treated"``, with y missing for those who did not respond. Further terms, as in
        ``"y ~ treated + sex"``, are baseline categories within which to trim, which narrows the bounds.
    data : DataFrame
    reference : optional
        The control arm's level. The default is the first.
    weights, groups : str, Series or array, optional
        Sampling weights, and cluster identifiers.
    rules : dict, optional
        As for `glm`.

    Returns
    -------
    TrimmingBounds
        With ``lower``, ``upper``, ``conf_int()``, ``trimmed`` and ``summary()``.

    Examples
    --------
    >>> import smmissing as smm
    >>> data = {"y": [*range(10), *range(8), None, None], "treated": [1] * 10 + [0] * 10}
    >>> result = smm.lee_bounds("y ~ treated", data)
    >>> result.lower.round(6).tolist(), result.upper.round(6).tolist()
    ([0.0], [2.0])
    """
    intake = FlatIntake(data, weights=weights, groups=groups, rules=rules)
    outcome, design = compile_formula(formula, intake.source)
    require_well_coded(intake.source, outcome.variables)
    intake.admit(design.variables, list(design.expressions.values()))
    factors = [read_levels(each, outcome, intake.source) for each in design.expressions.values()]
    if not factors or len(factors[0][1]) != 2:
        raise FormulaError(
            f"The first term of {formula!r} must be a treatment with two levels: 'y ~ treated'."
        )
    (arm, levels), codes = factors[0], np.array([own for own, _ in factors])
    if reference is not None and reference not in levels:
        raise DataError(f"reference={reference!r} is not among the treatment's levels, {levels}.")
    if (unknown := (codes < 0).any(axis=0) & (arm >= 0)).any():
        raise DataError(
            f"A baseline category is missing in {intake.source.name_rows(unknown)}. Make these rows a "
            "category of their own."
        )
    control = 0 if reference is None else levels.index(reference)
    used, sampling = intake.sample(arm >= 0)
    seen, y = 1.0 * ~np.isnan(outcome.observed[used]), np.nan_to_num(outcome.observed[used])
    size, arms = sampling.row_weights, np.array([arm[used] == control, arm[used] != control])
    cells = pd.MultiIndex.from_arrays([np.zeros(len(y)), *codes[1:, used]]).factorize()[0]
    counts = np.array([np.bincount(cells, seen * own) for own in arms])
    if counts.min() < _FEWEST_RESPONDERS:
        few = np.flatnonzero(used)[cells == counts.min(axis=0).argmin()]
        rows = intake.source.name_rows(np.isin(np.arange(len(used)), few))
        raise IdentificationError(
            f"One arm has only {counts.min():.0f} observed values of {outcome.name!r} among {rows}; trimming "
            f"needs {_FEWEST_RESPONDERS}. Use fewer or coarser baseline categories."
        )
    rates = [_mean(seen, size * own).value for own in arms]
    more = int(rates[1] >= rates[0])
    ends, shares, influence = np.zeros((2, counts.shape[1])), np.zeros(counts.shape[1]), np.zeros((3, len(y)))
    for cell in range(len(shares)):
        at = np.flatnonzero(cells == cell)
        own, always = _cell_bounds(y[at], seen[at], (size * arms[more])[at], (size * arms[1 - more])[at])
        ends[:, cell], shares[cell] = [end.value for end in own], size[at].sum() * always.value
        influence[:2, at] = [shares[cell] * end.influence for end in own]
        influence[2, at] = size[at] * always.value + size[at].sum() * always.influence
    # Cells count by their numbers of those who always respond, which are estimated too.
    limits = ends @ shares / shares.sum()
    influence = (influence[:2] + influence[2] * (ends - limits[:, None])[:, cells]) / shares.sum()
    errors = np.sqrt(np.diag(sampling.meat(influence.T)))
    if not more:
        limits, errors = -limits[::-1], errors[::-1]
    means = [_mean(y, size * seen * own).value for own in arms]
    labels = [str(levels[control]), str(levels[1 - control])]
    figures = [*limits, *errors, means[1] - means[0], -np.inf, np.inf]
    columns = ["lower", "upper", "lower_se", "upper_se", "mar", "least", "most"]
    description = Description(
        title="Lee bounds",
        method="trimming",
        formula=formula,
        outcome=outcome.name,
        event=None if outcome.event is None else str(outcome.event),
        nobs=len(y),
        nobs_supplied=len(intake.source),
        nobs_complete=int(seen.sum()),
        clusters=sampling.n_clusters,
        assumption=f"treatment is randomised, and whoever responds in arm {labels[1 - more]} would in arm "
        f"{labels[more]} too. The effect is that among those who respond in either.",
    )
    frame = pd.DataFrame([figures], [f"{labels[1]} - {labels[0]}"], columns)
    return TrimmingBounds(frame, pd.Series(rates, labels), description)
