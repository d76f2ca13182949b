"""Results on real data against values from independent software; each case names its source."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import smmissing as smm

HERE = Path(__file__).parent
CASES = [
    case
    for path in sorted((HERE / "reference").glob("*.json"))
    for case in json.loads(path.read_text(encoding="utf-8"))
]


def fit(case):
    name = case["data"]
    data = (
        smm.datasets.load(name)
        if name in smm.datasets.CREDITS
        else pd.read_csv(HERE / f"datasets/{name}.csv")
    )
    modules = {"np": np, "pd": pd, "sm": sm, "smf": smf, "smm": smm}
    prepared = eval(case.get("prepare", "data"), {**modules, "data": data})
    return eval(case["call"], {**modules, "data": prepared})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_agrees_with_reference(case):
    """Estimates are judged in reference standard errors, and everything else relatively."""
    result = fit(case)
    errors = case["expect"].get("bse")
    for attribute, expected in case["expect"].items():
        actual, tolerance = getattr(result, attribute), case["tolerance"][attribute]
        if not isinstance(expected, dict):
            assert float(np.squeeze(actual)) == pytest.approx(expected, rel=tolerance, abs=0), attribute
            continue
        for name, value in expected.items():
            unit = errors[name] if attribute == "params" and errors else abs(value)
            assert actual[name] == pytest.approx(value, abs=tolerance * unit), f"{attribute}[{name}]"
