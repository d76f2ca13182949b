"""Data for the tests of survival models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

DATASETS = Path(__file__).parents[1] / "datasets"
#: From R's survival package, by pbc_survival.R.
R = {name: np.array(each) for name, each in json.loads((DATASETS / "pbc_survival.json").read_text()).items()}
PBC = smm.datasets.load("pbc").assign(
    died=lambda d: 1 * (d.status == 2),
    months=lambda d: np.ceil(d.time / 90),
    w=lambda d: 1 + d.id % 4,
    entry=lambda d: np.floor(d.months * (d.id % 5) / 6),
)


def cohort(n, seed=0):
    """The log hazard is x + z / 2 + x z / 2. `status` also has a competing event, whose hazard falls in x."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x = 0.5 * z + 0.87 * rng.normal(size=n)
    own, other, end = rng.exponential(size=(3, n)) * np.exp([-x - z / 2 - x * z / 2, 0.7 + x, 0 * x + 0.7])
    data = pd.DataFrame({"x": x, "z": z, "arm": np.arange(n) % 2, "time": np.minimum(own, end)})
    data["event"], data["exit"] = 1.0 * (own < end), np.minimum(data.time, other)
    return data.assign(status=np.where(other < data.time, 2, data.event))


def without(data, column, by="event", seed=1):
    """Remove about 40% of a column, at random given `by` and z."""
    chance = expit(-1.2 + 1.3 * (data[by] == 1) + 0.5 * data.z)
    return data.assign(**{column: data[column].mask(np.random.default_rng(seed).random(len(data)) < chance)})


def assert_near(result, full, tolerance=1.5):
    """The estimates are within `tolerance` of their standard errors of those from the full data."""
    assert ((result.params - full.params).abs() / result.bse).max() < tolerance
