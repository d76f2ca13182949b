"""Weights for units that leave a panel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_expit

from smmissing.data.design import Design
from smmissing.data.panel import PanelSource
from smmissing.errors import DataError, IdentificationError
from smmissing.numerics.families import resolve_family
from smmissing.numerics.regression import fit_glm

# On whitened coefficients: just enough that a wave which nobody leaves has a finite estimate.
_PENALTY = 1e-3
# The weights of each wave should add up to the units that have entered, within this factor.
_MOST_IMBALANCE = 1.5


def attrition_weights(terms: str, data: Any, *, panel: Sequence[str]) -> pd.Series:
    """Return one over each row's probability that its unit is still in the panel.

    A pooled logit gives the chance of staying for one more period, from the values of the period before
    (Fitzgerald, Gottschalk and Moffitt 1998). Pass the result to any model as ``weights=``, with ``groups=``
    the unit. Its standard errors take the weights as known, which errs on the safe side.

    Parameters
    ----------
    terms : str
        The logit's right-hand side, such as ``"y + age + C(year)"``. It is read in the last period seen.
    data : DataFrame
        A unit has left when it has no more rows, or when all the incomplete columns of `terms` are blank.
    panel : tuple of str
        The columns of the unit and the time.

    Returns
    -------
    Series
        With the data's index: 1 in a unit's first period, and 0 after it has left.

    Examples
    --------
    >>> import smmissing as smm
    >>> data = smm.datasets.load("btheb")
    >>> data["visit"] = data["month"].rank(method="dense")
    >>> weights = smm.attrition_weights("bdi + C(visit)", data, panel=("id", "visit"))
    >>> int((weights > 0).sum())
    280
    """
    source = PanelSource(data, panel)
    design = Design(terms, source)
    incomplete = [name for name in design.variables if source.variable(name).missing.any()]
    is_present = source.in_scope(()) & ~(source.all_missing(incomplete) if incomplete else False)
    rows = np.flatnonzero(is_present)
    rows = rows[np.lexsort((source.times[rows], source.units[rows]))]
    units, times = source.units[rows], source.times[rows]
    waves = np.searchsorted(np.unique(times), times)
    stays, returns = np.r_[np.diff(units) == 0, False], np.zeros(len(source), dtype=bool)
    returns[rows[1:]] = stays[:-1] & (np.diff(waves) > 1)
    if returns.any():
        raise DataError(
            f"Some units come back after an absence, in {source.name_rows(returns)}. Drop a unit's rows "
            "after its first absence, or impute the gaps with fit('mi')."
        )
    at_risk = waves < waves.max()
    if (lacks := is_present & (source.times < times.max()) & source.any_missing(incomplete)).any():
        raise DataError(
            f"The terms are partly missing in {source.name_rows(lacks)}, whose units are present. Use "
            "columns that every present unit has."
        )
    log_chances = np.zeros(len(rows))
    if not stays[at_risk].all():
        X, binomial = design.matrix(rows[at_risk]), resolve_family("binomial")
        fit = fit_glm(X, stays[at_risk] * 1.0, binomial, penalty=_PENALTY, drop_aliased=True)
        log_chances[at_risk] = log_expit(fit.eta)
    weights = np.zeros(len(source))
    weights[rows] = np.exp(log_chances - pd.Series(log_chances).groupby(units).cumsum().to_numpy())
    entered = np.bincount(waves[np.r_[True, ~stays[:-1]]], minlength=waves.max() + 1).cumsum()
    balance = np.bincount(waves, weights[rows]) / entered
    if (gaps := np.abs(np.log(balance))).max() > np.log(_MOST_IMBALANCE):
        raise IdentificationError(
            f"At {panel[1]} {np.unique(times)[gaps.argmax()]} the weights add up to "
            f"{balance[gaps.argmax()]:.0%} of the units, so those who stay do not stand for those who left. "
            f"Add C({panel[1]}) to the terms, or use fit('mi')."
        )
    return source.to_series(weights, "attrition_weight")
