"""Making values missing on purpose, for teaching and simulation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from smmissing.data.source import Source
from smmissing.errors import DataError
from smmissing.explore.describe_columns import read


def _weights(source: Source, names: str | Sequence[str] | Mapping[str, float] | None) -> dict[str, float]:
    names = [names] if isinstance(names, str) else [] if names is None else names
    given = names if isinstance(names, Mapping) else dict.fromkeys(names, 1.0)
    return {str(source.label(name)): weight for name, weight in given.items()}


def _hazards(
    source: Source, rate: float | Mapping[str, float], names: list[str], monotone: bool
) -> np.ndarray:
    """For each column, the share to remove of the values that are still at risk."""
    from scipy.optimize import brentq

    by_name = _weights(source, rate) if isinstance(rate, Mapping) else dict.fromkeys(names, rate)
    if set(by_name) != set(names):
        raise ValueError(f"rate names {list(by_name)}, but the columns are {names}. Give each one a rate.")
    rates = np.array([by_name[name] for name in names], dtype=float)
    if not ((rates >= 0) & (rates < 1)).all():
        raise ValueError(f"rate is a share, at least 0 and below 1, such as 0.3; got {rate}.")
    if not monotone:
        return rates
    if not isinstance(rate, Mapping):
        steps = np.arange(1, len(names) + 1)
        return np.full(len(names), brentq(lambda hazard: np.mean(1 - (1 - hazard) ** steps) - rate, 0, 1))
    if (np.diff(rates) < 0).any():
        raise ValueError(f"With monotone=True the rates cannot fall from one column to the next; got {rate}.")
    return 1 - (1 - rates) / (1 - np.append(0.0, rates[:-1]))


def _score(source: Source, drivers: Mapping[str, float], rows: np.ndarray) -> np.ndarray:
    """The standardised, weighted sum of the standardised `drivers`, on `rows`."""
    total = np.zeros(rows.sum())
    for name, weight in drivers.items():
        variable = source.variable(name)
        variable.require_well_read()
        if (unknown := variable.missing & rows).any():
            raise DataError(
                f"{name!r} is missing in {source.name_rows(unknown)}, so it cannot drive missingness. "
                "Choose complete predictors."
            )
        values = variable.values[rows]
        if np.ptp(values) > 0:
            total += weight * (values - values.mean()) / values.std()
    if not total.std() > 1e-10 * max(map(abs, drivers.values())):
        raise DataError(f"The sum of {list(drivers)} does not vary. Choose other predictors or weights.")
    return total / total.std()


def _probabilities(log_odds: np.ndarray, share: float) -> np.ndarray:
    """Logistic probabilities, with the intercept that makes their mean `share`."""
    from scipy.optimize import brentq

    low, high = logit(share) - log_odds.max() - 1, logit(share) - log_odds.min() + 1
    return expit(
        log_odds + brentq(lambda shift: expit(log_odds + shift).mean() - share, low, high, xtol=1e-6)
    )


def _can_drive(source: Source, name: str) -> bool:
    column = read(source, name)
    return column.variable is not None and not column.missing.any() and np.ptp(column.variable.values) > 0


def ampute(
    data: Any,
    columns: str | Sequence[str] | None = None,
    *,
    rate: float | Mapping[str, float] = 0.3,
    mechanism: Literal["mcar", "mar", "mnar"] = "mcar",
    predictors: str | Sequence[str] | Mapping[str, float] | None = None,
    strength: float = 1.0,
    monotone: bool = False,
    rng: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Return a copy of the data with values removed by a known mechanism.

    Each value is removed with probability expit(a + `strength` * s). The score s is a standardised sum of
    standardised columns, and a is solved for so that the expected share removed is `rate`.

    Parameters
    ----------
    data : DataFrame
        A pandas or polars frame.
    columns : str or list of str, optional
        The columns that lose values. The default is those that `rate` names, or else all but the predictors.
    rate : float or dict
        The expected share of each column's observed values to remove. With `monotone`, a number is the
        share over all the columns, reached by the same chance of dropping out at each.
    mechanism : {"mcar", "mar", "mnar"}
        Completely at random; at random given `predictors`; or depending on the removed value itself,
        and on `predictors` if there are any.
    predictors : list of str or dict, optional
        Complete columns that drive missingness, with weights if a dict. Categories count in the order of
        their levels. Under "mar" the default is every complete column that loses nothing (the first column
        is spared if there is no other) and, with `monotone`, the earlier of `columns` too.
    strength : float
        The log odds ratio of being missing per standard deviation of the score; negative removes low values.
    monotone : bool
        A row that loses one of `columns` loses all later ones, as with dropout.
    rng : int or Generator, optional

    Returns
    -------
    DataFrame
        A pandas frame. NumPy integer columns that lose values become floats, and bool becomes "boolean".

    Examples
    --------
    >>> import smmissing as smm
    >>> data = smm.datasets.load("mroz")
    >>> amputed = smm.ampute(data, "educ", rate=0.25, mechanism="mar", predictors="age", rng=0)
    >>> bool(abs(amputed["educ"].isna().mean() - 0.25) < 0.05)
    True
    """
    kind = mechanism.lower()
    if kind not in ("mcar", "mar", "mnar"):
        raise ValueError(f"mechanism must be 'mcar', 'mar' or 'mnar'; got {mechanism!r}.")
    if kind == "mcar" and predictors is not None:
        raise TypeError("Under mechanism='mcar' nothing drives missingness. With predictors, use 'mar'.")
    source = Source(data)
    everything, drivers = [str(label) for label in source.frame.columns], _weights(source, predictors)
    named = list(_weights(source, list(rate) if columns is None and isinstance(rate, Mapping) else columns))
    names = named or [name for name in everything if name not in drivers]
    if kind == "mar" and not drivers:
        spare = [name for name in everything if name not in named and _can_drive(source, name)]
        drivers = dict.fromkeys(spare if named else spare[:1], 1.0)
        names = [name for name in names if name not in drivers]
    if kind == "mar" and (not drivers or not names or set(drivers) & set(names)):
        raise DataError(
            "Missing at random needs complete predictors that lose no values themselves, and other columns "
            f"that do; got predictors {list(drivers)} and columns {names}. Set columns and predictors."
        )

    generator, amputed = np.random.default_rng(rng), source.frame.copy()
    gone = np.zeros(len(source), dtype=bool)
    for name, hazard in zip(names, _hazards(source, rate, names, monotone), strict=True):
        absent = read(source, name).missing
        if monotone and (gaps := absent & ~gone).any():
            raise DataError(
                f"{name!r} is already missing in {source.name_rows(gaps)}, so the pattern would not be "
                "monotone at the stated rates. Start from complete rows."
            )
        gone = gone if monotone else absent
        at_risk, chance = ~gone, hazard
        if kind != "mcar" and hazard > 0 and at_risk.sum() > 1:
            own = {name: 1.0} if kind == "mnar" else {}
            chance = _probabilities(strength * _score(source, {**own, **drivers}, at_risk), hazard)
        gone = gone.copy()
        gone[at_risk] = generator.random(at_risk.sum()) < chance
        column = source.column(name)
        if gone.any():
            amputed[source.label(name)] = (column.astype("boolean") if column.dtype == bool else column).mask(
                gone
            )
        if monotone and kind == "mar" and predictors is None and _can_drive(source, name):
            drivers[name] = 1.0
    return amputed
