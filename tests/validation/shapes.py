"""Covariates of many shapes in a linear model, with known coefficients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import patsy
from scipy.special import expit, ndtr

LINEAR, PRODUCT, SQUARE = "y ~ x + z", "y ~ x * z", "y ~ x + I(x ** 2) + z"


@dataclass(frozen=True)
class Shape:
    """An analysis model, and a function of a generator and z that gives the incomplete covariate x."""

    formula: str
    coefficients: tuple
    covariate: Callable

    def sample(self, n, seed):
        """Return the full data, and the same with about 38% of x missing at random given y."""
        rng = np.random.default_rng(seed)
        z = rng.normal(size=n)
        full = pd.DataFrame({"x": self.covariate(rng, z) * 1.0, "z": z})
        mean = np.asarray(patsy.dmatrix(self.formula.split("~")[1], full)) @ self.coefficients
        full["y"] = y = mean + rng.normal(size=n)
        is_missing = rng.random(n) < 0.1 + 0.6 * expit(2 * (y - y.mean()) / y.std(ddof=1))
        return full, full.assign(x=full.x.mask(is_missing))


def noise(rng, z):
    return rng.normal(size=len(z))


def coin(rng, probability, z):
    return rng.random(len(z)) < probability


def lognormal(rng, z):
    return np.exp(0.4 * z + 0.7 * noise(rng, z))


#: The shapes on which mice and smcfcs are known to be biased.
CORE = {
    "normal, product": Shape(PRODUCT, (0, 0.7, 0.5, 0.7), lambda r, z: 0.5 * z + noise(r, z)),
    "lognormal, log": Shape("y ~ np.log(x) + z", (0, 1, 0.5), lognormal),
    "lognormal, linear": Shape(LINEAR, (0, 0.6, 0.5), lognormal),
    "gamma, square": Shape(SQUARE, (0, 1.5, -0.4, 0.5), lambda r, z: r.gamma(3, np.exp(0.3 * z) / 3)),
    "skewed error, product": Shape(
        PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: 0.5 * z + r.exponential(size=len(z)) - 1
    ),
    "count, product": Shape(PRODUCT, (0, 0.5, 0.5, 0.3), lambda r, z: r.poisson(np.exp(0.3 + 0.4 * z))),
    "many zeros, linear": Shape(
        LINEAR, (0, 0.8, 0.5), lambda r, z: coin(r, expit(0.6 * z), z) * np.exp(0.2 * z + 0.5 * noise(r, z))
    ),
    "bounded, square": Shape(
        SQUARE, (0, 0.5, 0.5, 0.5), lambda r, z: 4 * ndtr(0.5 * z + 0.866 * noise(r, z)) - 2
    ),
    "two modes, square": Shape(
        SQUARE,
        (0, 0.5, 0.5, 0.5),
        lambda r, z: 0.3 * z + np.where(coin(r, 0.3, z), 1.5, -0.6) + 0.5 * noise(r, z),
    ),
}

#: Further shapes that were looked at while the defaults were set.
SEEN = {
    "heavy tails, product": Shape(
        PRODUCT, (0, 0.6, 0.5, 0.4), lambda r, z: 0.5 * z + 0.7 * r.standard_t(3, len(z))
    ),
    "heavy tails, square": Shape(
        SQUARE, (0, 0.5, 0.2, 0.5), lambda r, z: 0.5 * z + 0.7 * r.standard_t(4, len(z))
    ),
    "varying spread, product": Shape(
        PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: 0.4 * z + 0.8 * np.exp(0.4 * z) * noise(r, z)
    ),
    "wavy mean, product": Shape(PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: np.sin(2 * z) + 0.6 * noise(r, z)),
    "beta, square": Shape(
        SQUARE, (0, 1, 2, 0.5), lambda r, z: r.beta(2 * expit(0.6 * z), 2 * expit(-0.6 * z))
    ),
    "detection limit, square": Shape(
        SQUARE, (0, 0.5, 0.4, 0.5), lambda r, z: np.maximum(0.5 * z + noise(r, z), -0.5)
    ),
    "weibull, product": Shape(
        PRODUCT, (0, 0.8, 0.5, 0.5), lambda r, z: np.exp(0.3 * z) * r.weibull(1.4, len(z))
    ),
    "score out of ten, square": Shape(
        SQUARE, (0, -0.4, 0.07, 0.5), lambda r, z: r.binomial(10, expit(0.5 * z + 0.7 * noise(r, z)))
    ),
    "laplace, product": Shape(
        PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: 0.5 * z + 0.7 * r.laplace(size=len(z))
    ),
    "costs with zeros, linear": Shape(
        LINEAR, (0, 0.4, 0.5), lambda r, z: coin(r, expit(0.6 + 0.6 * z), z) * np.exp(0.3 * z + noise(r, z))
    ),
    "three modes, product": Shape(
        PRODUCT, (0, 0.5, 0.5, 0.4), lambda r, z: 0.2 * z + r.choice([-2, 0, 2], len(z)) + 0.35 * noise(r, z)
    ),
    "shifting modes, square": Shape(
        SQUARE, (0, 0.5, 0.4, 0.5), lambda r, z: np.where(coin(r, expit(z), z), 1.5, -1.5) + 0.5 * noise(r, z)
    ),
    "very skewed, linear": Shape(LINEAR, (0, 0.4, 0.5), lambda r, z: np.exp(0.4 * z + noise(r, z))),
    "lognormal, threshold": Shape("y ~ I(x > 1) * z", (0, 1.2, 0.5, 0.5), lognormal),
    "ceiling, product": Shape(
        PRODUCT, (0, 0.6, 0.5, 0.4), lambda r, z: np.minimum(np.round(0.6 * z + noise(r, z), 1), 0.8)
    ),
    "overdispersed count, linear": Shape(
        LINEAR, (0, 0.15, 0.5), lambda r, z: r.poisson(r.gamma(0.8, 5 * np.exp(0.4 * z)))
    ),
    "zero-inflated count, product": Shape(
        PRODUCT,
        (0, 0.2, 0.5, 0.1),
        lambda r, z: coin(r, expit(0.5 + z), z) * r.poisson(r.gamma(2, 3 * np.exp(0.2 * z))),
    ),
    "heaped, square": Shape(
        SQUARE,
        (0, 0.06, -0.0006, 0.5),
        lambda r, z: np.where(
            coin(r, 0.6, z), 10 * np.ceil((x := r.gamma(3, 6 * np.exp(0.2 * z))) / 10), np.ceil(x)
        ),
    ),
    "changing skew, product": Shape(
        PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: np.tanh(z) * r.exponential(size=len(z)) + 0.6 * noise(r, z)
    ),
    "outliers, linear": Shape(
        LINEAR, (0, 0.5, 0.5), lambda r, z: 0.5 * z + noise(r, z) * np.where(coin(r, 0.05, z), 5, 0.8)
    ),
    "pareto, linear": Shape(
        LINEAR, (0, 0.8, 0.5), lambda r, z: np.exp(0.2 * z) * (1 + r.pareto(3.5, len(z)))
    ),
    "count from one, product": Shape(
        PRODUCT, (0, 0.2, 0.5, 0.1), lambda r, z: 1 + r.poisson(r.gamma(1.3, 5 * np.exp(0.2 * z)))
    ),
    "length of stay, linear": Shape(
        LINEAR, (0, 0.15, 0.5), lambda r, z: np.ceil(np.exp(1.3 + 0.3 * z + noise(r, z)))
    ),
    "gamma with zeros, product": Shape(
        PRODUCT, (0, 0.5, 0.5, 0.3), lambda r, z: coin(r, expit(0.8 * z), z) * r.gamma(1.5, np.exp(0.3 * z))
    ),
    "two subgroups, product": Shape(
        PRODUCT,
        (0, 0.6, 0.5, 0.4),
        lambda r, z: np.where(coin(r, 0.4, z), 1 + 0.9 * z, -0.7 - 0.2 * z) + 0.6 * noise(r, z),
    ),
    "folded normal, product": Shape(
        PRODUCT, (0, 0.8, 0.5, 0.5), lambda r, z: np.abs(0.5 + 0.5 * z + noise(r, z))
    ),
    "chi-square, root": Shape(
        "y ~ np.sqrt(x) * z", (0, 1, 0.5, 0.4), lambda r, z: np.exp(0.3 * z) * r.chisquare(1, len(z))
    ),
    "logistic, square": Shape(SQUARE, (0, 0.5, 0.3, 0.5), lambda r, z: 0.5 * z + r.logistic(0, 0.5, len(z))),
    "top-coded, log": Shape(
        "y ~ np.log(x) * z", (0, 1, 0.5, 0.4), lambda r, z: np.minimum(lognormal(r, z), 2.5)
    ),
    "share with both ends, square": Shape(
        SQUARE, (0, -1, 3, 0.5), lambda r, z: np.clip(0.5 + 0.2 * z + 0.35 * noise(r, z), 0, 1)
    ),
    "triangular, square": Shape(
        SQUARE, (0, 0.5, 0.4, 0.5), lambda r, z: 0.4 * z + r.triangular(-2, -0.5, 2.5, len(z))
    ),
    "inverse gaussian, product": Shape(PRODUCT, (0, 0.8, 0.5, 0.4), lambda r, z: r.wald(np.exp(0.25 * z), 3)),
    "percentage, product": Shape(
        PRODUCT, (0, 0.03, 0.5, 0.01), lambda r, z: np.round(100 * r.beta(4 * np.exp(0.3 * z), 1.5))
    ),
    "skew normal, square": Shape(
        SQUARE, (0, 0.4, 0.3, 0.5), lambda r, z: 0.5 * z + 1.2 * np.abs(noise(r, z)) + 0.5 * noise(r, z) - 1
    ),
    "drinks a week, linear": Shape(
        LINEAR,
        (0, 0.15, 0.5),
        lambda r, z: (
            coin(r, expit(0.7 + 0.5 * z), z) * (1 + r.poisson(np.exp(1.5 + 0.2 * z + 0.6 * noise(r, z))))
        ),
    ),
    "rayleigh, square": Shape(SQUARE, (0, -0.3, 0.3, 0.5), lambda r, z: r.rayleigh(np.exp(0.2 * z))),
    "blood pressure, product": Shape(
        PRODUCT,
        (0, 0.6, 0.5, 0.3),
        lambda r, z: np.round(45 + np.exp(3 + 0.15 * z + 0.35 * noise(r, z))) / 10 - 6.5,
    ),
}

#: Shapes that were first run after the defaults were set.
HELD_OUT = {
    "uniform, product": Shape(PRODUCT, (0, 0.7, 0.5, 0.5), lambda r, z: 0.4 * z + r.uniform(-2, 2, len(z))),
    "left skew, square": Shape(
        SQUARE, (0, 0.6, 0.3, 0.5), lambda r, z: 2 + 0.3 * z - r.gamma(2, 0.7, len(z))
    ),
    "five grades, product": Shape(
        PRODUCT, (0, 0.5, 0.5, 0.3), lambda r, z: np.digitize(0.7 * z + noise(r, z), [-0.3, 0.4, 0.9, 1.8])
    ),
    "geometric, square": Shape(SQUARE, (0, 0.5, -0.02, 0.5), lambda r, z: r.geometric(expit(-0.8 - 0.4 * z))),
    "seven-point scale, square": Shape(
        SQUARE,
        (0, -0.5, 0.1, 0.5),
        lambda r, z: 1 + np.digitize(0.6 * z + noise(r, z), [-1, -0.6, -0.2, 0.7, 1.3, 2.1]),
    ),
    "body mass, cubic": Shape(
        "y ~ x + I(x ** 2) + I(x ** 3) + z",
        (0, 0.5, 0.3, -0.05, 0.5),
        lambda r, z: (np.round(16 + np.exp(2.3 + 0.12 * z + 0.35 * noise(r, z)), 1) - 26) / 5,
    ),
    "below detection, log": Shape(
        "y ~ np.log(x) + z",
        (0, 0.8, 0.5),
        lambda r, z: np.where((x := r.gamma(2, np.exp(0.3 * z))) < 0.8, 0.4, x),
    ),
    "adult age, square": Shape(
        SQUARE,
        (0, 0.4, 0.25, 0.5),
        lambda r, z: (np.floor(18 + 72 * r.beta(1.4 * np.exp(0.2 * z), 2.2)) - 45) / 16,
    ),
    "gumbel, product": Shape(PRODUCT, (0, 0.6, 0.5, 0.4), lambda r, z: 0.4 * z + r.gumbel(0, 0.8, len(z))),
    "log-logistic, log": Shape(
        "y ~ np.log(x) * z", (0, 1, 0.5, 0.4), lambda r, z: np.exp(0.3 * z + r.logistic(0, 0.35, len(z)))
    ),
    "years of schooling, product": Shape(
        PRODUCT,
        (0, 0.25, 0.5, 0.1),
        lambda r, z: (
            np.array([8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20])[
                np.digitize(0.6 * z + 0.8 * noise(r, z), [-1.8, -1.5, -1.2, -1, 0.1, 0.3, 0.6, 0.7, 1.4, 2])
            ]
            - 12
        ),
    ),
    "hours of work, square": Shape(
        SQUARE,
        (0, 0.8, -0.1, 0.5),
        lambda r, z: (
            coin(r, expit(1 + 0.6 * z), z)
            * np.where(coin(r, 0.35, z), 4, np.round(r.gamma(6, 0.6 * np.exp(0.1 * z)), 1))
        ),
    ),
}

SHAPES = {**CORE, **SEEN, **HELD_OUT}
