"""Simulated data for the timings."""

import numpy as np
import pandas as pd
from scipy.special import expit

TERMS = "x1 * s1 + x2 + b + g + z1 + z2 + z3 + z4 + s2"
LOGISTIC, LINEAR = f"y ~ {TERMS}", "yc ~ x1 + x2 + z1 + z2 + z3 + z4 + s1 + s2"
GAPS = {"x1": -1.9, "x2": -2.3, "b": -2.3, "g": -2.6}
THREE_NORMAL = {"x1": -1.9, "x2": -2.3, "z2": -2.3}


def cohort(n, gaps=GAPS):
    """Outcomes y and yc with ten covariates. `gaps` has each incomplete column's log-odds of a gap."""
    rng = np.random.default_rng(0)
    z1, z2, z3, z4 = rng.normal(size=(n, 4)).T
    s1, s2 = rng.binomial(1, 0.5, (n, 2)).T
    x1 = rng.normal(0.5 * z1 + 0.3 * s1)
    x2 = rng.normal(0.4 * x1 - 0.3 * z2)
    b = 1.0 * rng.binomial(1, expit(0.5 * x1 + 0.4 * z3 - 0.3))
    level = np.argmax(
        np.column_stack([0 * b, 0.4 * z4, 0.3 * x2, -0.5 * b]) + rng.gumbel(size=(n, 4)), axis=1
    )
    eta = (0.5 + 0.3 * s1) * x1 - 0.4 * x2 + 0.6 * b + np.choose(level, [-0.5, -0.2, -0.8, 0.0])
    eta += 0.3 * (z1 + s1) + 0.2 * (z3 - z2 - s2) + 0.1 * z4
    data = pd.DataFrame({"z1": z1, "z2": z2, "z3": z3, "z4": z4, "s1": s1, "s2": s2, "x1": x1, "x2": x2})
    data = data.assign(b=b, g=pd.Categorical.from_codes(level, list("abcd")), y=rng.binomial(1, expit(eta)))
    data["yc"] = rng.normal(eta)
    for name, log_odds in gaps.items():
        data[name] = data[name].mask(rng.random(n) < expit(log_odds + 0.7 * data.y + 0.4 * z1))
    return data


def skewed_cohort(n):
    """The cohort with a lognormal x1 and a zero-heavy x2, which no normal model fits."""
    data = cohort(n)
    return data.assign(x1=np.exp(0.6 * data.x1), x2=np.exp(0.5 * data.x2).mask(data.x2 < -0.3, 0.0))


def wide(n, covariates, incomplete):
    """Correlated covariates v0, v1, ..., of mixed types, of which the first lack 5% of their values."""
    rng = np.random.default_rng(1)
    latent = 0.5 * rng.normal(size=(n, 1)) + rng.normal(size=(n, covariates))
    kinds = [
        lambda v: v,
        lambda v: 1.0 * (v > 0.3),
        lambda v: np.exp(0.6 * v),
        lambda v: np.array(["low", "mid", "high"])[np.digitize(v, [-0.5, 0.7])],
        lambda v: 1.0 * rng.poisson(np.exp(0.4 * v)),
    ]
    data = pd.DataFrame({f"v{k}": kinds[k % 5](latent[:, k]) for k in range(covariates)})
    y = 1.0 * (rng.random(n) < expit(0.3 * (latent[:, :5].sum(axis=1))))
    for name in data.columns[:incomplete]:
        data[name] = data[name].mask(rng.random(n) < expit(-3.3 + 0.6 * y))
    return "y ~ " + " + ".join(data.columns), data.assign(y=y)


def trial(subjects, visits=6):
    """Two arms with correlated visits, and dropout that depends on the last outcome."""
    rng, times = np.random.default_rng(2), np.arange(visits)
    arm, base = rng.integers(2, size=(subjects, 1)), rng.normal(size=(subjects, 1))
    errors = rng.multivariate_normal(0 * times, 0.3 + 0.7 * 0.6 ** np.abs(times[:, None] - times), subjects)
    y = 0.5 * base + 0.1 * arm * times + errors
    has_left = np.cumsum(rng.random(y.shape) < expit(-2.5 + 0.5 * y), axis=1) > 0
    y[:, 1:][has_left[:, :-1]] = np.nan
    columns = {"id": np.arange(subjects)[:, None], "visit": times, "arm": arm, "base": base, "y": y}
    return pd.DataFrame({name: np.broadcast_to(v, y.shape).ravel() for name, v in columns.items()})


def panel(units, periods=10):
    """Unit effects correlated with x, a slope of x that varies by unit, and x and w each 20% missing."""
    rng, n = np.random.default_rng(0), units * periods
    unit, period = np.divmod(np.arange(n), periods)
    effect, slope = rng.normal(size=units)[unit], rng.normal(1, 0.3, units)[unit]
    z = rng.normal(size=n)
    x = 0.6 * effect + 0.3 * z + rng.normal(size=n)
    w = rng.binomial(1, expit(0.5 * x)) * 1.0
    y = effect + 0.05 * period + slope * x + 0.5 * w + 0.3 * z + rng.normal(size=n)
    data = pd.DataFrame({"unit": unit, "period": period, "y": y, "x": x, "w": w, "z": z})
    return data.assign(**{name: data[name].mask(rng.random(n) < expit(-1.5 + 0.2 * y)) for name in "xw"})
