"""Completing new rows from imputed data sets, as in applying a prediction model (Hoogland et al. 2020).

A completed data set is a draw from the imputation model, so regressions fitted to it give that model's
conditional distributions. They leave out whatever the new rows lack altogether, their outcome included.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from smmissing.data.completion import Cells, complete_frame, decode_cells
from smmissing.data.names import columns_named
from smmissing.data.recode import recoded
from smmissing.data.ruled import apply_rules
from smmissing.data.rules import Between, Derived, MissingCodes, OnlyIf, Rule, list_rules
from smmissing.data.source import Source
from smmissing.data.usable_columns import choose_columns, outcome_columns
from smmissing.errors import DataError
from smmissing.imputation.chained.run import completed_cells
from smmissing.imputation.chained.system import ChainedSampler, System, plan_system
from smmissing.parallel import Seed, resolve_seed
from smmissing.results.base import Results
from smmissing.results.imputations import Imputations, Provenance

_SWEEPS = 8
# The noise of a prediction is then about a sixth of what its missing values leave unknown.
_FEWEST_TO_AVERAGE = 40
Listed = Mapping[str, Sequence[Rule]]


def predict_imputed(
    result: Results, data: Any, which: str, inputs: Mapping[str, Any]
) -> pd.Series | pd.DataFrame:
    """Average a result's predictions over completions of the rows, or of its own rows if `data` is None."""
    imputations = result.imputations
    if imputations is None:
        raise TypeError(
            f"predict(impute=True) needs imputations, and method={result.method!r} makes none. Use 'mi'."
        )
    outcomes = outcome_columns(result.description.formula, Source(imputations.data))
    rows = imputations.data if data is None else data
    completed = complete_new_rows(imputations, rows, max(imputations.m, _FEWEST_TO_AVERAGE), 0, outcomes)
    first, *others = (result.predict(frame, which=which, **inputs) for frame in completed)
    return first + np.sum([each.to_numpy() - first.to_numpy() for each in others], axis=0) / completed.m


def complete_new_rows(
    imputations: Imputations, data: Any, m: int, rng: Seed, ignored: Collection[str] = ()
) -> Imputations:
    """Do the work of `Imputations.transform`. The columns `ignored` are treated as outcomes."""
    if not isinstance(m, Integral) or m < 1:
        raise TypeError(f"m must be a positive whole number, not {m!r}.")
    made, given = imputations.provenance, Source(data)
    seeds, seed = resolve_seed(rng)
    generator, listed = np.random.default_rng(seeds), list_rules(made.rules)
    codes = {name: [r for r in own if isinstance(r, MissingCodes)] for name, own in listed.items()}
    given = apply_rules(given, {name: own for name, own in codes.items() if own and name in given})
    names, rules = _usable(imputations, given, listed, {*made.outcomes, *ignored})
    frame, draws, first = given.frame.copy(), list[Cells](), None
    for number in range(m):
        source, size = _stacked(_completed(imputations, number), given, names, rules)
        is_new = np.arange(len(source)) >= size
        system = plan_system(source, names, training=~is_new & ~source.any_missing(names))
        if not number:
            for name in names:
                if name not in given or given.variable(name).missing.any():
                    frame[source.label(name)] = _like(source.column(name).iloc[size:], given, name).array
        if not system.equations:
            draws = [{}] * m
            break
        system = system.prepared(generator)[0] if first is None else system.like(first, generator)
        first = first or system
        cells = decode_cells(source, completed_cells(source, system, _run(system, generator).state))
        new = {label: each[each.index >= size] for label, each in cells.items()}
        draws.append(
            {
                k: _like(each, given, str(k)).set_axis(each.index - size)
                for k, each in new.items()
                if len(each)
            }
        )
    provenance = Provenance(
        "New rows, completed from imputed data",
        {"Predictors": ", ".join(names)},
        "The new rows are of the same population, with values missing at random given these columns.",
        seed=seed,
    )
    return Imputations(frame, m, draws.__getitem__, provenance)


def _completed(imputations: Imputations, number: int) -> Source:
    return Source(complete_frame(imputations.data, imputations.cells(number % imputations.m)))


def _usable(
    imputations: Imputations, given: Source, listed: Listed, outcomes: Collection[str]
) -> tuple[list[str], Listed]:
    """Return the columns that both the new and the completed rows have, and the rules that bear on those."""
    fitted, known = _completed(imputations, 0), imputations.provenance.variables
    known = known or [v.name for v in choose_columns(fitted, None)[0] if not v.missing.any()]
    reads = {
        name: [
            column
            for rule in own
            if isinstance(rule, Derived | OnlyIf)
            for column in columns_named(
                rule.expression if isinstance(rule, Derived) else rule.condition, fitted
            )
        ]
        for name, own in listed.items()
    }
    known = list(dict.fromkeys([*known, *(c for k in known for c in reads.get(k, ()))]))
    names = [name for name in known if name not in outcomes and (name in given or name in listed)]
    ruled = {name for name in names if name in listed and set(reads[name]) <= set(names)}
    is_computed = {
        name
        for name in ruled
        if any(isinstance(rule, Derived) or _limit_columns([rule]) for rule in listed[name])
    }
    # Without its filter, nothing says which of a column's blanks are missing values.
    is_guarded = {name for name in listed if any(isinstance(rule, OnlyIf) for rule in listed[name])} - ruled
    names = [name for name in names if (name in given or name in is_computed) and name not in is_guarded]
    if not any(name in given for name in names):
        raise DataError(f"The new rows have none of the imputation model's columns, which are {known}.")
    return names, {name: listed[name] for name in names if name in ruled and set(reads[name]) <= set(names)}


def _limit_columns(rules: Sequence[Rule]) -> list[str]:
    return [
        end
        for rule in rules
        if isinstance(rule, Between)
        for end in (rule.lower, rule.upper)
        if isinstance(end, str)
    ]


def _stacked(fitted: Source, given: Source, names: Sequence[str], rules: Listed) -> tuple[Source, int]:
    """Return the completed rows followed by the new ones, in one coding, and the number of the former."""
    columns = {}
    for name in names:
        variable, column = fitted.variable(name), fitted.column(name).reset_index(drop=True)
        values = recoded(given, variable) if name in given else np.full(len(given), np.nan)
        if variable.levels is None:
            columns[fitted.label(name)] = pd.Series(np.r_[variable.values, values])
            continue
        examples = np.unique(variable.values, return_index=True)[1][: len(variable.levels)]
        rows = np.append(examples, -1)[np.nan_to_num(values, nan=-1).astype(np.intp)]
        columns[fitted.label(name)] = column.reindex(np.r_[np.arange(len(fitted)), rows]).reset_index(
            drop=True
        )
    for name in {end for own in rules.values() for end in _limit_columns(own)}:
        ends = given.numbers_with_infinity(name) if name in given else np.full(len(given), np.nan)
        columns[name] = pd.Series(np.r_[np.full(len(fitted), np.nan), ends])
    return apply_rules(Source(pd.DataFrame(columns)), rules), len(fitted)


def _like(values: pd.Series, given: Source, name: str) -> pd.Series:
    """Return numbers in the dtype of the new rows' column, if it can hold them."""
    dtype = given.column(name).dtype if name in given else values.dtype
    if not (types.is_float_dtype(values.dtype) and types.is_numeric_dtype(dtype)):
        return values
    return values.astype(dtype) if types.is_float_dtype(dtype) or (values.dropna() % 1 == 0).all() else values


def _run(system: System, rng: np.random.Generator) -> ChainedSampler:
    """The training rows have no gaps, so each equation is fitted once, and only the draws are repeated."""
    chain = ChainedSampler(system, system.start(rng))
    frame, equations = chain.frame, system.equations
    terms = [equation.terms(frame) for equation in equations]
    models = [
        each.fit(frame, frame.design(own, each.fitted), rng)
        for each, own in zip(equations, terms, strict=True)
    ]
    is_single = np.bincount(np.concatenate(system.gaps)).max() == 1
    for _ in range(1 if is_single else _SWEEPS):
        for equation, own, model in zip(equations, terms, models, strict=True):
            chain.store(
                equation, equation.draw_from(model, frame, frame.design(own, equation.recipients), rng)
            )
    return chain
