"""A factor with so many levels that the imputation model has level effects in place of its dummies."""

import numpy as np
import pandas as pd
import pytest

import smmissing as smm

FORMULA = "y ~ x + C(site)"


def hospitals(count=70, size=40):
    """All sites are alike but the last, which a normal random effect would shrink to the rest."""
    rng, site = np.random.default_rng(0), np.repeat(np.arange(count), size)
    x = rng.normal(size=len(site)) + rng.normal(0, 0.5, count)[site]
    full = pd.DataFrame({"site": site, "x": x, "y": x + 1.5 * (site == count - 1) + rng.normal(size=len(x))})
    return full, full.assign(**{name: full[name].mask(rng.random(len(x)) < 0.3) for name in "xy"})


@pytest.mark.parametrize("method", ["mi", "ml"])
def test_a_site_that_stands_out_is_not_shrunk(method):
    full, data = hospitals()
    result = smm.ols(FORMULA, data).fit(method, **({"m": 20, "rng": 0} if method == "mi" else {}))
    assert "random intercepts" in result.description.helpers["Model for x"]
    named = smm.ols(FORMULA, data).fit("ml", models={"x": "C(site)"})

    def standing(fit):
        sites = fit.params.filter(like="site")
        return sites.iloc[-1] - sites.iloc[:-1].mean()

    assert standing(result) == pytest.approx(standing(named), abs=0.12)
    assert result.params["x"] == pytest.approx(smm.ols(FORMULA, full).fit("cc").params["x"], abs=0.05)
    assert (result.bse / named.bse).median() == pytest.approx(1, abs=0.12)
