"""What STROBE and Sterne et al. (2009) ask authors to say about missing data, filled in from a fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from smmissing.errors import IdentificationError, SmmissingError
from smmissing.explore.describe import Missingness, describe_source
from smmissing.explore.describe_layout import comparison_table, count_tables, visit_tables
from smmissing.models.base import Model, Subject
from smmissing.models.details.labels import flattened
from smmissing.reporting.compare_table import Comparison, Style
from smmissing.reporting.document import Block, Heading, Plot, Report
from smmissing.reporting.dropout import DropoutByArm, reference_of
from smmissing.reporting.prose import counts, methods_paragraph
from smmissing.reporting.references import cited_in
from smmissing.results import layout
from smmissing.results.base import Results
from smmissing.results.formats import format_number
from smmissing.results.margins import Margins
from smmissing.results.pooled import PooledResults
from smmissing.results.posterior import PosteriorResults
from smmissing.results.records import Table
from smmissing.results.summary import Summary
from smmissing.results.wording import listed

_MOST_PLOTTED = 30


def report(
    result: Results,
    *,
    title: str | None = None,
    exponentiate: bool | None = None,
    alpha: float = 0.05,
    by: str | None = None,
    also: object = (),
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
    by : str, optional
        For repeated outcomes, the arm by which to show dropout and differences. The default is the one that
        the fit names, or the formula's only baseline factor whose effect varies by visit.
    also : list or dict, optional
        Further analyses to append: results, margins, comparisons, tipping points or bounds. The keys of a
        dict are their headings.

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
    methods, follow_up, others = (
        methods_paragraph(result, subject, found),
        DropoutByArm.of(result, by),
        _named(also),
    )
    differences = _differences(
        {"Main analysis": result, **others}, follow_up.by if follow_up else None, alpha
    )
    results: list[Block] = [result.summary(alpha, exponentiate=ratios)]
    if comparison is not None:
        is_plotted = len(result.estimates.names) <= _MOST_PLOTTED
        results[:0] = [
            comparison,
            *[Plot(comparison.plot, "The estimates, with their intervals.")] * is_plotted,
        ]
    sections: dict[str, list[Block]] = {
        "Missing data": [*_missing_data(result, found), *_dropout(follow_up)],
        "Methods": [methods],
        "Results": [*differences, *results],
        "Diagnostics": [*_imputation_checks(result), *_weight_checks(result), *_chain_checks(result)],
        "Further analyses": [block for each in others.items() for block in _further(*each)],
        "For the authors to add": [_reminders(comparison is not None, bool(others))],
        "References": [works] if (works := cited_in(methods)) else [],
    }
    title = title or layout.title(result.description)
    return Report(title, sections, methods, comparison, None if follow_up is None else follow_up.table)


def _describe(subject: Subject) -> Missingness:
    """Describe the fit's own columns; no other is read."""
    source = subject.source.whole()
    names = {role: given if isinstance(given, str) else f"({role})" for role, given in subject.visits.items()}
    for role, given in subject.visits.items():
        source = source.with_column(names[role], source.argument(given, role))
    variables = [name for name in dict.fromkeys(subject.variables) if name not in names.values()]
    return describe_source(source, variables, subject.auxiliary, **{**names, **subject.sampled})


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
    if found.visits is not None and found.visits.shape[1] > 1:
        blocks.append(Plot(found.plot_visits, "Missing values over the visits."))
    if len(found.comparison):
        note = (
            "Differences speak against missing completely at random, but no table can show that values are "
            "missing at random."
        )
        blocks.append(Summary(None, [comparison_table(found.comparison)], [note]))
    return blocks


def _dropout(follow_up: DropoutByArm | None) -> list[Block]:
    if follow_up is None or not np.isnan(follow_up.outcomes).any():
        return []
    table = follow_up.table
    table["lost so far (%)"] = table["lost so far (%)"].map("{:.1f}".format)
    title = f"Dropout by {listed([str(name) for name in table.index.names])}"
    caption = (
        "Mean outcomes of the subjects who were last seen at each visit. Lines that lie apart speak against "
        "dropout completely at random."
    )
    return [
        follow_up.sentence,
        Summary(None, [Table(flattened(table), title)]),
        Plot(follow_up.plot, caption),
    ]


def _differences(analyses: Mapping[str, object], by: str | None, alpha: float) -> list[Block]:
    """Compare the arms at each visit in the first analysis, and at the last visit in all of its model's."""
    main, *_ = fitted = [each for each in analyses.values() if isinstance(each, Results)]
    if by is None or main.analysis is None or by not in main.analysis.covariates:
        return []
    reference = next((reference_of(each)[by] for each in fitted if by in reference_of(each)), None)
    try:
        tables = {
            name: each.contrasts(by, reference=reference, alpha=alpha)
            for name, each in analyses.items()
            if isinstance(each, Results) and each.model is main.model
        }
    except IdentificationError:  # a covariate is unknown at missed visits, so there are no adjusted means
        return []
    first, *others = tables.values()
    time, last = first.index.names[0], first.index[-1][0]
    shown = {f"Adjusted differences in the mean of {main.description.outcome}, by {time}": first}
    if others:
        shown[f"The difference at {time} = {last} in each analysis"] = pd.concat(
            {name: table.loc[last] for name, table in tables.items()}
        )
    return [
        Summary(None, [layout.coefficients(flattened(table), alpha, "estimate", title)])
        for title, table in shown.items()
    ]


def _numbers(frame: pd.DataFrame, title: str) -> Table:
    cells = flattened(frame).map(lambda value: format_number(value, 3) if isinstance(value, float) else value)
    return Table(
        cells.rename(columns=lambda name: str(name).replace("_", " ").replace("smd", "std. diff.")), title
    )


def _imputation_checks(result: Results) -> list[Block]:
    blocks: list[Block] = []
    if isinstance(result, PooledResults) and result.riv.any():
        frame = pd.DataFrame(
            {
                "fraction of missing information": result.fmi,
                "Monte Carlo error of estimate": result.mcse,
                "as a share of its SE": result.mcse / result.bse,
            }
        )
        blocks.append(
            Summary(None, [_numbers(frame, "Precision of the imputations, on the coefficients' scale")])
        )
    imputations = result.imputations
    if imputations is not None and imputations.columns:
        note = (
            "The imputed figure is the mean over the imputations, and lowest and highest are its extremes "
            "among them. Observed and imputed values need not agree. Look for values that the subject matter "
            "rules out."
        )
        table = _numbers(imputations.distributions(), "Observed and imputed values")
        blocks += [
            Summary(None, [table], [note]),
            Plot(imputations.plot_distributions, "Observed and imputed values."),
        ]
        if imputations.provenance.traces is not None:
            caption = (
                "Traces of the Markov chains that drew the imputations. They should overlap, with no trend. "
                "In short chains, R-hat can be well above 1 by chance."
            )
            blocks.append(Plot(imputations.plot_trace, caption))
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


def _named(also: object) -> dict[str, object]:
    if isinstance(also, Mapping):
        return {str(name): analysis for name, analysis in also.items()}
    analyses = also if isinstance(also, Sequence) else [also]
    return {f"Further analysis {number}": analysis for number, analysis in enumerate(analyses, 1)}


def _further(name: str, analysis: object) -> list[Block]:
    summary = analysis.summary() if hasattr(analysis, "summary") else analysis
    if not isinstance(summary, Summary):
        raise TypeError(
            f"also= takes results, comparisons, tipping points or bounds of smmissing, not "
            f"{type(analysis).__name__}. Put other packages' fits in smm.compare([...]) first."
        )
    plots = (
        [Plot(analysis.plot, summary.title or "The estimates, with their intervals.")]
        if hasattr(analysis, "plot")
        else []
    )
    return [Heading(name), summary, *plots]


def _reminders(has_comparison: bool, has_further: bool) -> list[str]:
    return [
        "Why values are missing, and how many eligible people never entered these data.",
        "Why the assumption above is plausible in this study. The data cannot confirm it.",
        *["What explains any important difference between the complete-case and the main analysis."]
        * has_comparison,
        *["How the conclusion changes if that assumption fails: see smm.tipping_point."] * (not has_further),
    ]
