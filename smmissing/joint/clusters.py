"""What clusters and fixed effects change in a plan: its intercepts, and the clusters' own variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from smmissing.analysis.regression import Regression
from smmissing.data.columns import Variable
from smmissing.data.design import Design, TermCode, quote
from smmissing.data.expression import Expression
from smmissing.data.fixed_effects import FixedEffect, resampled_levels
from smmissing.data.panel import PanelSource
from smmissing.data.panel_checks import find_copied_column
from smmissing.data.source import Source
from smmissing.errors import DataError, DataWarning, warn
from smmissing.joint.plan import Plan
from smmissing.joint.ties import complete_lags, find_ties, older_shifts, with_first_values
from smmissing.numerics.absorption import Projection, is_nested
from smmissing.numerics.sandwich import cluster_sums

# Fewer agreements than this, expected to have failed by chance, do not show a variable to be constant.
_CONVINCING = 5
# This share of the clusters may each have one mistyped cell.
_STRAY_SHARE = 0.03
# Few levels with many rows each are dummies, which cost nothing in bias. Others are random intercepts.
_FEW_LEVELS, _MANY_ROWS, _MOST_DUMMY_CELLS = 20, 30, 20_000_000
# Time grows with the square of the number of dummies, so past this many they are level effects too.
_MOST_DUMMIES = 60
_ROWS_TO_TEST, _FEWEST_ROWS_FOR_SLOPES, _MOST_SLOPES = 50_000, 5, 3


class Clustered(NamedTuple):
    """A plan with its intercepts, and what its factors are to read.

    Attributes
    ----------
    terms : tuple
        The formula's terms, less those that became intercepts.
    covariates : list of str
        What the covariates' models read.
    further : list of str
        Those among them that the outcome's model needs beside `terms`: absorbed levels, and lags.
    cluster_level : list of str
        Those that have one value in each cluster.
    unshrunk : tuple of int
        The sets of levels whose effects on the outcome are reported, and are large enough to be left free.
    """

    plan: Plan
    terms: tuple[TermCode, ...]
    covariates: list[str]
    further: list[str]
    cluster_level: list[str]
    unshrunk: tuple[int, ...] = ()


def with_clusters(
    plan: Plan, analysis: Regression, auxiliary: Sequence[str], effects: Sequence[FixedEffect] = ()
) -> Clustered:
    """Give `plan` intercepts for absorbed effects and for identifiers written as terms, or else clusters."""
    identifiers, sets, dummies = _identifiers(analysis.design), [], []
    for effect in effects:
        codes = pd.factorize(effect.codes)[0]
        count = codes.max() + 1
        if count > min(_FEW_LEVELS, len(codes) / _MANY_ROWS, _MOST_DUMMY_CELLS / len(codes)):
            sets.append(codes)
        elif count > 1:
            label = f"{' by '.join(effect.columns)} effects"
            source, name = plan.source.with_variable(label, codes.astype(float))
            expression = Expression(f"C({quote(name)})", source)
            plan = replace(plan, source=source, expressions=(*plan.expressions, expression))
            dummies.append(name)
    written = [pd.factorize(expression.observed)[0] for expression in identifiers]
    sets += written
    if isinstance(plan.source, PanelSource):
        units = pd.factorize(resampled_levels(plan.source.units, plan.source.rows, analysis.sampling))[0]
        known = [*sets, *(effect.codes for effect in effects)]
        sets += [units] * (not any(is_nested(codes, units) for codes in known))
    sets.sort(key=lambda codes: -codes.max())
    groups = analysis.sampling.groups
    if groups is not None and (not sets or groups.max() > sets[0].max()):
        sets.insert(0, groups)
    # Clusters of one row cannot tell a random intercept from the error.
    sets = [codes for codes in sets if len(codes) > codes.max() + 5]
    swapped = identifiers if sets else []
    terms = tuple(t.factors for t in analysis.design.terms if t.factors not in [(e.name,) for e in swapped])
    terms = ((), *terms) if swapped and () not in terms else terms
    names = [v for v in analysis.design.variables if all(v not in e.variables for e in swapped)]
    covariates = [*names, *auxiliary]
    variables = [*covariates, *analysis.outcome.variables]
    plan = replace(plan, ties=find_ties(plan.source, variables))
    older = older_shifts(plan.ties)
    if analysis.outcome.variables and set(analysis.outcome.variables) <= set(older):
        raise DataError(
            f"The formula reads a later value of its incomplete outcome {analysis.outcome.name!r}, which "
            "cannot be imputed consistently. Remove that term, or use method='cc'."
        )
    covariates = list(dict.fromkeys(covariates + older))
    # The formula may have only their difference.
    alone = {name for term in analysis.design.terms if len(term.variables) == 1 for name in term.variables}
    tied = [name for tie in plan.ties for name in tie.names if name in covariates]
    further = dummies + [name for name in tied if name not in alone]
    if not sets:
        return Clustered(plan, terms, covariates + dummies, further, [])
    own = [name for name in dict.fromkeys(variables) if name not in older]
    if copied := find_copied_column(plan.source, own, sets[0]):
        raise DataError(copied)
    source, cluster_level, means = cluster_context(
        plan.source, sets[0], [v for v in covariates if v not in tied]
    )
    # A difference's errors are serially correlated, unless its earlier level is given.
    lags = complete_lags(source, analysis.outcome.variables, variables)
    source, firsts = with_first_values(source, lags)
    covariates, cluster_level = list(dict.fromkeys([*covariates, *lags, *firsts])), cluster_level + firsts
    further += [name for name in lags + firsts if name not in alone]
    carried = set(cluster_level) & set(analysis.incomplete)
    expressions = tuple(e.rebased(source) if carried & set(e.variables) else e for e in plan.expressions)
    plan = replace(plan, source=source, expressions=expressions, groups=sets[0], crossed=tuple(sets[1:]))
    plan = replace(plan, identifiers=tuple(e.name for e in swapped), predetermined=tuple(lags))
    large = [codes for codes in written if len(codes) >= _MANY_ROWS * (codes.max() + 1)]
    unshrunk = tuple(k for k, codes in enumerate(sets) if any(codes is each for each in large))
    return Clustered(plan, terms, covariates + dummies + means, further, cluster_level, unshrunk)


def compares_within_levels(plan: Plan, analysis: Regression, effects: Sequence[FixedEffect]) -> bool:
    """Whether the analysis compares a complete outcome within small levels.

    An imputed covariate far from the others of its level holds much of the variation within levels, and
    attenuates the slope. Long-tailed errors would allow such values. So would a random slope of the
    covariate, which grows together with them to explain a few outlying outcomes.
    """
    is_linear = analysis.is_linear_in(analysis.outcome.key)
    is_within = bool(effects) or (is_linear and _identifiers(analysis.design))
    is_complete = not np.isnan(analysis.outcome.observed).any()
    return bool(is_within and is_complete and plan.groups is not None)


def varying_slopes(
    plan: Plan, analysis: Regression, terms: Sequence[TermCode], only_complete: bool
) -> tuple[str, ...]:
    """Return the columns whose slopes clearly differ between clusters, by a score test (Lin 1997).

    One slope for all would make the completed clusters too alike. Imputed covariates do less of that harm
    than imputed outcomes, so they need a larger difference.
    """
    if plan.groups is None:
        return ()
    rows = np.flatnonzero(
        analysis.complete & (plan.groups <= plan.groups.max() * _ROWS_TO_TEST / analysis.nobs)
    )
    groups, design = pd.factorize(plan.groups[rows])[0], analysis.design
    own, sizes = (
        [term for term in design.terms if term.factors in terms and term.factors],
        np.bincount(groups),
    )
    if not own or len(rows) < _FEWEST_ROWS_FOR_SLOPES * max(len(sizes), 3):
        return ()
    raw, within = design.block(own, rows, {}).T, Projection([groups])
    X, y = within.residuals(raw), within.split(analysis.outcome.observed[rows])[0]
    lengths = np.linalg.norm(X, axis=0)
    X = np.where(lengths > 1e-9 * np.linalg.norm(raw, axis=0), X / (lengths + 1e-300), 0.0)
    scores = X * (y - X @ np.linalg.lstsq(X.T @ X, y @ X, rcond=1e-10)[0])[:, None]
    expected = cluster_sums(scores**2, groups) * (sizes / np.maximum(sizes - 1, 1))[:, None]
    excess = (cluster_sums(scores, groups) ** 2 - expected).sum(axis=0)
    least = 0.3 if np.isnan(analysis.outcome.observed).any() else 1.0
    is_clear = excess > np.maximum(2.5 * np.sqrt(2 * (expected**2).sum(axis=0)), least * expected.sum(axis=0))
    fixed = {name for tie in plan.ties for name in tie.names}
    if only_complete:
        fixed.update(analysis.incomplete)
    columns = [
        (name, fixed.isdisjoint(term.variables)) for term in own for name in design.names[term.columns]
    ]
    order = np.argsort(-excess / (expected.sum(axis=0) + 1e-300))
    return tuple(columns[k][0] for k in order if is_clear[k] and columns[k][1])[:_MOST_SLOPES]


def _identifiers(design: Design) -> list[Expression]:
    """Return the complete factors in no other term that have very many levels, or many of few rows each."""
    found = []
    for term in design.terms:
        if len(term.factors) == 1 and len(design.terms_of(term.variables)) == 1:
            expression = design.expressions[term.factors[0]]
            count = len(expression.levels or ())
            if (
                count > np.clip(design.nobs / _MANY_ROWS, _FEW_LEVELS, _MOST_DUMMIES)
                and expression.observed.min() >= 0
            ):
                found.append(expression)
    return found


def crowded_factor(design: Design) -> str | None:
    """Name a factor with too many levels for each conditional model to have its dummies."""
    return next((e.name for e in _identifiers(design) if len(e.levels or ()) > _MOST_DUMMIES), None)


def cluster_values(variable: Variable, groups: np.ndarray) -> np.ndarray | None:
    """Return each cluster's value, NaN if unknown, when the variable is evidently constant in clusters."""
    seen, values = ~variable.missing, np.full(groups.max() + 1, np.nan)
    values[groups[seen]] = variable.values[seen]
    known = values[~np.isnan(values)]
    strays = np.unique(groups[seen][values[groups[seen]] != variable.values[seen]])
    if len(strays) > _STRAY_SHARE * len(known) * variable.missing.any():
        return None
    disagreement = 1 - np.square(np.unique(known, return_counts=True)[1] / len(known)).sum()
    for cluster in strays:
        own, counts = np.unique(variable.values[seen & (groups == cluster)], return_counts=True)
        # A status that seldom changes has few values, or keeps its new one.
        if disagreement < 0.8 or counts.sum() - counts.max() > 1:
            return None
        values[cluster] = own[counts.argmax()]
    return values if (seen.sum() - len(known)) * disagreement >= _CONVINCING else None


def cluster_context(
    source: Source, groups: np.ndarray, names: Sequence[str]
) -> tuple[Source, list[str], list[str]]:
    """Find the cluster-level variables among `names`.

    Returns a source in which their values are carried to every row of a cluster, their names, and the names
    of new variables (cluster-level too) that hold the cluster means of complete row-level numbers. A
    cluster's own variables can be related to its rows only through such means.
    """
    cluster_level, means = [], []
    for name in names:
        values = cluster_values(source.variable(name), groups)
        if values is not None:
            own = source.variable(name).values
            if (is_stray := np.abs(own - values[groups]) > 0).any():
                warn(
                    f"{name!r} has one value in each cluster, except in {source.name_rows(is_stray)}. Its "
                    "gaps get the cluster's usual value. Correct those cells if they are mistyped.",
                    DataWarning,
                )
            source = source.with_values(name, np.where(np.isnan(own), values[groups], own))
            cluster_level.append(name)
    if any(source.variable(name).missing.any() for name in cluster_level):
        sizes = np.bincount(groups)
        for variable in [source.variable(name) for name in names if name not in cluster_level]:
            if not variable.missing.any() and (variable.levels is None or len(variable.levels) == 2):
                mean = np.bincount(groups, variable.values) / sizes
                if mean.std() > 1e-6 * variable.values.std():
                    source, name = source.with_variable(f"mean_{variable.name}", mean[groups])
                    means.append(name)
    return source, cluster_level + means, means
