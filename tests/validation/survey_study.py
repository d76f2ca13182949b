"""Coverage in informative two-stage samples of California's schools, with values removed.

    python -m tests.validation.survey_study [REPEATS] [METHOD ...]

Districts are drawn within strata of size, and their schools with chances that rise with the outcome.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

FORMULA = "api00 ~ meals + ell + stype"
DESIGN = smm.survey("weight", strata="stratum", psu="dnum")
DISTRICTS = {(0, 4): 24, (4, 12): 30, (12, 40): 24, (40, 1000): 12}  # drawn, by their number of schools
SCHOOLS = 12  # expected from a large district


def population():
    schools = pd.read_csv(Path(__file__).parents[1] / "datasets/apipop.csv")
    size = schools.groupby("dnum").dnum.transform("size")
    return schools.assign(size=size, stratum=pd.cut(size, pd.IntervalIndex.from_tuples(list(DISTRICTS))))


def draw(schools, rng):
    """Districts are drawn with replacement and in proportion to size, so the variance needs no fpc."""
    parts, score = [], (schools.api00 - schools.api00.mean()) / schools.api00.std()
    for number, (_, stratum) in enumerate(schools.assign(score=score).groupby("stratum", observed=True)):
        count = list(DISTRICTS.values())[number]
        for psu, label in enumerate(rng.choice(stratum.dnum, count)):
            own = stratum[stratum.dnum == label]
            chance = min(SCHOOLS / len(own), 1) * (0.4 + 0.6 * expit(2 * own.score))
            weight = len(stratum) / (count * len(own) * chance)
            parts.append(own.assign(dnum=psu, stratum=number, weight=weight)[rng.random(len(own)) < chance])
    return pd.concat(parts, ignore_index=True)


def remove(sample, rng):
    odds = {"meals": -1 + 0.8 * sample.score, "ell": -1.3 - 0.5 * sample.score + 0.5 * (sample.stype == "E")}
    return sample.assign(
        **{name: sample[name].mask(rng.random(len(sample)) < expit(each)) for name, each in odds.items()}
    )


def main(repeats=400, *methods):
    schools, rows = population(), []
    truth = smm.ols(FORMULA, schools).fit("cc").params
    for seed in range(int(repeats)):
        rng = np.random.default_rng(seed)
        full = draw(schools, rng)
        model = smm.ols(FORMULA, remove(full, rng), design=DESIGN)
        fits = {"full data": smm.ols(FORMULA, full, design=DESIGN).fit("cc")}
        for method in methods or ("cc", "mi", "ipw", "dr"):
            fits[method] = model.fit(method, **({"m": 10, "rng": seed} if method == "mi" else {}))
        for method, fit in fits.items():
            low, high = fit.conf_int().to_numpy().T
            each = {"error": fit.params - truth, "se": fit.bse, "covers": (low < truth) & (truth < high)}
            rows.append(pd.DataFrame(each).assign(method=method))
    runs = pd.concat(rows).rename_axis("term").groupby(["method", "term"], sort=False)
    spread = runs.error.std()
    table = {"bias / sd": runs.error.mean() / spread, "se / sd": runs.se.mean() / spread, "sd": spread}
    print(pd.DataFrame({**table, "coverage": 100 * runs.covers.mean()}).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
