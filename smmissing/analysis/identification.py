"""Whether the observed values can determine an analysis. Filling in would hide that they cannot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import singledispatch

import numpy as np

from smmissing.analysis.base import Analysis
from smmissing.analysis.likelihood import LikelihoodRegression
from smmissing.analysis.regression import Regression
from smmissing.data.checks import require_pairs_observed
from smmissing.data.design import Design
from smmissing.data.expression import Expression
from smmissing.data.source import Source
from smmissing.data.terms import default_term
from smmissing.errors import ConvergenceError, IdentificationError
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import CollinearityError, whiten
from smmissing.numerics.separation import SeparationError

_ROWS_TO_SCREEN = 5000


@singledispatch
def require_identified(analysis: Analysis, *, allow_separation: bool = False) -> None:
    """Refuse data on which a method that fills in missing values would answer from its own model."""
    require_pairs_observed(analysis.source, analysis.variables)


@contextmanager
def sound_advice(analysis: Analysis) -> Iterator[None]:
    """Replace a refusal that points to mi by mi's own, if it would refuse too."""
    try:
        yield
    except IdentificationError as error:
        if "method='mi'" in str(error):
            require_identified(analysis)
        raise


@require_identified.register
def _require_regression(analysis: Regression, *, allow_separation: bool = False) -> None:
    """Refuse collinearity, separation, or too few rows, in the values that were observed.

    A fault in the complete rows is only a suspicion. It is confirmed on all the rows in which the outcome
    and the columns concerned are observed.
    """
    analysis = _at_brackets(analysis)
    names, y = analysis.design.names, analysis.outcome.observed
    has_outcome = ~np.isnan(y)
    if has_outcome.sum() <= len(names):
        raise IdentificationError(
            f"The model has {len(names)} coefficients, but {analysis.outcome.name!r} is observed in only "
            f"{has_outcome.sum()} rows. Use fewer terms."
        )
    complete = np.flatnonzero(analysis.complete)
    # What a sample of the rows identifies, all of them do. A sample would miss rare levels, though.
    if len(complete) > 2 * _ROWS_TO_SCREEN or analysis.design.is_sparse:
        step = 1 if analysis.design.is_sparse else len(complete) // _ROWS_TO_SCREEN
        if len(complete) > len(names) and _is_sound(analysis, complete[::step]):
            return
    matrix = analysis.design.matrix()
    observed = ~np.isnan(matrix) & has_outcome[:, None]
    for columns in _column_sets(analysis, observed):
        rows = observed[:, columns].all(axis=1)
        for relation in whiten(matrix[np.ix_(rows, columns)], drop_aliased=True).null_space.T:
            _confirm_collinearity(analysis, matrix, observed, columns[relation != 0])
        if analysis.family.discrete and not allow_separation and rows.sum() > len(columns):
            _confirm_separation(analysis, matrix, observed, columns)


@require_identified.register
def _require_likelihood(analysis: LikelihoodRegression, *, allow_separation: bool = False) -> None:
    _require_regression(analysis)
    # A few rows that happen to be complete are always separated.
    rows, seen = np.flatnonzero(analysis.complete), ~np.isnan(analysis.outcome.observed)
    if not allow_separation and len(rows) >= seen.sum() / 2:
        try:
            analysis.fit(rows[:: len(rows) // _ROWS_TO_SCREEN + 1], {}, None)
        except (IdentificationError, ConvergenceError):
            with suppress(CollinearityError, ConvergenceError):
                analysis.fit(rows, {}, None)


def _at_brackets(analysis: Regression) -> Regression:
    """Return the analysis as if each bracketed covariate had been observed somewhere in its bracket."""
    source = analysis.source
    for variable in map(source.variable, analysis.design.variables):
        if variable.censored.any():
            source = source.with_values(variable.name, variable.provisional)
    if source is analysis.source:
        return analysis
    known = [
        expression.rebased(source)
        for expression in analysis.design.expressions.values()
        if expression.is_rowwise
    ]
    return replace(
        analysis, source=source, design=Design([t.factors for t in analysis.design.terms], source, known)
    )


def _is_sound(analysis: Regression, rows: np.ndarray) -> bool:
    offset = None if analysis.offset is None else analysis.offset[rows]
    try:
        fit_glm(
            analysis.design.compact(rows),
            analysis.outcome.observed[rows],
            analysis.family,
            offset=offset,
            tol=1e-2,
        )
    except (IdentificationError, ConvergenceError):
        return False
    return True


def _column_sets(analysis: Regression, observed: np.ndarray) -> list[np.ndarray]:
    """Return all the columns or, if complete rows are few, each incomplete term with the complete ones."""
    everything = np.arange(observed.shape[1])
    if analysis.complete.sum() > 5 * len(everything):
        return [everything]
    always = observed.sum(axis=0) == (~np.isnan(analysis.outcome.observed)).sum()
    sets = [np.union1d(everything[always], everything[term.columns]) for term in analysis.design.terms]
    return [everything, *{tuple(columns): columns for columns in sets}.values()]


def _confirm_collinearity(
    analysis: Regression, matrix: np.ndarray, observed: np.ndarray, columns: np.ndarray
) -> None:
    rows = observed[:, columns].all(axis=1)
    is_all_there_is = rows.sum() == observed[:, columns].sum(axis=0).min()
    if is_all_there_is and rows.sum() < len(columns):
        lacking = [
            name for name in analysis.incomplete if analysis.source.variable(name).missing[~rows].any()
        ]
        raise IdentificationError(
            f"The model has {len(analysis.names)} coefficients, but {', '.join(map(repr, lacking))} and the "
            f"other variables are observed together in only {rows.sum()} rows. Use fewer terms."
        )
    if rows.sum() > 2 * len(columns) + 2 or is_all_there_is:
        whiten(matrix[np.ix_(rows, columns)], names=[analysis.design.names[k] for k in columns])


def _confirm_separation(
    analysis: Regression, matrix: np.ndarray, observed: np.ndarray, columns: np.ndarray
) -> None:
    intercept = np.flatnonzero((matrix == 1).all(axis=0))
    rows = observed[:, columns].all(axis=1)
    while True:
        names = [analysis.design.names[k] for k in columns]
        offset = None if analysis.offset is None else analysis.offset[rows]
        y = analysis.outcome.observed[rows]
        try:
            fit_glm(
                matrix[np.ix_(rows, columns)],
                y,
                analysis.family,
                offset=offset,
                names=names,
                drop_aliased=True,
            )
        except SeparationError as error:
            columns = np.union1d(intercept, columns[list(error.columns)]).astype(int)
            wider = observed[:, columns].all(axis=1)
            if wider.sum() > rows.sum():
                rows = wider
                continue
            # A few rows that happen to be complete are always separated.
            if len(columns) <= 2 or rows.sum() >= observed[:, columns].sum(axis=0).min() / 2:
                raise
        except ConvergenceError:
            pass  # Only separation is judged here; the fit itself reports a failure to converge.
        return


def require_complete_rows(analysis: Analysis) -> None:
    """Refuse data whose complete rows are too few, or lack a level that the other rows have."""
    source, expressions = analysis.source, analysis.expressions
    if not expressions:
        named = [default_term(v, source, ()) for v in analysis.variables if source.variable(v).levels]
        expressions = tuple(Design([(), *((code,) for code in named)], source).expressions.values())
    require_enough_complete(source, analysis.variables, expressions, len(analysis.names))


def require_enough_complete(
    source: Source, variables: Iterable[str], expressions: Iterable[Expression], n_params: int
) -> None:
    """Do the work of `require_complete_rows`, for the levels of `expressions`."""
    counts = {name: int(source.variable(name).missing.sum()) for name in variables}
    complete = ~source.any_missing(name for name, count in counts.items() if count)
    gaps = ", ".join(f"{name!r} in {count}" for name, count in counts.items() if count)
    if gaps and complete.sum() <= n_params:
        require_pairs_observed(source, list(counts))
        raise IdentificationError(
            f"Only {complete.sum()} of {len(source)} rows are complete, too few for {n_params} coefficients "
            f"(missing: {gaps}). Use method='mi', which uses partly observed rows, or fewer variables."
        )
    if gaps and (level := find_absent_level(source, expressions, complete, ~complete)):
        raise IdentificationError(
            f"{level}, none of them complete, so this method cannot estimate its effect. "
            "Merge it with another level, or use method='mi' or 'ml'."
        )


def find_absent_level(
    source: Source, expressions: Iterable[Expression], within: np.ndarray, among: np.ndarray
) -> str | None:
    """Describe a level that some rows of `among` have, and no row of `within`."""
    for expression in expressions:
        if expression.levels is not None:
            codes, size = expression.observed + 1, len(expression.levels) + 1
            absent = np.bincount(codes, among, size) * (np.bincount(codes, within, size) == 0)
            if absent[1:].any():
                code = int(absent[1:].argmax())
                rows = source.name_rows(among & (expression.observed == code))
                return f"Level {expression.levels[code]!r} of {expression.name!r} occurs in {rows}"
    return None
