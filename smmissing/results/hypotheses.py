"""Linear hypotheses: reading them, and their t and Wald tests."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import linalg, special

from smmissing.errors import FormulaError, IdentificationError
from smmissing.results.records import Estimates, TermPositions

Constraints = tuple[np.ndarray, np.ndarray]

# Past this, Student's t equals the normal law to rounding, and old SciPy cannot take infinity.
_LARGEST_DF = 1e10


def two_sided_pvalue(statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Two-sided p-values of t statistics, or of z statistics where `df` is infinite."""
    tail = -np.abs(statistic)
    return 2 * np.where(np.isinf(df), special.ndtr(tail), special.stdtr(np.minimum(df, _LARGEST_DF), tail))


def critical_value(alpha: float, df: np.ndarray) -> np.ndarray:
    """The half-width, in standard errors, of a two-sided interval for each of `df`."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval; got {alpha}.")
    distinct, position = np.unique(df, return_inverse=True)
    student = special.stdtrit(np.minimum(distinct, _LARGEST_DF), alpha / 2)
    return -np.where(np.isinf(distinct), special.ndtri(alpha / 2), student)[position]


def ratio(effect: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Effects in standard errors; NaN for a quantity that is fixed rather than estimated."""
    return effect / np.where(error > 0, error, np.nan)


def _any_spacing(name: str) -> str:
    tokens = ["['\"]" if token in "'\"" else re.escape(token) for token in re.findall(r"\w+|\S", name)]
    return r"\s*".join(tokens)


def number_names(text: str, names: Sequence[str]) -> str:
    """Replace each of `names` in `text` by a placeholder that holds its position."""
    # Longer names come first so that "x:z" is not read as "x"; exact spellings win ties.
    spellings = sorted(
        (-len("".join(name.split())), loose, position, pattern)
        for position, name in enumerate(names)
        for loose, pattern in enumerate((re.escape(name), _any_spacing(name)))
    )
    alternatives = "|".join(f"({pattern})" for *_, pattern in spellings)
    return re.sub(
        rf"(?<![\w.])(?:{alternatives})(?![\w.])",
        lambda match: f"_{spellings[(match.lastindex or 0) - 1][2]}_",
        text,
    )


def find_name(text: str, names: Sequence[str]) -> int | None:
    """The position in `names` of `text`, however it is spaced."""
    match = re.fullmatch(r"_(\d+)_", number_names(text.strip(), names))
    return int(match[1]) if match else None


def read_constraints(hypothesis: Any, names: Sequence[str], terms: TermPositions) -> Constraints:
    """The matrix L and values q of the hypothesis L params = q."""
    from patsy import DesignInfo, PatsyError

    def numbered(text: str) -> str:
        term = find_name(text, list(terms))
        if term is not None and find_name(text, names) is None:
            return ", ".join(np.array(placeholders)[list(terms.values())[term]])
        return number_names(text, names)

    placeholders = [f"_{position}_" for position in range(len(names))]
    given = hypothesis
    if isinstance(given, str):
        given = numbered(given)
    elif isinstance(given, Mapping):
        given = {number_names(name, names): value for name, value in given.items()}
    elif isinstance(given, list | tuple) and all(isinstance(part, str) for part in given):
        given = [numbered(part) for part in given]
    elif hasattr(given, "reindex"):
        labels = given.axes[-1]
        if labels.isin(names).all():
            given = given.reindex(names, axis=given.ndim - 1, fill_value=0.0)
        elif labels.inferred_type != "integer":
            raise FormulaError(f"{list(labels.difference(names))} are not among {', '.join(names)}.")
    try:
        constraint = DesignInfo(placeholders).linear_constraint(given)
    except (PatsyError, ValueError, IndexError) as error:
        reason = getattr(error, "message", error)
        raise FormulaError(
            f"Cannot read the hypothesis {hypothesis!r} ({reason}). Write linear equations, such as "
            f"'{names[-1]} = 0', in these coefficients: {', '.join(names)}."
        ) from None
    return constraint.coefs, constraint.constants.ravel()


def t_test(estimates: Estimates, constraints: Constraints) -> Any:
    """A separate test of each constraint, as statsmodels' ContrastResults."""
    from statsmodels.stats.contrast import ContrastResults

    contrasts, values = constraints
    effect = contrasts @ estimates.params
    error = np.sqrt(estimates.variances(contrasts))
    statistic = ratio(effect - values, error)
    df = estimates.df_rule.each(contrasts)
    if np.isinf(df).all():
        return ContrastResults(
            effect=effect, sd=error, statistic=statistic, df_denom=np.inf, distribution="norm"
        )
    return ContrastResults(
        effect=effect, sd=error, t=statistic, df_denom=df[0] if (df == df[0]).all() else df
    )


def _independent(estimates: Estimates, constraints: Constraints) -> tuple[np.ndarray, np.ndarray]:
    """Contrasts and their departures from the hypothesis, in standard errors, without redundant ones."""
    contrasts, values = constraints
    error = np.sqrt(estimates.variances(contrasts))
    unit = np.where(error > 0, error, 1.0)
    contrasts, departure = contrasts / unit[:, None], (contrasts @ estimates.params - values) / unit
    correlation = contrasts @ estimates.cov @ contrasts.T
    triangle, order = linalg.qr(correlation, mode="r", pivoting=True)
    keep = np.sort(order[np.abs(np.diag(triangle)) > 1e-13 * len(order)])
    implied = correlation[:, keep] @ np.linalg.solve(correlation[np.ix_(keep, keep)], departure[keep])
    if not len(keep) or np.abs(implied - departure).max() > 1e-5 * (1 + np.abs(departure).max()):
        raise IdentificationError(
            f"These {len(values)} constraints cannot be tested together: their covariance has rank "
            f"{len(keep)}. They contradict each other, concern a fixed quantity, or outnumber the clusters. "
            "Test fewer at a time."
        )
    return contrasts[keep], departure[keep]


def wald_test(estimates: Estimates, constraints: Constraints, use_f: bool | None) -> Any:
    """The joint test of the constraints: F where the denominator df is finite, else chi-square."""
    from statsmodels.stats.contrast import ContrastResults

    contrasts, departure = _independent(estimates, constraints)
    count = len(contrasts)
    cov = contrasts @ estimates.cov @ contrasts.T
    if count == 1:
        df = float(estimates.df_rule.each(contrasts)[0])
    else:
        cov, df = estimates.df_rule.joint(contrasts, cov)
    chi2 = float(departure @ np.linalg.solve(cov, departure))
    if np.isfinite(df) if use_f is None else use_f:
        return ContrastResults(F=chi2 / count, df_num=count, df_denom=min(df, _LARGEST_DF))
    return ContrastResults(chi2=chi2, statistic=chi2, df_denom=count, distribution="chi2", dist_args=(count,))
