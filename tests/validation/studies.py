"""Designs shaped like real studies, and designs for the models other than glm."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import smmissing as smm

from .design import Design, chance
from .regressions import covariates

VISITS = np.arange(4)
LAYOUT = {"groups": "id", "time": "visit"}
COHORT = {"Intercept": -1.2, "exposed": 0.6, "score": 0.4, "age": 0.3, "sex": -0.3}
COUNTS = {"Intercept": 0.7, "dose": 0.25, "b1": 0.3, "b2": -0.3, "age": 0.2, "sex": 0.2, "arm": -0.3}
TRIAL = {"Intercept": 0.0, "x": 0.5, "arm": 0.0, "visit": -0.2, "arm:visit": 0.4}
QUALITY = TRIAL | {"b1": 0.4, "b2": -0.3}


def _formula(truth):
    return "y ~ " + " + ".join(list(truth)[1:])


def _predictor(data, truth):
    return sum(
        value * data.assign(Intercept=1)[name.split(":")].prod(axis=1) for name, value in truth.items()
    )


def _cohort(rng, n):
    d = pd.DataFrame({"age": rng.normal(size=n), "sex": rng.integers(2, size=n)})
    d["score"] = rng.normal(0.3 * d.age)
    d["exposed"] = chance(rng, -0.5 + 0.5 * d.score + 0.4 * d.sex) * 1.0
    d["y"] = chance(rng, _predictor(d, COHORT)) * 1.0
    return d, {"exposed": chance(rng, -0.97 + 0.8 * d.y + 0.4 * d.age), "score": rng.random(n) < 0.03}


def _counts(rng, n):
    d = pd.DataFrame(
        {"age": rng.normal(size=n), "sex": rng.integers(2, size=n), "arm": rng.integers(2, size=n)}
    )
    d["dose"] = rng.normal(0.3 * d.age)
    d["b1"] = chance(rng, 0.4 * d.dose) * 1.0
    d["b2"] = chance(rng, -0.5 + 0.6 * d.b1 + 0.3 * d.age) * 1.0
    d["y"] = rng.poisson(np.exp(_predictor(d, COUNTS)))
    incomplete = chance(rng, -0.35 - 0.25 * d.y + 0.3 * d.age)
    pattern = rng.integers(1, 8, size=n)
    return d, {name: incomplete & (pattern >> k & 1 == 1) for k, name in enumerate(["dose", "b1", "b2"])}


def _trial(truth, binary=False):
    def simulate(rng, n):
        subjects = pd.DataFrame({"id": np.arange(n), "x": rng.normal(size=n), "arm": rng.integers(2, size=n)})
        subjects["b1"] = chance(rng, 0.5 * subjects.x) * 1.0
        subjects["b2"] = chance(rng, -0.5 + 0.6 * subjects.b1) * 1.0
        d = subjects.merge(pd.DataFrame({"visit": VISITS}), how="cross")
        eta = _predictor(d, truth).to_numpy().reshape(n, 4)
        errors = rng.multivariate_normal(np.zeros(4), 0.3 + 0.7 * 0.6 ** np.abs(VISITS[:, None] - VISITS), n)
        y = (ndtr(errors) < expit(eta)) * 1.0 if binary else eta + errors
        signal = 2 * y - 1 if binary else y
        leaves = np.column_stack([np.zeros(n), chance(rng, -1.8 + 0.6 * signal[:, :3])])
        gaps = {"y": leaves.cumsum(axis=1).ravel() > 0}
        for name in sorted({"b1", "b2"} & set(truth)):
            gaps[name] = np.repeat(chance(rng, -1.8 + 0.5 * y[:, 0]), 4)
        return d.assign(y=y.ravel()), gaps

    return simulate


def _gee(truth, family="gaussian"):
    return lambda d: smm.gee(_formula(truth), d, family=family, cov_struct="exchangeable", **LAYOUT)


def _pairs(rng, n):
    before = rng.normal(size=n)
    d = pd.DataFrame({"before": before, "after": rng.normal(0.3 + 0.6 * before, 0.8)})
    return d, {"after": chance(rng, -0.9 + 0.8 * before)}


def _normal(rng, n):
    d = covariates(rng, n)
    d["y"] = rng.normal(0.5 * d.x + 0.3 * d.z)
    return d, {"x": chance(rng, -0.8 - 0.7 * d.y + 0.3 * d.z)}


def _table(rng, n):
    a = rng.random(n) < 0.4
    d = pd.DataFrame(
        {"a": np.where(a, "yes", "no"), "b": np.where(rng.random(n) < 0.3 + 0.4 * a, "yes", "no")}
    )
    u = rng.random(n)
    return d, {"b": u < 0.15 + 0.3 * a, "a": u > 0.85}


def _treatment(confounder_missing):
    def simulate(rng, n):
        d = covariates(rng, n)
        d["t"] = chance(rng, 0.5 * d.x - 0.3 * d.z) * 1
        d["y"] = rng.normal(d.x + 0.5 * d.z + d.t * (1 + 0.3 * d.x))
        if confounder_missing:
            return d, {"x": chance(rng, -0.8 - 0.5 * d.y)}
        return d, {"y": chance(rng, -1.4 + 0.5 * d.x + 0.4 * d.t)}

    return simulate


def _ate(outcome="y ~ x + z", treatment="t ~ x + z"):
    return lambda d: smm.ate(outcome, treatment, d)


def _selected(rng, n):
    d = covariates(rng, n).assign(w=rng.normal(size=n))
    v = rng.normal(size=n)
    d["y"] = rng.normal(0.5 * d.x + 0.3 * d.z + 0.5 * v, np.sqrt(0.75))
    return d, {"y": 0.5 + 0.5 * d.x + 0.8 * d.w + v < 0}


EFFECT = {"ATE": 1.0, "mean[0]": 0.0, "mean[1]": 1.0}
DESIGNS = [
    Design(
        "cohort",
        "Logistic; a binary covariate 33% missing by y and age, and a continuous one 3% missing",
        _cohort,
        lambda d: smm.glm(_formula(COHORT), d, "binomial"),
        COHORT,
    ),
    Design(
        "counts",
        "Poisson on six covariates; one continuous and two binary ones incomplete in 29% of rows, by y and "
        "age",
        _counts,
        lambda d: smm.glm(_formula(COUNTS), d, "poisson"),
        COUNTS,
    ),
    Design(
        "quality-of-life",
        "Exchangeable `gee` at four visits; dropout by the last outcome, two binary baseline covariates "
        "missing by the first",
        _trial(QUALITY),
        _gee(QUALITY),
        QUALITY,
    ),
    Design(
        "pairs",
        "A paired difference by `glm`; the second value missing by the first",
        _pairs,
        lambda d: smm.glm("I(after - before) ~ 1", d, auxiliary="before"),
        {"Intercept": 0.3},
    ),
    Design("pairs-mvn", "Such pairs by `mvn`", _pairs, smm.mvn, {"mean[before]": 0.0, "mean[after]": 0.3}),
    Design(
        "gee",
        "Exchangeable `gee` at four visits; dropout by the last outcome",
        _trial(TRIAL),
        _gee(TRIAL),
        TRIAL,
    ),
    Design(
        "gee-binary", "The same with a binary outcome", _trial(TRIAL, True), _gee(TRIAL, "binomial"), TRIAL
    ),
    Design(
        "mmrm",
        "`mmrm` at four visits; dropout by the last outcome",
        _trial(TRIAL),
        lambda d: smm.mmrm(_formula(TRIAL), d, **LAYOUT),
        TRIAL,
    ),
    Design(
        "ate",
        "`ate` with two confounders; y missing by one and the treatment",
        _treatment(False),
        _ate(),
        EFFECT,
    ),
    Design(
        "ate-outcome", "The same, x left out of the outcome model", _treatment(False), _ate("y ~ z"), EFFECT
    ),
    Design(
        "ate-treatment",
        "The same, x left out of the treatment model",
        _treatment(False),
        _ate(treatment="t ~ z"),
        EFFECT,
    ),
    Design("ate-confounder", "`ate` with a confounder missing by y", _treatment(True), _ate(), EFFECT),
    Design(
        "mvn",
        "`mvn` on three columns; x missing by y and z",
        _normal,
        lambda d: smm.mvn(d, ["x", "z", "y"]),
        {"mean[x]": 0.0, "mean[y]": 0.0, "cov[x, x]": 1.0, "cov[x, z]": 0.5, "cov[x, y]": 0.65},
    ),
    Design(
        "table",
        "A two-by-two `table`; b missing by a, or a completely at random",
        _table,
        smm.table,
        {"p[a=no, b=no]": 0.42, "p[a=no, b=yes]": 0.18, "p[a=yes, b=no]": 0.12, "p[a=yes, b=yes]": 0.28},
    ),
    Design(
        "heckman",
        "`heckman` with an exclusion restriction and errors correlated 0.5",
        _selected,
        lambda d: smm.heckman("y ~ x + z", "x + z + w", d),
        {"Intercept": 0.0, "x": 0.5, "z": 0.3},
    ),
]
