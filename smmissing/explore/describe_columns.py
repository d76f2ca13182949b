"""Columns read for a first look, where no content is an error, and what their values say of missingness."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from smmissing.data.columns import Variable, read_column
from smmissing.data.sampling import Sampling
from smmissing.data.source import Source
from smmissing.errors import DataError

MOST_LEVELS = 20
_CHUNK = 20_000


@dataclass(frozen=True, eq=False)
class DescribedColumn:
    """Where a column is missing. `variable` is None for dates, identifiers, free text and damaged numbers."""

    name: str
    missing: np.ndarray
    variable: Variable | None = None
    remark: str | None = None
    #: Marks the rows in which a rule says that there is no value to miss.
    skipped: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> DescribedColumn:
        variable, skipped = self.variable and self.variable.take(rows), self.skipped
        skipped = None if skipped is None else skipped[rows]
        return replace(self, missing=self.missing[rows], variable=variable, skipped=skipped)

    def features(self) -> Iterator[tuple[str, np.ndarray]]:
        """The values as labelled numbers: themselves, or an indicator for each level (one if binary)."""
        if self.variable is None:
            return
        values, levels = np.where(self.variable.blank, np.nan, self.variable.values), self.variable.levels
        if levels is None:
            yield self.name, values
            return
        for code in range(len(levels) == 2, len(levels)):
            yield f"{self.name} = {levels[code]}", np.where(np.isnan(values), np.nan, values == code)


def _is_identifier(variable: Variable) -> bool:
    if variable.levels is not None:
        return len(variable.levels) > MOST_LEVELS
    values = variable.values
    rising = len(values) > MOST_LEVELS and bool((np.diff(values) > 0).all())
    return rising and bool((values % 1 == 0).all())


def _is_free_text(name: str, raw: pd.Series) -> bool:
    """Judged on the first rows, since sorting a million distinct strings into levels takes seconds."""
    if len(raw) <= _CHUNK or raw.dtype.kind not in "OU":
        return False
    sample = read_column(name, raw.iloc[:_CHUNK])
    return not sample.misread and len(sample.levels or ()) > _CHUNK / 10


def read(source: Source, name: str) -> DescribedColumn:
    """Read a column as models do. One that no model could use still has its missing values counted."""
    raw = (
        source.column(name)
        if source.label(name) in source.frame
        else source.to_series(source.variable(name).values)
    )
    try:
        if name not in source.rules and _is_free_text(name, raw):
            return DescribedColumn(name, (raw.isna() | raw.astype(str).str.strip().eq("")).to_numpy(bool))
        variable = source.variable(name)
    except DataError as error:
        is_time = raw.dtype.kind in "mM"
        return DescribedColumn(name, raw.isna().to_numpy(), remark=None if is_time else str(error))
    usable = not (variable.misread or _is_identifier(variable))
    return DescribedColumn(
        name, variable.missing, variable if usable else None, variable.misread, variable.skipped
    )


def _moments(values: np.ndarray, weights: np.ndarray, binary: bool) -> tuple[float, float]:
    mean = float(np.average(values, weights=weights))
    if len(values) < 2:
        return mean, np.nan
    variance = float(np.average((values - mean) ** 2, weights=weights))
    return mean, variance if binary else variance * len(values) / (len(values) - 1)


def compare_rows(
    columns: Sequence[DescribedColumn], complete: np.ndarray, sampling: Sampling | None = None
) -> pd.DataFrame:
    """Means in complete and incomplete rows, and their difference over the root mean variance.

    Under a `sampling` design the means are weighted, and their difference gets a linearised standard error.
    """
    weights = np.ones(len(complete)) if sampling is None else sampling.row_weights
    rows, labels, errors = [], [], []
    for column in columns:
        absent = column.missing if column.variable is None else column.missing | column.variable.blank
        sides = [np.flatnonzero(side & ~absent & (weights > 0)) for side in (complete, ~complete)]
        for label, values in column.features() if len(sides[0]) and len(sides[1]) else ():
            binary = bool(((values == 0) | (values == 1) | absent).all())
            (first, first_var), (second, second_var) = (
                _moments(values[s], weights[s], binary) for s in sides
            )
            spread = np.sqrt((first_var + second_var) / 2)
            constant = np.nanmin(values) == np.nanmax(values)
            with np.errstate(divide="ignore"):
                difference = 0.0 if constant else (second - first) / spread
            rows.append((len(sides[0]), first, len(sides[1]), second, difference))
            labels.append(label)
            if sampling is not None:
                influence = np.zeros((len(values), 1))
                for side, mean, sign in zip(sides, (first, second), (-1, 1), strict=True):
                    influence[side, 0] = sign * weights[side] * (values[side] - mean) / weights[side].sum()
                errors.append(np.sqrt(sampling.meat(influence).item()))
    names = ["n_complete", "mean_complete", "n_incomplete", "mean_incomplete", "std_difference"]
    table = pd.DataFrame(rows, index=labels, columns=names)
    return table if sampling is None else table.assign(se_difference=errors)


def _pairwise(features: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair (i, j): the rows with both, their correlation, and that of i with j's being seen."""
    size = len(features)
    centres = np.array([np.nanmean(values) for values in features])
    both, sums, squares, products = np.zeros((4, size, size))
    for start in range(0, len(features[0]), _CHUNK):
        block = np.array([values[start : start + _CHUNK] for values in features]) - centres[:, None]
        absent = np.isnan(block)
        block[absent] = 0.0
        seen = (~absent).astype(float)
        both += seen @ seen.T
        sums += block @ seen.T
        squares += block**2 @ seen.T
        products += block @ block.T
    own_count, own_squares = np.diag(both)[:, None], np.diag(squares)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = squares - sums**2 / both
        spread[~(spread > 1e-10 * squares)] = np.nan
        values = (products - sums * sums.T / both) / np.sqrt(spread * spread.T)
        response = sums / np.sqrt(own_squares * both * (1 - both / own_count))
    values, response = (np.where(np.isfinite(r), np.abs(r), 0.0) for r in (values, response))
    return both, values, response


def suggest_auxiliaries(
    targets: Sequence[DescribedColumn], candidates: Sequence[DescribedColumn]
) -> pd.DataFrame:
    """The candidates that would help to impute or weight for each incomplete target, strongest first.

    A candidate must be observed in half of the rows that lack the target. Its correlation with the target
    must be 0.3, or 0.1 when it is as correlated with the target's being missing, and beyond chance.
    """
    names = ["auxiliary", "variable", "corr_value", "corr_missing", "available"]
    targets = [column for column in targets if column.missing.any()]
    features: list[np.ndarray] = []
    spans = {}
    for column in {column.name: column for column in (*targets, *candidates)}.values() if targets else ():
        own = [] if column.missing.all() else [values for _, values in column.features()]
        if own:
            spans[column.name] = slice(len(features), len(features) + len(own))
            features += own
    rows = []
    if features:
        both, values, response = _pairwise(features)
        for target in (column for column in targets if column.name in spans):
            for name in (
                column.name for column in candidates if column.name in spans and column is not target
            ):
                pair = spans[name], spans[target.name]
                shared, seen = both[pair].max(), both[spans[name], spans[name]].max()
                value, missing = values[pair].max(), response[pair].max()
                available = (seen - shared) / target.missing.sum()
                related = value >= 0.3 or (min(value, missing) >= 0.1 and missing**2 * seen > 9)
                if available >= 0.5 and related and value**2 * shared > 9:
                    rows.append((name, target.name, value, missing, available))
    return pd.DataFrame(rows, columns=names).sort_values("corr_value", ascending=False, ignore_index=True)
