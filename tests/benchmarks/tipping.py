"""What a 25-point tipping curve costs, in single fits, when the outcome is shifted."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm

from .peers import timed

OUTCOMES = {
    "gaussian": lambda rng, eta: rng.normal(eta),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta / 2)),
}


def _trials(family, rows):
    """Two arms with no, a weak or a strong effect, a low or a middling level, and few or many gaps."""
    rng = np.random.default_rng(rows)
    for effect, level, share in product((0, 0.4, 1.2), (-1.2, 0), (0.15, 0.4)):
        data = pd.DataFrame({"arm": rng.integers(2, size=rows), "z": rng.normal(size=rows)})
        y = OUTCOMES[family](rng, level + effect * data.arm + 0.5 * data.z)
        yield smm.glm("y ~ arm + z", data.assign(y=np.where(rng.random(rows) < share, np.nan, y)), family)


def _cost(model):
    fit = timed(partial(model.fit, rng=0))
    curve = timed(partial(smm.tipping_point, model, "arm", "y", subgroup="arm == 1", rng=0))
    seconds = np.min([(fit(), curve()) for _ in range(3)], axis=0)
    return seconds[1] / seconds[0]


def costs(is_chosen):
    sizes = (200, 1000, 5000)
    yield "Family", *(f"{rows:,} rows" for rows in sizes)
    for family in filter(is_chosen, OUTCOMES):
        ratios = ([_cost(model) for model in _trials(family, rows)] for rows in sizes)
        yield family, *(f"{np.median(each):.1f} ({max(each):.1f})" for each in ratios)
