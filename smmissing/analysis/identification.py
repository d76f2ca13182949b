"""What a method that fills in missing values must check first, since filling in would hide it."""

from __future__ import annotations

import numpy as np

from smmissing.analysis.regression import Problem
from smmissing.errors import ConvergenceError, IdentificationError
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.scaling import whiten
from smmissing.numerics.separation import SeparationError

_ROWS_TO_SCREEN = 5000


def require_identified(problem: Problem, *, allow_separation: bool = False) -> None:
    """Refuse collinearity, separation, or too few rows, in the values that were observed.

    A fault in the complete rows is only a suspicion. It is confirmed on all the rows in which the outcome
    and the columns concerned are observed.
    """
    names, y = problem.design.names, problem.outcome.observed
    has_outcome = ~np.isnan(y)
    if has_outcome.sum() <= len(names):
        raise IdentificationError(
            f"The model has {len(names)} coefficients, but {problem.outcome.name!r} is observed in only "
            f"{has_outcome.sum()} rows. Use fewer terms."
        )
    complete = np.flatnonzero(problem.complete)
    # What a sample of the rows identifies, all of them do.
    if len(complete) > 2 * _ROWS_TO_SCREEN and _is_sound(
        problem, complete[:: len(complete) // _ROWS_TO_SCREEN]
    ):
        return
    matrix = problem.design.matrix()
    observed = ~np.isnan(matrix) & has_outcome[:, None]
    for columns in _column_sets(problem, observed):
        rows = observed[:, columns].all(axis=1)
        for relation in whiten(matrix[np.ix_(rows, columns)], drop_aliased=True).null_space.T:
            _confirm_collinearity(problem, matrix, observed, columns[relation != 0])
        if problem.family.discrete and not allow_separation and rows.sum() > len(columns):
            _confirm_separation(problem, matrix, observed, columns)


def _is_sound(problem: Problem, rows: np.ndarray) -> bool:
    offset = None if problem.offset is None else problem.offset[rows]
    try:
        fit_glm(
            problem.design.matrix(rows),
            problem.outcome.observed[rows],
            problem.family,
            offset=offset,
            tol=1e-2,
        )
    except (IdentificationError, ConvergenceError):
        return False
    return True


def _column_sets(problem: Problem, observed: np.ndarray) -> list[np.ndarray]:
    """Return all the columns or, if complete rows are few, each incomplete term with the complete ones."""
    everything = np.arange(observed.shape[1])
    if problem.complete.sum() > 5 * len(everything):
        return [everything]
    always = observed.sum(axis=0) == (~np.isnan(problem.outcome.observed)).sum()
    sets = [np.union1d(everything[always], everything[term.columns]) for term in problem.design.terms]
    return [everything, *{tuple(columns): columns for columns in sets}.values()]


def _confirm_collinearity(
    problem: Problem, matrix: np.ndarray, observed: np.ndarray, columns: np.ndarray
) -> None:
    rows = observed[:, columns].all(axis=1)
    is_all_there_is = rows.sum() == observed[:, columns].sum(axis=0).min()
    if rows.sum() > 2 * len(columns) + 2 or is_all_there_is:
        whiten(matrix[np.ix_(rows, columns)], names=[problem.design.names[k] for k in columns])


def _confirm_separation(
    problem: Problem, matrix: np.ndarray, observed: np.ndarray, columns: np.ndarray
) -> None:
    intercept = np.flatnonzero((matrix == 1).all(axis=0))
    rows = observed[:, columns].all(axis=1)
    while True:
        names = [problem.design.names[k] for k in columns]
        offset = None if problem.offset is None else problem.offset[rows]
        y = problem.outcome.observed[rows]
        try:
            fit_glm(
                matrix[np.ix_(rows, columns)],
                y,
                problem.family,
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
