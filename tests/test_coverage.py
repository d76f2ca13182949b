"""A slice of the validation study: valid methods cover the truth, and the study detects those that do not."""

import numpy as np
import pytest

from tests.validation.study import run_cell

SLICE = {
    "poisson/200/dr": 150,
    "non-monotone/2000/ipw-by-pattern": 100,
    "gee/300/ipw": 100,
    "gee/300/dr-wrong-dropout": 60,
    "ate/200/dr": 100,
    "product/200/mi": 50,
    "monotone/200/ml": 50,
}


@pytest.mark.parametrize("name", SLICE)
def test_valid_methods_are_unbiased_and_cover(name):
    repeats = SLICE[name]
    rows = run_cell(name, repeats)
    assert not rows.raised.any()
    assert rows.bias.abs().max() < 3.3 / np.sqrt(repeats)
    assert rows.coverage.mean() > 95 - 300 * np.sqrt(0.05 * 0.95 / repeats / 2)
    assert rows.se_ratio.median() == pytest.approx(1, abs=2.5 / np.sqrt(2 * repeats))


@pytest.mark.parametrize(
    "name", ["gaussian/200/cc", "gaussian/200/regression", "mnar/200/ipw", "pairs/100/cc"]
)
def test_failure_is_detected(name):
    rows = run_cell(name, 60)
    assert rows.bias.abs().max() > 0.6 and rows.coverage.min() < 88
