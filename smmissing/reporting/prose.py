"""The methods paragraph of a report."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from importlib.metadata import version

from smmissing import __version__
from smmissing.explore.describe import Missingness
from smmissing.models.base import Subject
from smmissing.results.base import Results
from smmissing.results.formats import format_cell

_HANDLING = {
    "cc": "Rows with a missing value were left out (a complete-case analysis).",
    "ipw": "Observed rows were weighted by the inverse of their estimated probabilities.",
    "dr": "We used doubly robust estimation (augmented inverse probability weighting).",
    "ml": "We maximised the likelihood of the observed data.",
    "reml": "We used restricted maximum likelihood on the observed outcomes.",
    "bayes": "We sampled the posterior distribution given the observed data.",
    "twostep": "We used Heckman's two-step estimator.",
    "mi": "",
}
_ANALYSES = {
    "Linear model": "a linear model",
    "Generalized linear model": "a generalized linear model",
    "Generalized estimating equations": "by generalized estimating equations",
    "Mixed model for repeated measures": "a mixed model for repeated measures",
    "Heckman selection model": "a Heckman selection model",
}
_ERRORS = {
    "nonrobust": "model-based",
    "model-based": "model-based",
    "observed information": "from the observed information",
    "cluster": "from a sandwich estimator that allows for clustering",
    "bootstrap": "from a bootstrap of the whole analysis",
    "cluster bootstrap": "from a bootstrap of the whole analysis that resampled clusters",
}


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def share(count: int, total: int) -> str:
    percent = 100 * count / total
    return "<0.1%" if 0 < percent < 0.05 else ">99.9%" if 99.95 <= percent < 100 else f"{percent:.1f}%"


def counts(result: Results, found: Missingness | None) -> str:
    """Say how many rows there were, and what they lacked."""
    supplied, complete, used, sentences = result.nobs_supplied, result.nobs_complete, result.nobs, []
    if supplied and complete is not None:
        sentences.append(f"Of {supplied:,} rows, {complete:,} ({share(complete, supplied)}) were complete.")
    if found is not None:
        lacking = found.variables["missing"][found.incomplete[::-1]]
        parts = [f"{name} ({count:,}; {share(count, found.nobs)})" for name, count in lacking.items()]
        sentences.append(f"Values were missing for {listed(parts)}." if parts else "")
        sentences.append(f"Another {found.n_absent:,} scheduled visits had no row." if found.n_absent else "")
    if used is not None:
        only = result.method == "ipw" and complete is not None and complete < used
        how = f", of which the {used - (complete or 0):,} incomplete ones informed only the weights" * only
        sentences.append(f"The analysis used {used:,} rows{how}.")
    return " ".join(filter(None, sentences))


def _analysis(result: Results, subject: Subject | None) -> list[str]:
    fit = result.description
    details = [f"{fit.family} family", f"{fit.link} link"] if fit.family and fit.link else []
    details += [f"event: {fit.event}"] if fit.event else []
    formula = f", with the formula {fit.formula}" if fit.formula else ""
    formula += f" ({', '.join(details)})" if details else ""
    opening = (
        f"The analysis was {_ANALYSES[fit.title]}" if fit.title in _ANALYSES else f"Analysis: {fit.title}"
    )
    sentences = [f"{opening}{formula}."]
    for role, given in getattr(result.analysis, "offset_arguments", {}).items():
        if given is not None:
            sentences.append(f"The {role} was {given}." if isinstance(given, str) else f"It had an {role}.")
    return sentences + ["Sampling weights were applied."] * bool(subject and subject.is_weighted)


def _handling(result: Results) -> list[str]:
    fit, figures = result.description, result.description.statistics
    sentences = [_HANDLING.get(fit.method, f"Missing values were filled in by {fit.method}.")]
    if "Imputations of each" in figures:
        sentences.append(
            f"Each of {figures['Resamples']} bootstrap resamples was imputed "
            f"{figures['Imputations of each']} times, and the fits were pooled by von Hippel and Bartlett's "
            "rule."
        )
    elif "Imputations" in figures and fit.seed is None and result.completions is not None:
        sentences.append("No value needed imputing.")
    elif "Imputations" in figures:
        sentences.append(
            f"Missing values were multiply imputed {figures['Imputations']} times, and the fits were "
            "pooled by Rubin's rules with Barnard and Rubin's degrees of freedom."
        )
        if fit.method == "mi" and fit.formula and result.completions is not None:
            sentences.append("The imputation model included the outcome and the terms of the formula.")
    if "Chains" in figures:
        sentences.append(
            f"We kept {figures['Draws per chain']:,} draws from each of {figures['Chains']} chains."
        )
    return sentences


def _errors(result: Results) -> list[str]:
    fit, kind = result.description, result.cov_type
    if kind is None:
        return []
    text = _ERRORS.get(kind, f"from a sandwich estimator ({kind})" if "HC" in kind else kind)
    text += f" ({fit.statistics['Resamples']} resamples)" if "Resamples" in fit.statistics else ""
    if "HC" in kind and fit.method in ("ipw", "dr"):
        text += ", which allows for estimating the weights"
    return [f"Standard errors were {text}.", f"There were {fit.clusters:,} clusters." if fit.clusters else ""]


def methods_paragraph(result: Results, subject: Subject | None, found: Missingness | None) -> str:
    """Return what a methods section should say about the fit."""
    fit = result.description
    sentences = [*_analysis(result, subject), counts(result, found), *_handling(result)]
    if subject and subject.auxiliary and fit.method != "cc":
        sentences.append(f"Auxiliary variables: {listed(subject.auxiliary)}.")
    sentences += [f"{label}: {text.rstrip('.')}." for label, text in fit.helpers.items()]
    sentences += _errors(result)
    if fit.assumption:
        sentences.append(f"Assumption: {fit.assumption.rstrip('.')}.")
    packages = [f"{name} {version(name)}" for name in ("numpy", "scipy", "pandas", "patsy", "statsmodels")]
    seed = "" if fit.seed is None else f", with the random seed {fit.seed}"
    sentences.append(
        f"We used smmissing {__version__} (Python {platform.python_version()}, {', '.join(packages)}){seed}."
    )
    return format_cell(" ".join(filter(None, sentences)))
