"""What STROBE and Sterne et al. (2009) ask authors to say about missing data, filled in from a fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from smmissing.errors import SmmissingError
from smmissing.explore.describe import Missingness, describe
from smmissing.explore.describe_layout import comparison_table, count_tables, visit_tables
from smmissing.models.base import Model, Subject
from smmissing.reporting.compare_table import Comparison, Style
from smmissing.reporting.document import Block, Plot, Report
from smmissing.reporting.prose import counts, methods_paragraph
from smmissing.results import layout
from smmissing.results.base import Results
from smmissing.results.formats import format_number
from smmissing.results.margins import Margins
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Table
from smmissing.results.summary import Summary

_MOST_PLOTTED = 30


def report(
    result: Any,
    *,
    title: str | None = None,
    exponentiate: bool | None = None,
    alpha: float = 0.05,
    also: Any = (),
) -> Report:
    """Write up a fit: what was missing, the methods, the results beside complete cases, and diagnostics.

    Parameters
    ----------
    result : Results
        A fit of any model of smmissing, or of `smmissing.pool`.
    title : str, optional
    exponentiate : bool, optional
        Show ratios. The default is to do so where they have a name, such as odds ratios.
    alpha : float
        The intervals have level 1 - alpha.
    also : list, optional
        Further analyses to append: results, margins, comparisons, tipping points or bounds.

    Returns
    -------
    Report
        Has ``as_markdown()``, ``as_html()`` and ``save(path)``.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality")).fit(rng=0)
    >>> "Of 153 rows, 111 (72.5%) were complete." in smm.report(result).methods
    True
    """
    if not isinstance(result, Results) or Margins in result.details:
        raise TypeError(
            f"report takes the result of one fit, not {type(result).__name__}. Pass model.fit(...), and give "
            "margins, comparisons, tipping points or bounds as also=[...]."
        )
    subject = result.model.subject(result) if isinstance(result.model, Model) else None
    found = None if subject is None else _describe(subject)
    ratios = result.description.exponentiated is not None if exponentiate is None else exponentiate
    comparison = _beside_naive(result, subject, found, Style(ratios, ("ci",), (), alpha, 3))
    methods, further = methods_paragraph(result, subject, found), _further(also)
    results: list[Block] = [result.summary(alpha, exponentiate=ratios)]
    if comparison is not None:
        is_plotted = len(result.estimates.names) <= _MOST_PLOTTED
        results[:0] = [
            comparison,
            *[Plot(comparison.plot, "The estimates, with their intervals.")] * is_plotted,
        ]
    sections: dict[str, list[Block]] = {
        "Missing data": _missing_data(result, found),
        "Methods": [methods],
        "Results": results,
        "Diagnostics": [*_imputation_checks(result), *_weight_checks(result), *_chain_checks(result)],
        "Further analyses": further,
        "For the authors to add": [_reminders(bool(further))],
    }
    return Report(title or layout.title(result.description), sections, methods, comparison)


def _describe(subject: Subject) -> Missingness:
    """Describe the fit's own columns; no other is read."""
    source, variables = subject.source, list(dict.fromkeys(subject.variables))
    frame = source.frame[[source.label(name) for name in dict.fromkeys([*variables, *subject.auxiliary])]]
    names = {role: given if isinstance(given, str) else f"({role})" for role, given in subject.visits.items()}
    frame = frame.assign(
        **{names[role]: source.argument(v, role).array for role, v in subject.visits.items()}
    )
    return describe(frame, [name for name in variables if name not in names.values()], **names)


def _beside_naive(
    result: Results, subject: Subject | None, found: Missingness | None, style: Style
) -> Comparison | None:
    if subject is None or subject.naive is None or found is None or not (found.incomplete or found.n_absent):
        return None
    naive: Results | str
    try:
        naive = subject.naive()
    except SmmissingError as error:
        naive = str(error)
    label = layout.METHOD_NAMES.get(result.method, result.method).capitalize()
    return Comparison({label: result, subject.naive_label: naive}, style, None, None)


def _missing_data(result: Results, found: Missingness | None) -> list[Block]:
    blocks: list[Block] = list(filter(None, [counts(result, found)]))
    if found is None or not (found.incomplete or found.n_absent):
        return blocks
    blocks.append(Summary(None, [*count_tables(found), *visit_tables(found)]))
    if len(found.incomplete) > 1:
        blocks.append(Plot(found.plot_patterns, "Which variables are missing together."))
    if found.visits is not None and found.visits.shape[1]:
        blocks.append(Plot(found.plot_visits, "Missing values over the visits."))
    if len(found.comparison):
        note = (
            "These are unweighted. Differences speak against missing completely at random, but no table can "
            "show that values are missing at random."
        )
        blocks.append(Summary(None, [comparison_table(found.comparison)], [note]))
    return blocks


def _numbers(frame: pd.DataFrame, title: str) -> Table:
    cells = frame.map(lambda value: format_number(value, 3) if isinstance(value, float) else value)
    return Table(
        cells.rename(columns=lambda name: str(name).replace("_", " ").replace("smd", "std. diff.")), title
    )


def _imputation_checks(result: Results) -> list[Block]:
    blocks: list[Block] = []
    if isinstance(result, PooledResults) and result.riv.any():
        frame = pd.DataFrame(
            {
                "missing information": result.fmi,
                "Monte Carlo error of estimate": result.mcse,
                "as share of SE": result.mcse / result.bse,
            }
        )
        blocks.append(
            Summary(None, [_numbers(frame, "Precision of the imputations, on the coefficients' scale")])
        )
    imputations = result.imputations
    if imputations is not None and imputations.columns:
        note = "They need not agree. Look for values that the subject matter rules out."
        table = _numbers(imputations.distributions(), "Observed and imputed values")
        blocks += [
            Summary(None, [table], [note]),
            Plot(imputations.plot_distributions, "Observed and imputed values."),
        ]
        if imputations.provenance.traces is not None:
            blocks.append(Plot(imputations.plot_trace, "The sampler's chains. Short ones differ by chance."))
    return blocks


def _weight_checks(result: Results) -> list[Block]:
    if not hasattr(result, "balance") or not len(balance := result.balance()):
        return []
    tables = [_numbers(balance, "Balance before and after weighting")]
    if hasattr(result, "overlap"):
        tables.append(_numbers(result.overlap().astype(object).T, "Propensities and weights"))
        plots = [Plot(result.plot_overlap, "The fitted probabilities of treatment.")]
    else:
        plots = [
            Plot(result.plot_probabilities, "The fitted probabilities of being observed."),
            Plot(result.plot_weights, "The weights."),
        ]
    return [Summary(None, tables), Plot(result.plot_balance, "Standardised differences."), *plots]


def _chain_checks(result: Results) -> list[Block]:
    if not isinstance(result, PosteriorResults):
        return []
    text = (
        f"The chains have {'not ' * (not result.mixed)}mixed: R-hat is up to {result.rhat.max():.3f}, "
        f"and the smallest effective sample size is {min(result.ess.min(), result.ess_tail.min()):.0f}."
    )
    return [text, Plot(result.plot_trace, "The draws of each chain.")]


def _further(also: Any) -> list[Block]:
    blocks: list[Block] = []
    for analysis in also if isinstance(also, Sequence) else [also]:
        summary = analysis.summary() if hasattr(analysis, "summary") else analysis
        if not isinstance(summary, Summary):
            raise TypeError(
                f"also= takes results, comparisons, tipping points or bounds of smmissing, not "
                f"{type(analysis).__name__}. Put other packages' fits in smm.compare([...]) first."
            )
        blocks.append(summary)
        if hasattr(analysis, "plot"):
            blocks.append(Plot(analysis.plot, summary.title or "The estimates, with their intervals."))
    return blocks


def _reminders(has_further: bool) -> list[str]:
    return [
        "Why values are missing, and how many eligible people never entered these data.",
        "Why the assumption above is plausible in this study. The data cannot confirm it.",
        "What explains any important difference between the complete-case and the main analysis.",
        *["How the conclusion changes if that assumption fails: see smm.tipping_point."] * (not has_further),
    ]
