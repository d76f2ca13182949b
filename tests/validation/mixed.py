"""Mixed models under imputation: coverage, and what becomes of the variance components.

python -m tests.validation.mixed [repeats] [scenario ...]
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm


class Scenario(NamedTuple):
    """`gaps` are lost by row and `whole` by school. `between` is the effect of a school's mean of x."""

    formula: str
    gaps: str = ""
    whole: str = ""
    between: float = 0.0
    family: str = "gaussian"


SLOPES = "y ~ x * w + z + (1 + x | school)"
SCENARIOS = {
    "covariate": Scenario(SLOPES, "x"),
    "outcome": Scenario(SLOPES, "y"),
    "school-level": Scenario(SLOPES, "x", "w"),
    "never measured": Scenario(SLOPES, whole="x"),
    "cluster mean": Scenario(f"{SLOPES} + mean_x", "x", between=0.8),
    "logistic": Scenario(SLOPES, "x", family="binomial"),
}
TRUTH = pd.Series({"Intercept": 0.0, "x": 0.5, "w": 0.4, "x:w": 0.3, "z": 0.3})


def simulate(scenario, rng, schools=30):
    """Return the data before and after values are lost, at random given the outcome or z."""
    school = np.repeat(np.arange(schools), rng.integers(10, 41, schools))
    n, w = len(school), rng.normal(size=schools)[school]
    z = rng.normal(size=n)
    x = 0.3 * w + 0.5 * rng.normal(size=schools)[school] + 0.4 * z + 0.8 * rng.normal(size=n)
    level, slope = rng.multivariate_normal([0, 0], [[0.4, 0.08], [0.08, 0.2]], schools)[school].T
    eta = np.c_[np.ones(n), x, w, x * w, z] @ TRUTH + level + slope * x
    eta += scenario.between * pd.Series(x).groupby(school).transform("mean").to_numpy()
    y = eta + rng.normal(size=n) if scenario.family == "gaussian" else rng.binomial(1, expit(eta)) * 1.0
    full = pd.DataFrame({"school": school, "w": w, "z": z, "x": x, "y": y})
    data = full.copy()
    for name in scenario.gaps.split():
        driver = z if name == "y" else (y - y.mean()) / y.std()
        data.loc[rng.random(n) < expit(-0.9 + 0.7 * driver), name] = np.nan
    for name in scenario.whole.split():
        data.loc[school < schools // 5, name] = np.nan
    return full, data


def with_mean(frame):
    return frame.assign(mean_x=frame.groupby("school").x.transform("mean"))


def fit_all(scenario, full, data, seed):
    """A cluster mean is computed from each completed data set, as the manual shows."""
    full, own = (smm.mixed(scenario.formula, with_mean(each), scenario.family) for each in (full, data))
    imputed = smm.mixed(SLOPES, data, scenario.family).fit("mi", m=10, rng=seed)
    if scenario.between:
        long = pd.concat([with_mean(each).assign(number=k + 1) for k, each in enumerate(imputed.imputations)])
        imputed = smm.mixed(scenario.formula, smm.Imputations.from_long(long, imputation="number")).fit("cc")
    return {"full": full.fit("cc"), "cc": own.fit("cc"), "mi": imputed}


def study(scenario, repeats):
    rows = []
    for seed in range(repeats):
        fits = fit_all(scenario, *simulate(scenario, np.random.default_rng(seed)), seed)
        truth = TRUTH.reindex(fits["full"].params.index, fill_value=scenario.between)
        row = {"shift": (fits["mi"].params - fits["full"].params) / fits["full"].bse}
        for name, fit in fits.items():
            row[f"covered, {name}"] = (fit.conf_int()[0] < truth) & (truth < fit.conf_int()[1])
            row[f"variance, {name}"] = pd.Series(np.diag(fit.cov_re), fit.cov_re.index)
        rows.append(pd.DataFrame(row, dtype=float))
    return pd.concat(rows).groupby(level=0).mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore", smm.ConvergenceWarning)
    for name in sys.argv[2:] or SCENARIOS:
        start = time.process_time()
        table = study(SCENARIOS[name], int(sys.argv[1]) if sys.argv[1:] else 500)
        print(f"\n{name} ({time.process_time() - start:.0f} s)\n{table.round(3).to_string()}", flush=True)
