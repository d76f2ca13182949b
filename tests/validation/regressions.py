"""Regressions of y on x, z and b, across families and ways of going missing."""

import numpy as np
import pandas as pd
import statsmodels.api as sm

import smmissing as smm

from .design import Design, chance

LINEAR = {"Intercept": 0.0, "x": 0.5, "z": 0.3, "b": -0.4}
#: For each family: a draw given the linear predictor, and roughly the outcome's mean and SD.
OUTCOMES = {
    "gaussian": (lambda rng, eta: rng.normal(eta), -0.2, 1.2),
    "binomial": (lambda rng, eta: chance(rng, eta) * 1.0, 0.5, 0.5),
    "poisson": (lambda rng, eta: rng.poisson(np.exp(eta)) * 1.0, 1.0, 2.0),
    "gamma": (lambda rng, eta: rng.gamma(3, np.exp(eta) / 3), 1.0, 2.0),
    "overdispersed": (lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta) / 2)) * 1.0, 1.0, 2.0),
}
FAMILIES = {"gamma": sm.families.Gamma(sm.families.links.Log()), "overdispersed": "poisson"}


def covariates(rng, n):
    z = rng.normal(size=n)
    return pd.DataFrame({"x": rng.normal(0.5 * z, np.sqrt(0.75)), "z": z, "b": rng.integers(2, size=n) * 1.0})


def population(rng, n, family="gaussian", extra=lambda d: 0):
    """Rows with the outcome y, its standardised copy s, and a noisy measure a of that."""
    d = covariates(rng, n)
    draw, mean, sd = OUTCOMES[family]
    d["y"] = draw(rng, (0.5 * d.x + 0.3 * d.z - 0.4 * d.b + extra(d)).to_numpy())
    d["s"] = (d.y - mean) / sd
    d["a"] = rng.normal(d.s, 0.7)
    return d


def completely_at_random(rng, d):
    return {"x": rng.random(len(d)) < 0.2, "y": rng.random(len(d)) < 0.2}


def x_by_z(rng, d):
    return {"x": chance(rng, -0.8 + 0.8 * d.z)}


def x_by_y(rng, d):
    return {"x": chance(rng, -0.8 - 0.8 * d.s + 0.3 * d.z)}


def y_by_a(rng, d):
    return {"y": chance(rng, -0.8 - 0.7 * d.a + 0.3 * d.z)}


def y_by_y(rng, d):
    return {"y": chance(rng, -0.8 - 0.8 * d.y + 0.3 * d.z)}


def monotone(rng, d):
    first = chance(rng, -1.6 - 0.6 * d.a)
    return {"x": first, "y": first | chance(rng, -1.4 - 0.5 * d.a + 0.5 * d.x)}


def non_monotone(rng, d):
    """Each row lacks x, by a chance that depends on y, or y, by a chance that depends on x."""
    u = rng.logistic(size=len(d))
    lacks_x = u < -1.6 - 0.7 * d.s
    return {"x": lacks_x, "y": ~lacks_x & (-u < -1.6 + 0.5 * d.x)}


def regression(name, description, family, gaps, *, term=None, **arguments):
    """A design with the linear terms, and perhaps one more `term` of (name, values, coefficient)."""
    truth, extra = LINEAR, lambda d: 0
    if term:
        truth, extra = LINEAR | {term[0]: term[2]}, lambda d: term[2] * term[1](d)
    formula = "y ~ " + " + ".join(list(truth)[1:])

    def simulate(rng, n):
        d = population(rng, n, family, extra)
        return d, gaps(rng, d)

    return Design(
        name,
        description,
        simulate,
        lambda d: smm.glm(formula, d, FAMILIES.get(family, family), **arguments),
        truth,
    )


def _survey(rng, n):
    d = population(rng, 5 * n)
    d["w"] = 1 + 4 / (1 + np.exp(d.s))
    d = d[rng.random(len(d)) < 1 / d.w].head(n)
    return d, x_by_y(rng, d)


def _clusters(gaps):
    def simulate(rng, n):
        g = np.arange(n) // 10
        c, u, v = rng.normal(size=(3, n // 10))[:, g]
        d = pd.DataFrame({"g": g, "c": c, "z": rng.normal(size=n)})
        d["x"] = rng.normal(0.5 * d.z + 0.5 * v, 0.7)
        d["y"] = rng.normal(0.5 * d.x + 0.3 * d.z + 0.4 * c + 0.5 * u, 0.85)
        d["s"] = d.y / 1.25
        return d, gaps(rng, d)

    return simulate


def _y_and_cluster(rng, d):
    lacks_c = (rng.random(d.g.nunique()) < 0.15)[d.g]
    return {"y": chance(rng, -0.8 + 0.8 * d.x), "c": lacks_c}


def _shifted(rng, n):
    d = population(rng, n)
    missing = rng.random(n) < 0.2 + 0.2 * d.b
    return d.assign(y=d.y - missing), {"y": missing}


def _clustered(name, description, gaps):
    truth = {"Intercept": 0.0, "x": 0.5, "z": 0.3, "c": 0.4}
    return Design(
        name, description, _clusters(gaps), lambda d: smm.glm("y ~ x + z + c", d, groups="g"), truth
    )


def _linear(data, **arguments):
    return smm.glm("y ~ x + z + b", data, **arguments)


def _moments(data, theta):
    deviation = data.y - theta["mean"]
    return [deviation, deviation**2 - theta["variance"]]


def _with_outcome_gaps(rng, n):
    d = population(rng, n)
    return d, y_by_a(rng, d)


DESIGNS = [
    regression(
        "mcar", "Gaussian; x and y each 20% missing completely at random", "gaussian", completely_at_random
    ),
    regression("by-covariate", "Gaussian; x missing by z", "gaussian", x_by_z),
    regression("gaussian", "Gaussian; x missing by y and z", "gaussian", x_by_y),
    regression("logistic", "Logistic; x missing by y and z", "binomial", x_by_y),
    regression("poisson", "Poisson; x missing by y and z", "poisson", x_by_y),
    regression("gamma", "Gamma with a log link; x missing by y and z", "gamma", x_by_y),
    regression("outcome", "Gaussian; y missing by z and an auxiliary", "gaussian", y_by_a, auxiliary="a"),
    regression(
        "binary-outcome", "Logistic; y missing by z and an auxiliary", "binomial", y_by_a, auxiliary="a"
    ),
    regression(
        "overdispersed",
        "Poisson formula for negative binomial counts; y missing by z",
        "overdispersed",
        lambda rng, d: {"y": chance(rng, -0.8 + 0.5 * d.z)},
    ),
    regression(
        "monotone",
        "Gaussian; x missing by an auxiliary, then y by it and x",
        "gaussian",
        monotone,
        auxiliary="a",
    ),
    regression("non-monotone", "Gaussian; x missing by y, or y by x", "gaussian", non_monotone),
    regression(
        "product",
        "Gaussian with x:z; x missing by y and z",
        "gaussian",
        x_by_y,
        term=("x:z", lambda d: d.x * d.z, 0.5),
    ),
    regression(
        "square",
        "Gaussian with the square of x; x missing by y and z",
        "gaussian",
        x_by_y,
        term=("I(x ** 2)", lambda d: d.x**2, 0.3),
    ),
    Design(
        "survey",
        "Gaussian, sampled by y with weights from 1 to 5; x missing by y and z",
        _survey,
        lambda d: _linear(d, weights="w"),
        LINEAR,
    ),
    _clustered(
        "clusters", "Gaussian in clusters of ten with a cluster-level c; x missing by y and z", x_by_y
    ),
    _clustered(
        "cluster-level", "The same clusters; y missing by x, and c in 15% of clusters", _y_and_cluster
    ),
    regression("mnar", "Gaussian; y missing by y itself and z", "gaussian", y_by_y),
    Design(
        "shifted",
        "Gaussian; the missing y are lower by 1 than observed ones like them",
        _shifted,
        _linear,
        LINEAR | {"Intercept": -0.2, "b": -0.6},
    ),
    Design(
        "equations",
        "A mean and a variance by `estimating_equations`; y missing by z and an auxiliary",
        _with_outcome_gaps,
        lambda d: smm.estimating_equations(
            _moments, d, start={"mean": 0, "variance": 1}, variables=["y"], auxiliary=["a", "z"]
        ),
        {"mean": -0.2, "variance": 1 + 0.25 + 0.09 + 0.15 + 0.04},
    ),
]
