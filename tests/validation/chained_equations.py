"""Bias and coverage of `impute` without a formula, where the truth is known.

python -m tests.validation.chained_equations [--repeats 200] [CASE ...]
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm


def remove(full, columns, rng):
    """Remove about 30% of each column, more often where y is high."""
    score = (full.y - full.y.mean()) / full.y.std()
    return full.assign(
        **{name: full[name].mask(rng.random(len(full)) < expit(-1 + 0.7 * score)) for name in columns}
    )


def covariates(rng, n):
    z = rng.normal(size=n)
    return pd.DataFrame({"x": 0.5 * z + rng.normal(size=n), "z": z, "w": rng.normal(size=n)})


def regression(formula, mean, truth, n=500, columns="x"):
    def case(rng):
        full = covariates(rng, n).eval(f"y = {mean}")
        full["y"] += rng.normal(size=n)
        return remove(full, columns, rng), {}, lambda data: smm.ols(formula, data), truth

    return case


def logistic(rng, n=800):
    full = covariates(rng, n)
    full["b"] = rng.binomial(1, expit(full.x)) * 1.0
    full["g"] = np.array(list("abc"))[
        (np.c_[np.zeros(n), 0.5 * full.z, -0.5 * full.x] + rng.gumbel(size=(n, 3))).argmax(1)
    ]
    full["y"] = rng.binomial(1, expit(0.5 * full.x + 0.5 * full.b + 0.5 * (full.g == "c") - 0.5))
    truth = {"x": 0.5, "b": 0.5, "g[T.c]": 0.5}
    return remove(full, "xbg", rng), {}, lambda data: smm.logit("y ~ x + b + g", data), truth


def clusters(rng, count=40, size=12):
    """Effects that are correlated with x, and slopes that vary."""
    unit = np.repeat(np.arange(count), size)
    effect, slope = rng.normal(size=count)[unit], rng.normal(1, 0.4, count)[unit]
    x = effect + rng.normal(size=len(unit))
    full = pd.DataFrame({"unit": unit, "x": x, "y": slope * x - 2 * effect + rng.normal(size=len(unit))})
    data = full.assign(**{name: full[name].mask(rng.random(len(full)) < 0.25) for name in "xy"})
    return data, {"groups": "unit"}, lambda data: smm.ols("y ~ x | unit", data, groups="unit"), {"x": 1}


def questionnaire(rng, n=800):
    """A skipped question whose filter is incomplete, and an income that some give only as a bracket."""
    smoker, income = rng.binomial(1, 0.4, n) * 1.0, np.exp(rng.normal(3, 0.6, n))
    cigs = smoker * np.ceil(rng.gamma(3, 4, n))
    full = pd.DataFrame({"smoker": smoker, "cigs": cigs, "income": income})
    full["y"] = smoker + 0.1 * cigs + np.log(income) + rng.normal(size=n)
    data = remove(full, ["smoker", "cigs"], rng).assign(cigs=lambda d: d.cigs.where(d.smoker == 1))
    edges, is_vague = np.array([0, 15, 30, np.inf]), rng.random(n) < expit(np.log(income) - 3.5)
    bracket = np.digitize(income, edges)
    data = data.assign(income=np.where(is_vague, np.nan, income))
    data = data.assign(
        low=np.where(is_vague, edges[bracket - 1], np.nan), high=np.where(is_vague, edges[bracket], np.nan)
    )
    rules = {"cigs": smm.only_if("smoker == 1", otherwise=0), "income": smm.between("low", "high")}
    truth = {"smoker": 1, "cigs": 0.1, "np.log(income)": 1}
    return data, {"rules": rules}, lambda data: smm.ols("y ~ smoker + cigs + np.log(income)", data), truth


CASES = {
    "linear": regression("y ~ x + z + w", "x + 0.5 * z", {"x": 1, "z": 0.5, "w": 0}, columns="xz"),
    "linear, 60 rows": regression("y ~ x + z + w", "x + 0.5 * z", {"x": 1, "z": 0.5, "w": 0}, n=60),
    "product": regression("y ~ x * z", "0.5 * x + 0.5 * z + 0.4 * x * z", {"x": 0.5, "x:z": 0.4}),
    "weak product": regression("y ~ x * w", "0.5 * x + 0.1 * x * w", {"x": 0.5, "x:w": 0.1}),
    "square": regression("y ~ x + I(x**2)", "0.5 * x + 0.4 * x**2", {"x": 0.5, "I(x ** 2)": 0.4}),
    "logistic": logistic,
    "clusters": clusters,
    "questionnaire": questionnaire,
}


def study(case, repeats):
    """Return each coefficient's bias in standard errors, its standard error over its sd, and its coverage."""
    tables = []
    for seed in range(repeats):
        data, options, model, truth = case(np.random.default_rng([seed, 1]))
        table = model(smm.impute(data, m=10, rng=seed, **options)).fit("cc").to_frame().loc[list(truth)]
        tables.append(table.assign(truth=truth))
    table = pd.concat(tables).eval("error = estimate - truth").eval("covers = conf_low < truth < conf_high")
    by_term = table.groupby("term")
    error = by_term.std_error.mean()
    return pd.DataFrame(
        {
            "bias": by_term.error.mean() / error,
            "se/sd": error / by_term.error.std(),
            "coverage": by_term.covers.mean(),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--repeats", type=int, default=200)
    given = parser.parse_args()
    warnings.simplefilter("ignore", smm.DataWarning)
    for name in given.cases:
        start = time.process_time()
        found = study(CASES[name], given.repeats).round(2).to_string()
        print(f"{name} ({time.process_time() - start:.0f} s)\n{found}", flush=True)
