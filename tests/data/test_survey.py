"""Survey designs and subpopulations. The reference cases hold the values of R's survey package."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import smmissing as smm

DATASETS = Path(__file__).parents[1] / "datasets"
FORMULA = "api00 ~ meals + ell"


def with_gaps(name):
    data = pd.read_csv(DATASETS / f"{name}.csv")
    lost = np.random.default_rng(0).random(len(data)) < 0.1 + 0.3 * (data.api00 > data.api00.median())
    return data.assign(meals=data.meals.mask(lost))


STRATIFIED, CLUSTERED = with_gaps("apistrat"), with_gaps("apiclus1")
BY_TYPE = smm.survey(weights="pw", strata="stype", fpc="fpc")


def test_a_mean_has_the_textbook_variance_of_a_stratified_sample():
    strata = STRATIFIED.groupby("stype")
    share, n = strata.pw.sum() / STRATIFIED.pw.sum(), strata.size()
    result = smm.ols("api00 ~ 1", STRATIFIED, design=BY_TYPE).fit("cc")
    variance = (share**2 * (1 - n / strata.fpc.first()) * strata.api00.var() / n).sum()
    assert result.bse.item() ** 2 == pytest.approx(variance)
    assert result.df.item() == 197


@pytest.mark.parametrize("method", ["cc", "ipw", "dr", "ml", "mi"])
def test_a_census_of_most_psus_has_a_smaller_error(method):
    options = {"m": 10, "rng": 0} if method == "mi" else {}
    wide, narrow = (
        smm.ols(FORMULA, CLUSTERED.assign(fpc=count), design=smm.survey("pw", psu="dnum", fpc="fpc"))
        .fit(method, **options)
        .bse
        for count in (1e9, 20)
    )
    assert (narrow < 0.9 * wide).all() and (narrow > 0.499 * wide).all()


@pytest.mark.parametrize("method", ["cc", "ipw"])
def test_jackknife_replicates_refit_everything(method):
    districts, options = CLUSTERED.dnum.unique(), {"response": "api00"} if method == "ipw" else {}
    columns = {f"w{each}": CLUSTERED.pw * (CLUSTERED.dnum != each) * 15 / 14 for each in districts}
    design = smm.survey("pw", replicates=list(columns), kind="jk1")
    result = smm.ols(FORMULA, CLUSTERED.assign(**columns), design=design).fit(method, **options)
    each = [
        smm.ols(FORMULA, CLUSTERED[CLUSTERED.dnum != one], weights="pw").fit(method, **options).params
        for one in districts
    ]
    assert_allclose(result.bse**2, 14 / 15 * ((pd.DataFrame(each) - result.params) ** 2).sum(), rtol=1e-5)


def test_bootstrap_and_margins_follow_the_design():
    model = smm.ols(FORMULA, STRATIFIED, design=BY_TYPE)
    linearised = model.fit("cc")
    assert_allclose(
        model.fit("cc", cov_type="bootstrap", resamples=400, rng=0).bse, linearised.bse, rtol=0.15
    )
    assert_allclose(linearised.get_margeff().bse, linearised.bse.iloc[1:], rtol=1e-6)


def test_a_subpopulation_keeps_the_psus_that_have_none_of_it():
    design = smm.survey("pw", psu="dnum")
    kept = smm.ols("api00 ~ 1", CLUSTERED, design=design, subset="ell > 45").fit("cc")
    dropped = smm.ols("api00 ~ 1", high := CLUSTERED[CLUSTERED.ell > 45], design=design).fit("cc")
    count = high.dnum.nunique()
    assert count < 15
    assert kept.params.item() == pytest.approx(high.api00.mean())
    assert (kept.bse / dropped.bse).item() ** 2 == pytest.approx(15 / 14 * (count - 1) / count)
    assert kept.df.item() == 14


def test_a_subpopulation_may_be_defined_by_an_incomplete_column():
    result = smm.ols("api00 ~ ell", STRATIFIED, subset="meals > 50").fit(m=3, rng=0)
    each = [smm.ols("api00 ~ ell", frame[frame.meals > 50]).fit("cc").params for frame in result.imputations]
    assert_allclose(result.params, np.mean(each, axis=0))


def test_psu_labels_are_nested_in_strata():
    data = STRATIFIED.assign(psu=np.arange(200) % 4, nested=lambda d: d.stype + d.psu.astype(str))
    reused, distinct = (
        smm.ols(FORMULA, data, design=smm.survey("pw", strata="stype", psu=psu)).fit("cc")
        for psu in ("psu", "nested")
    )
    assert_allclose(reused.bse, distinct.bse)
    assert (reused.df == 9).all()


@pytest.mark.parametrize(
    ("change", "arguments", "text"),
    [
        (
            {"psu": lambda d: (d.stype != "H") * d.index},
            {"design": smm.survey("pw", strata="stype", psu="psu")},
            "H",
        ),
        ({"fpc": 0.1}, {"design": BY_TYPE}, "sampling fraction"),
        (
            {"a": 1.0, "b": 1.0},
            {"design": smm.survey("pw", replicates=["a", "b"], kind="brr")},
            "multipliers",
        ),
        ({"psu": np.arange(200) % 2}, {"groups": "psu"}, "psu"),
    ],
)
def test_designs_that_cannot_give_a_variance_are_refused(change, arguments, text):
    with pytest.raises(smm.SmmissingError, match=text):
        smm.ols(FORMULA, STRATIFIED.assign(**change), **arguments).fit("cc")
