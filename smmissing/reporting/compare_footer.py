"""The rows below the estimates of a comparison."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from smmissing.results.base import Results
from smmissing.results.foreign import as_results
from smmissing.results.formats import format_cell

RowSource = Sequence[Any] | Mapping[str, Any] | Callable[[Results], Any]
_SHARES = {"R²": "rsquared", "Within R²": "rsquared_within", "Pseudo R²": "prsquared"}


def with_statistics(result: Any) -> Results:
    """Return any supported result as ours, with the R² and the absorbed effects of another package's."""
    own = as_results(result)
    if own is not result:
        statistics = {
            label: getattr(result, name) for label, name in _SHARES.items() if hasattr(result, name)
        }
        if effects := getattr(result, "included_effects", None):
            statistics["Fixed effects"] = ", ".join(effects)
        own.description = replace(own.description, statistics=statistics)
    return own


def _effects(result: Results) -> list[str]:
    names = result.description.statistics.get("Fixed effects")
    return str(names).split(", ") if names else []


def _facts(result: Results, effects: Collection[str]) -> dict[str, Any]:
    description, statistics = result.description, result.description.statistics
    first_stage = getattr(result, "first_stage", None)
    return {
        "Outcome": description.outcome,
        "Event": description.event,
        "Quantile": statistics.get("Quantile"),
        **{f"{name} fixed effects": name in _effects(result) for name in effects},
        "Rows supplied": description.nobs_supplied,
        "Rows complete": description.nobs_complete,
        "Rows used": description.nobs,
        "Clusters": description.clusters,
        "Imputations": statistics.get("Imputations"),
        **{label: getattr(result, name, statistics.get(label)) for label, name in _SHARES.items()},
        "First-stage F": None if first_stage is None else f"{first_stage['F'].min():.1f}",
        "Standard errors": description.cov_type,
    }


@dataclass(frozen=True)
class Footer:
    """The arguments of `smmissing.compare` that have these names."""

    indicate: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    statistics: Sequence[str] | Mapping[str, str] | None = None
    rows: Mapping[str, RowSource] = field(default_factory=dict)

    def frame(
        self,
        results: Mapping[str, Results],
        columns: Sequence[str],
        indicated: Mapping[str, Collection[str]],
        number: Callable[[float], str],
    ) -> pd.DataFrame:
        """Return the cells. `indicated` has the coefficients behind each row of `indicate`."""

        def cells(row: Mapping[str, Any]) -> list[str]:
            return [_cell(row.get(column), number) for column in columns]

        lines = [
            (label, {column: any(name in fit.params for name in names) for column, fit in results.items()})
            for label, names in indicated.items()
        ]
        lines += self._chosen(results)
        lines += [(label, _own_row(label, given, results, columns)) for label, given in self.rows.items()]
        return pd.DataFrame([cells(row) for _, row in lines], [label for label, _ in lines], list(columns))

    def _chosen(self, results: Mapping[str, Results]) -> list[tuple[str, dict[str, Any]]]:
        effects = dict.fromkeys(name for result in results.values() for name in _effects(result))
        facts = {column: _facts(result, effects) for column, result in results.items()}
        rows = {name: {c: own[name] for c, own in facts.items()} for name in next(iter(facts.values()))}
        if self.statistics is None:
            # A shared outcome is named in the notes.
            shared = [name for name in ("Outcome", "Event") if len(set(rows[name].values())) < 2]
            return [(n, row) for n, row in rows.items() if n not in shared and pd.Series(row).notna().any()]
        chosen = self.statistics if isinstance(self.statistics, Mapping) else {n: n for n in self.statistics}
        if unknown := [name for name in chosen if name not in rows]:
            raise ValueError(f"statistics has no row {unknown[0]!r}. Choose from: {', '.join(rows)}.")
        return [(label, rows[name]) for name, label in chosen.items()]


def _own_row(
    label: str, given: RowSource, results: Mapping[str, Results], columns: Sequence[str]
) -> dict[str, Any]:
    if callable(given):
        return {column: given(result) for column, result in results.items()}
    if isinstance(given, Mapping):
        if set(map(str, given)) <= set(columns):
            return {str(column): value for column, value in given.items()}
    elif np.ndim(given) == 1 and len(given) == len(columns):
        return dict(zip(columns, given, strict=True))
    raise ValueError(
        f"The row {label!r} needs one value for each of the columns {list(columns)}, a dict with those keys, "
        f"or a function of a result; got {given!r}."
    )


def _cell(value: Any, number: Callable[[float], str]) -> str:
    if isinstance(value, bool | np.bool_):
        return "Yes" if value else "No"
    return number(float(value)) if isinstance(value, float | np.floating) else format_cell(value)
