"""center() and standardize() of an incomplete variable mean what they would with nothing missing."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import smmissing as smm

rng, N = np.random.default_rng(0), 8000
X, Z = rng.normal(size=(2, N))
FULL = pd.DataFrame({"x": X, "z": Z, "y": X + 0.5 * X * Z + rng.normal(size=N)})
HOLED = FULL.assign(x=FULL.x.mask(rng.random(N) < expit(FULL.y - 0.5)))
OPTIONS = {"mi": {"m": 4, "rng": 0}, "ml": {}, "ipw": {"response": "y"}, "dr": {"response": "y"}}


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize("term", ["center(x)", "standardize(2 * x + 1, ddof=1)"])
def test_the_constants_are_the_whole_samples(method, term):
    assert abs(HOLED.x.mean() - FULL.x.mean()) > 0.25
    result = smm.ols(f"y ~ {term} * z", HOLED).fit(method, **OPTIONS[method])
    gap = result.params - smm.ols(f"y ~ {term} * z", FULL).fit("cc").params
    assert (gap.abs() < 0.1).all()


def test_predictions_do_not_depend_on_the_centre():
    centred, plain = (
        smm.ols(f"y ~ {term} * z", HOLED).fit("ipw", response="y") for term in ("center(x)", "x")
    )
    np.testing.assert_allclose(centred.predict(FULL), plain.predict(FULL), atol=1e-9)


def test_complete_cases_are_centred_as_if_the_other_rows_were_dropped():
    data = HOLED.assign(z=HOLED.z.mask(HOLED.x > 1))
    fits = [smm.ols("y ~ standardize(x) + z", each).fit("cc") for each in (data, data.dropna())]
    np.testing.assert_allclose(fits[0].params, fits[1].params)


def test_a_standardised_incomplete_outcome():
    model = smm.ols("standardize(x) ~ y", HOLED)
    gap = model.fit(m=4, rng=0).params - smm.ols("standardize(x) ~ y", FULL).fit("cc").params
    assert (gap.abs() < 0.05).all()
    with pytest.raises(smm.FormulaError, match="Write them as numbers"):
        model.fit("ml")
