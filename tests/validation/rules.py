"""Bias and coverage under each rule, on simulated questionnaires with known coefficients.

python -m tests.validation.rules [repeats] [method] [study ...]
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

ROWS = 500


class Study(NamedTuple):
    formula: str
    full: pd.DataFrame
    data: pd.DataFrame
    rules: dict


def _lost(rng, driver, centre=-1.0):
    """Missing at random: the log-odds rise by 0.8 for each sd of `driver`."""
    return rng.random(len(driver)) < expit(centre + 0.8 * (driver - driver.mean()) / driver.std())


def _smokers(rng, n):
    age = rng.normal(50, 10, n)
    smoker = (rng.random(n) < expit(-0.4 - 0.04 * (age - 50))) * 1.0
    cigs = smoker * np.ceil(rng.gamma(4, 3.5 * np.exp(0.01 * (age - 50))))
    y = 120 + 0.3 * age + 3 * smoker + 0.5 * cigs + rng.normal(0, 6, n)
    full = pd.DataFrame({"y": y, "age": age, "smoker": smoker, "cigs": cigs})
    rules = {"cigs": smm.only_if("smoker == 1", otherwise=0)}
    return Study("y ~ age + smoker + cigs", full, full.assign(cigs=full.cigs.where(smoker == 1)), rules)


def skip(rng, n):
    """The filter is missing in a fifth, and then so is the follow-up, which others leave out too."""
    study = _smokers(rng, n)
    study.data.loc[_lost(rng, study.full.y, -1.5), ["smoker", "cigs"]] = np.nan
    study.data.loc[_lost(rng, study.full.y, -1.5), "cigs"] = np.nan
    return study


def skip_answered(rng, n):
    """The filter and the follow-up go missing apart, so an answer can give the filter away."""
    study = _smokers(rng, n)
    study.data.loc[_lost(rng, study.full.y, -1.2), "smoker"] = np.nan
    study.data.loc[rng.random(n) < 0.2, "cigs"] = np.nan
    return study


def ratio(rng, n):
    """The body mass index and its threshold, from a weight and a height that go missing apart."""
    height = rng.normal(1.7, 0.09, n)
    bmi = np.exp(rng.normal(3.3, 0.16, n))
    y = 0.1 * bmi + (bmi >= 30) + rng.normal(size=n)
    full = pd.DataFrame(
        {"y": y, "height": height, "weight": bmi * height**2, "bmi": bmi, "obese": (bmi >= 30) * 1}
    )
    data = full.assign(weight=full.weight.mask(_lost(rng, y)), height=full.height.mask(_lost(rng, y, -2)))
    data = data.assign(bmi=data.weight / data.height**2).eval("obese = (bmi >= 30) * 1")
    rules = {"bmi": smm.derived("weight / height ** 2"), "obese": smm.derived("bmi >= 30")}
    return Study("y ~ bmi + obese", full, data, rules)


def sum_score(rng, n):
    """The outcome is the sum of four items of 0 to 3, each missing by the first and by a covariate."""
    x, arm = rng.normal(size=n), rng.integers(0, 2, n)
    trait = 0.5 * x - 0.5 * arm + rng.normal(size=n)
    items = {f"q{k}": np.digitize(trait + rng.normal(size=n), [-0.8, 0.4, 1.5]) * 1.0 for k in range(1, 5)}
    full = pd.DataFrame({"x": x, "arm": arm, **items}).eval("score = q1 + q2 + q3 + q4")
    lost = {name: full[name].mask(_lost(rng, full.q1 + x, -1.7)) for name in ("q2", "q3", "q4")}
    rules = {"score": smm.derived("q1 + q2 + q3 + q4")}
    return Study("score ~ x + arm", full, full.drop(columns="score").assign(**lost), rules)


def _incomes(rng, n):
    school = rng.normal(13, 2.5, n)
    income = np.exp(3.6 + 0.1 * (school - 13) + rng.normal(0, 0.6, n))
    y = 0.1 * school + np.log(income) + rng.normal(size=n)
    return pd.DataFrame({"y": y, "school": school, "income": income})


def _bracketed(full, rows, lost):
    edges = np.array([0, 15, 30, 50, 80, np.inf])
    band = np.digitize(full.income, edges)
    ends = {
        "lo": np.where(rows & ~lost, edges[band - 1], np.nan),
        "hi": np.where(rows & ~lost, edges[band], np.nan),
    }
    data = full.assign(income=full.income.mask(rows | lost), **ends)
    return Study("y ~ school + np.log(income)", full, data, {"income": smm.between("lo", "hi")})


def brackets_only(rng, n):
    """Nobody gives an exact income: five brackets, or a refusal."""
    full = _incomes(rng, n)
    return _bracketed(full, np.ones(n, dtype=bool), _lost(rng, full.y, -2))


def some_brackets(rng, n):
    """Some give a bracket in place of an income, and some give neither."""
    full = _incomes(rng, n)
    return _bracketed(full, _lost(rng, full.y, -0.7), _lost(rng, full.y, -2))


def top_code(rng, n):
    """The outcome is recorded as 70 wherever it is more."""
    full = _incomes(rng, n)
    data = full.assign(income=full.income.clip(upper=70), lo=np.where(full.income > 70, 70, np.nan))
    return Study("np.log(income) ~ school", full, data, {"income": smm.between("lo")})


def bounds(rng, n):
    """A score that crowds towards the lower of its two limits."""
    z = rng.normal(size=n)
    mean = expit(-1.2 + 0.5 * z)
    score = np.round(63 * rng.beta(6 * mean, 6 * (1 - mean)))
    full = pd.DataFrame({"y": 0.08 * score + 0.5 * z + rng.normal(size=n), "score": score, "z": z})
    data = full.assign(score=full.score.mask(_lost(rng, full.y, -0.7)))
    return Study("y ~ score + z", full, data, {"score": smm.between(0, 63)})


def codes(rng, n):
    """Two codes stand for a missing age."""
    z = rng.normal(size=n)
    age = np.round(50 + 4 * z + rng.normal(0, 9, n))
    full = pd.DataFrame({"y": 0.1 * age + 0.5 * z + rng.normal(size=n), "age": age, "z": z})
    data = full.assign(age=full.age.mask(_lost(rng, full.y, -0.7), rng.choice([-99, 999], n)))
    return Study("y ~ age + z", full, data, {"age": smm.missing_codes(-99, 999)})


STUDIES = [skip, skip_answered, ratio, sum_score, brackets_only, some_brackets, top_code, bounds, codes]


def run(make, repeats, method):
    """Return each slope's bias against the full-data fit, in its own standard errors, and its coverage."""
    large = make(np.random.default_rng(0), 1_000_000)
    truth = smm.glm(large.formula, large.full).fit("cc", cov_type="nonrobust").params
    gaps, errors, covered = [], [], []
    for seed in range(1, repeats + 1):
        study = make(np.random.default_rng(seed), ROWS)
        options = {"m": 20, "rng": seed} if method == "mi" else {}
        result = smm.glm(study.formula, study.data, rules=study.rules).fit(method, **options)
        limits = result.conf_int()
        gaps.append(result.params - smm.glm(study.formula, study.full).fit("cc").params)
        errors.append(result.bse)
        covered.append((limits[0] <= truth) & (truth <= limits[1]))
    gaps = pd.DataFrame(gaps) / pd.DataFrame(errors).mean()
    table = {"bias": gaps.mean(), "its error": gaps.sem(), "coverage": 100 * pd.DataFrame(covered).mean()}
    return pd.DataFrame(table).drop("Intercept")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    repeats, method, *names = [*sys.argv[1:], *["400", "mi"][len(sys.argv) - 1 :]]
    for make in STUDIES:
        if make.__name__ in names or not names:
            began = time.process_time()
            table = run(make, int(repeats), method).round(2).to_string()
            print(f"{make.__name__} ({time.process_time() - began:.0f} CPU seconds)\n{table}", flush=True)
