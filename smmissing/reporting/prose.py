"""The methods paragraph of a report."""

from __future__ import annotations

import platform
import re
from importlib.metadata import version

from smmissing.data.rules import rule_sentences
from smmissing.explore.describe import Missingness
from smmissing.models.base import AnalysisModel, Subject
from smmissing.results.base import Results
from smmissing.results.formats import format_cell
from smmissing.results.imputed import ImputedResults
from smmissing.results.pooled import PooledResults
from smmissing.results.wording import in_words, listed
from smmissing.weighting.treatment import EffectEstimator

_HANDLING = {
    "cc": "Rows with a missing value were left out (a complete-case analysis).",
    "ipw": "Complete rows were weighted by the inverse of their estimated probability of being complete "
    "(Seaman and White 2013).",
    "dr": "We used doubly robust estimation by augmented inverse probability weighting (Robins et al. 1994).",
    "ml": "We used maximum likelihood on all the observed data (Little and Rubin 2019).",
    "reml": "We used restricted maximum likelihood on the observed outcomes.",
    "bayes": "We used Bayesian inference, sampling the posterior distribution given the observed data.",
    "twostep": "We used the two-step estimator.",
    "conditional_mean": "Missing outcomes were replaced by their conditional means under that model, "
    "fitted by restricted maximum likelihood, and the completed data were analysed by generalized least "
    "squares (Wolbers et al. 2022).",
    "mi": "",
}
_EFFECT_ESTIMATORS = {
    False: "We used inverse probability of treatment weighting.",
    True: _HANDLING["dr"],
}
#: What follows "We used", by the title of the fit.
_ANALYSES = {
    "Linear model": "a linear model",
    "Generalized linear model": "a generalized linear model",
    "Generalized estimating equations": "generalized estimating equations (Liang and Zeger 1986)",
    "Mixed model for repeated measures": "a mixed model for repeated measures",
    "Mixed model": "a mixed-effects model",
    "Heckman selection model": "a sample selection model (Heckman 1979)",
    "Ordinal regression": "a cumulative link model (McCullagh 1980)",
    "Multinomial logistic regression": "multinomial logistic regression",
    "Tobit regression": "censored normal regression (Tobin 1958)",
    "Interval regression": "normal regression for an interval-censored outcome",
    "Cox regression": "proportional hazards regression (Cox 1972)",
    "Fine-Gray regression": "a proportional subdistribution hazards model (Fine and Gray 1999)",
    "Accelerated failure time": "an accelerated failure time model",
    "Kaplan-Meier": "the product-limit estimator of survival (Kaplan and Meier 1958)",
    "Aalen-Johansen": "the nonparametric estimator of cumulative incidence (Aalen and Johansen 1978)",
    "Linear model with fixed effects": "a linear model with fixed effects",
    "Poisson model with fixed effects": "Poisson regression with fixed effects",
    "Two-stage least squares": "instrumental variables, by two-stage least squares",
    "Quantile regression": "quantile regression (Koenker and Bassett 1978)",
    "Lee bounds": "trimming bounds on the treatment effect (Lee 2009)",
    "Multivariate normal": "a multivariate normal model",
    "Contingency table": "a multinomial model for the contingency table",
    "Estimating equations": "our own estimating equations",
}
_ERRORS = {
    "nonrobust": "model-based",
    "model-based": "model-based",
    "observed information": "from the observed information",
    "Kenward-Roger": "model-based, with the first-order small-sample adjustment (Kenward and Roger 1997)",
    "jackknife": "from a jackknife of the whole analysis that left out one subject at a time",
    "HC0": "robust (White 1980), from a sandwich estimator (HC0)",
    "cluster": "from a cluster-robust sandwich estimator (Liang and Zeger 1986)",
    "cluster HC0": "from a cluster-robust sandwich estimator (Liang and Zeger 1986)",
    "two-way cluster": "from a sandwich estimator that allows for two-way clustering (Cameron et al. 2011)",
    "survey linearisation": "from Taylor linearisation under the survey design (Binder 1983)",
    "bootstrap": "from a bootstrap of the whole analysis",
    "cluster bootstrap": "from a bootstrap of the whole analysis that resampled clusters",
    "survey bootstrap": "from a bootstrap of the whole analysis that resampled primary sampling units",
}
#: An assumption that starts in another way may start with a variable's name.
_PLAIN_OPENINGS = (
    "Values ",
    "Whether ",
    "Given ",
    "There ",
    "The ",
    "the ",
    "Dropout ",
    "A row",
    "Missed ",
    "After ",
)
#: Where a summary's phrase has a source.
_SOURCES = {
    "jump to reference": "Carpenter et al. 2013",
    "copy reference": "Carpenter et al. 2013",
    "copy increments": "Carpenter et al. 2013",
    "last mean carried forward": "Carpenter et al. 2013",
    "return to baseline": "Qu and Dai 2022",
}


def share(count: int, total: int) -> str:
    percent = 100 * count / total
    return "<0.1%" if 0 < percent < 0.05 else ">99.9%" if 99.95 <= percent < 100 else f"{percent:.1f}%"


def counts(result: Results, found: Missingness | None) -> str:
    """Say how many rows there were, and what they lacked."""
    supplied, complete, used, sentences = result.nobs_supplied, result.nobs_complete, result.nobs, []
    absent, total = 0 if found is None else found.n_absent, supplied
    if supplied and complete is not None:
        total, rows = supplied + absent, "scheduled visits" if absent else "rows"
        if isinstance(model := result.model, AnalysisModel) and model.whole.has_every_row:
            members = int(model.source.in_scope(model.whole.variables).sum())
            if members < supplied:
                sentences.append(f"The data had {supplied:,} rows.")
                where = "in the subpopulation" if model.intake.condition else "within the panel's times"
                total, rows = members, f"rows {where}"
        sentences.append(f"Of {total:,} {rows}, {complete:,} ({share(complete, total)}) were complete.")
        sentences.append(f"{absent:,} had no row in the data." if absent else "")
    if found is not None:
        lacking = found.variables["missing"][found.incomplete[::-1]]
        parts = [f"{name} ({count:,}; {share(count, found.nobs)})" for name, count in lacking.items()]
        where = "Over all the rows in the data, values" if absent or found.nobs != total else "Values"
        sentences.append(f"{where} were missing for {listed(parts)}." if parts else "")
    if used is not None:
        only = result.method == "ipw" and complete is not None and complete < used
        how = f", of which the {used - (complete or 0):,} incomplete ones informed only the weights" * only
        sentences.append(f"The analysis used {used:,} rows{how}.")
    return " ".join(filter(None, sentences))


def _lowered(text: str) -> str:
    return text[:1].lower() + text[1:]


def _analysis(result: Results, subject: Subject | None) -> list[str]:
    fit = result.description
    details = [f"{name} {kind}" for name, kind in ((fit.family, "family"), (fit.link, "link")) if name]
    details = details * ((fit.family, fit.link) != ("gaussian", "identity")) + [f"event: {fit.event}"] * bool(
        fit.event
    )
    formula = f", with the formula {fit.formula}" if fit.formula else ""
    formula += f" ({', '.join(details)})" if details else ""
    if isinstance(result.analysis, EffectEstimator):
        source = " (Li et al. 2018)" * (result.analysis.estimand == "ATO")
        sentences = [
            f"We estimated the {_lowered(fit.title)}{source} of {result.analysis.treatment.name} on "
            f"{fit.outcome}."
        ]
    elif fit.title in _ANALYSES or fit.formula:
        sentences = [f"We used {_ANALYSES.get(fit.title, f'a {_lowered(fit.title)}')}{formula}."]
    else:
        sentences = []
    for role, given in getattr(result.analysis, "offset_arguments", {}).items():
        if given is not None:
            sentences.append(f"The {role} was {given}." if isinstance(given, str) else f"It had an {role}.")
    return sentences + ["Sampling weights were applied."] * bool(subject and subject.is_weighted)


def _handling(result: Results) -> list[str]:
    fit, figures, analysis = result.description, result.description.statistics, result.analysis
    sentences = [_HANDLING.get(fit.method, f"Missing values were filled in once, by {fit.method}.")]
    if fit.method in ("ml", "bayes") and result.completions is not None:
        combined = "maximum likelihood estimates" if fit.method == "ml" else "large-sample posteriors"
        return [
            f"Missing values were simulated {len(result.completions.analyses)} times under the models below, "
            f"and the completed data sets' {combined} were combined, as in multiple imputation (Rubin 1987)."
        ]
    if isinstance(analysis, EffectEstimator):
        sentences = [*sentences[: fit.method == "cc"], _EFFECT_ESTIMATORS[analysis.is_augmented]]
    if "Folds" in figures:
        sentences.append(
            f"Learners were cross-fitted over {figures['Folds']} folds (Chernozhukov et al. 2018)."
        )
    if "Chains" in figures:
        sentences.append(
            f"We kept {figures['Draws per chain']:,} draws from each of {figures['Chains']} Markov chains."
        )
    return sentences + _imputation(result)


def _imputation(result: Results) -> list[str]:
    fit, figures = result.description, result.description.statistics
    if "Imputations of each" in figures:
        return [
            f"Each of {figures['Resamples']} bootstrap resamples was imputed "
            f"{figures['Imputations of each']} times, and the fits were pooled by analysis of variance (von "
            "Hippel and Bartlett 2021)."
        ]
    if not isinstance(result, PooledResults):
        return []
    pooled = (
        "the fits were pooled by Rubin's rules (Rubin 1987), with small-sample degrees of freedom "
        "(Barnard and Rubin 1999)"
    )
    if not isinstance(result, ImputedResults):
        return [f"The model was fitted to each of {result.m} completed data sets, and {pooled}."]
    if fit.seed is None:
        return ["No value needed imputing."]
    model = (
        "The imputation model was a sequence of regressions that included the outcome and the terms of the "
        "formula, so as to be compatible with the analysis (Bartlett et al. 2015)."
    )
    if result.analysis is not None and not result.analysis.has_every_row:
        model = "Each visit's outcome was imputed by a regression on the covariates and the earlier visits."
    return [
        f"Missing values were multiply imputed {result.m} times, and {pooled}.",
        model * bool(fit.formula),
    ]


def _nuisance(label: str, text: str) -> str:
    """Turn one of a summary's labelled lines into a sentence."""
    text = in_words(label, text).rstrip(".")
    if label == "Calibration":
        return (
            "To protect against errors in those models, the imputations were calibrated so that they "
            "reproduced the analysis's estimating equations in the observed rows, weighted by their odds "
            "of being missing (after van der Laan and Rubin 2006)."
        )
    if label == "Fitted by":
        spelt = text.replace("REML", "restricted maximum likelihood").replace(" df", " degrees of freedom")
        return f"It was fitted by {spelt.replace('; ', ', with ')}."
    if label == "Degrees of freedom":
        return f"Tests and intervals used {text} degrees of freedom."
    if label.startswith(("Working correlation", "Covariance over")):
        return f"The {_lowered(label)} was {text}."
    if "model" in label.lower():
        label = label.replace("for hazard of", "for the hazard of")
        text, is_clause = re.subn(r"^(multinomial )?logit, given ", r"a \1logistic regression on ", text)
        verb = "were" if label.endswith("models") else "was"
        return f"The {_lowered(label)} {verb}{':' * (not is_clause)} {text}."
    return f"{label}: {text}."


def _errors(result: Results) -> list[str]:
    fit, kind = result.description, result.cov_type
    if kind is None:
        return []
    text = _ERRORS.get(kind, f"from {kind}")
    if kind not in _ERRORS and "HC" in kind:
        robust = "cluster-robust" if kind.startswith("cluster") else "robust"
        text = f"{robust} (MacKinnon and White 1985), from a sandwich estimator ({kind[-3:]})"
    text += f" ({fit.statistics['Resamples']} resamples)" if "Resamples" in fit.statistics else ""
    if "HC" in kind and fit.method in ("ipw", "dr") and "Folds" not in fit.statistics:
        text += ", which allows for estimating the weights"
    is_each = isinstance(result, PooledResults) and result.riv.any()
    return [
        f"{'Within each completed data set, s' if is_each else 'S'}tandard errors were {text}.",
        f"There were {fit.clusters:,} clusters." if fit.clusters else "",
    ]


def _assumption(text: str | None) -> str:
    if not text or text.startswith("None"):
        return ""
    for phrase, source in _SOURCES.items():
        text = text.replace(f"({phrase})", f"({phrase}; {source})")
    first, *others = re.split(r"(?<=\.) (?=[A-Z])", text.rstrip("."))
    is_plain = first.startswith(_PLAIN_OPENINGS)
    opening = f"We assumed that {_lowered(first)}" if is_plain else f"The assumption was: {first}"
    return " ".join([opening, *others]) + "."


def _software(result: Results) -> str:
    fit = result.description
    packages = [f"{name} {version(name)}" for name in ("numpy", "scipy", "pandas", "patsy", "statsmodels")]
    # A loaded result may have been fitted under other versions of these.
    is_loaded = getattr(result, "origin", None) is not None
    libraries = "" if is_loaded else f" (Python {platform.python_version()}, {', '.join(packages)})"
    seed = "" if fit.seed is None else f", with the random seed {fit.seed}"
    return f"The software was smmissing {fit.version}{libraries}{seed}."


def methods_paragraph(result: Results, subject: Subject | None, found: Missingness | None) -> str:
    """Return what a methods section should say about the fit."""
    fit = result.description
    sentences = [*_analysis(result, subject), counts(result, found)]
    if subject is not None:
        columns = [*getattr(result.analysis, "columns", ()), *subject.variables, *subject.auxiliary]
        sentences += rule_sentences(subject.source.rules, columns)
    sentences += _handling(result)
    if subject and subject.auxiliary and fit.method not in ("cc", "reml"):
        sentences.append(
            f"The auxiliary variable{'s were' if len(subject.auxiliary) > 1 else ' was'} "
            f"{listed(subject.auxiliary)}."
        )
    sentences += [_nuisance(label, text) for label, text in fit.helpers.items()]
    sentences += [*_errors(result), _assumption(fit.assumption), _software(result)]
    return format_cell(" ".join(filter(None, sentences)))
