"""What goes where in the summary of a fit."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from itertools import zip_longest

import pandas as pd

from smmissing.results.formats import format_cell, format_number, format_pvalue
from smmissing.results.records import Description, Table
from smmissing.results.wording import labelled, printed_label, standard_errors

METHOD_NAMES = {
    "cc": "complete cases",
    "ipw": "inverse probability weighting",
    "dr": "doubly robust",
    "mi": "multiple imputation",
    "ml": "maximum likelihood",
    "reml": "restricted maximum likelihood",
    "bayes": "Bayesian",
    "twostep": "two-step",
    "conditional_mean": "conditional mean imputation",
}

# The heading and number format of the tidy columns that are not on the coefficient's scale.
_COLUMNS = {
    "df": ("df", ".1f"),
    "fmi": ("FMI", ".3f"),
    "rhat": ("R-hat", ".3f"),
    "ess": ("ESS", ".0f"),
    "ess_bulk": ("bulk ESS", ".0f"),
    "ess_tail": ("tail ESS", ".0f"),
}
_ABBREVIATIONS = {
    "fmi": "FMI: fraction of missing information",
    "rhat": "R-hat: near 1 if the Markov chains agree",
    **dict.fromkeys(("ess", "ess_bulk", "ess_tail"), "ESS: effective sample size"),
}


def title(description: Description) -> str:
    """The model and the method, in words."""
    return f"{description.title}: {METHOD_NAMES.get(description.method, description.method)}"


def head(description: Description) -> Table:
    """The facts of a fit, in two columns."""
    facts = {
        "Outcome": description.outcome,
        "Event": description.event,
        "Family": description.family,
        "Link": description.link,
        "Standard errors": standard_errors(description.cov_type),
        "Seed": description.seed,
        "Rows supplied": description.nobs_supplied,
        "Rows complete": description.nobs_complete,
        "Rows used": description.nobs,
        "Clusters": description.clusters,
        **description.statistics,
    }
    pairs = [
        (f"{printed_label(label)}:", format_cell(fact)) for label, fact in facts.items() if fact is not None
    ]
    half = math.ceil(len(pairs) / 2)
    rows = [(*left, *right) for left, right in zip_longest(pairs[:half], pairs[half:], fillvalue=("", ""))]
    return Table(pd.DataFrame(rows), header=False, index=False)


def nuisance_models(description: Description) -> dict[str, str]:
    """The fit's labelled lines, with those of imputation models named as such."""
    opening = "Imputation model for" if description.method == "mi" else "Model for"
    return {re.sub("^Model for", opening, label): text for label, text in description.helpers.items()}


def notes(description: Description) -> list[str]:
    """The formula, nuisance models, assumption and repairs of a fit, a paragraph each."""
    lines = {
        "Formula": description.formula,
        **nuisance_models(description),
        "Assumption": description.assumption,
    }
    return [*labelled(lines), *(f"Note: {note}" for note in description.notes)]


def abbreviations(columns: Collection[str]) -> list[str]:
    """A paragraph that spells out the headings of these tidy columns, if any needs it."""
    spelt = dict.fromkeys(_ABBREVIATIONS[name] for name in columns if name in _ABBREVIATIONS)
    return [f"{'; '.join(spelt)}."] if spelt else []


def coefficients(tidy: pd.DataFrame, alpha: float, label: str = "coef", title: str | None = None) -> Table:
    """The display form of a frame from ``Results.to_frame``; `label` heads the estimates."""
    normal = "df" not in tidy or bool((tidy["df"] == math.inf).all())
    letter = "z" if normal else "t"
    on_scale = {
        "estimate": label,
        "std_error": "std err",
        "conf_low": f"[{alpha / 2:g}",
        "conf_high": f"{1 - alpha / 2:g}]",
    }
    shown = {}
    for name, column in tidy.items():
        if name in on_scale:
            pairs = zip(column, tidy["std_error"], strict=True)
            shown[on_scale[name]] = [format_number(value, error=error) for value, error in pairs]
        elif name == "statistic":
            shown[letter] = ["" if math.isnan(value) else f"{value:.3f}" for value in column]
        elif name == "p_value":
            shown[f"P>|{letter}|"] = [format_pvalue(value) for value in column]
        elif name not in _COLUMNS:
            shown[name] = [format_cell(value) for value in column]
        elif not (name == "df" and normal):
            heading, spec = _COLUMNS[name]
            shown[heading] = [format(value, spec if value < 1e6 else ".1e") for value in column]
    return Table(pd.DataFrame(shown, index=tidy.index.rename(None)), title)
