import re
from html.parser import HTMLParser

import numpy as np
import pytest
import statsmodels.formula.api as smf

import smmissing as smm

AIR, TRIAL = smm.datasets.load("airquality"), smm.datasets.load("btheb")
OZONE = smm.glm("Ozone ~ Solar_R + Wind", AIR, auxiliary=["Temp"])
REPEATED = {"formula": "bdi ~ bdi_pre + treatment + C(month)", "data": TRIAL, "groups": "id", "time": "month"}
FEW = {"m": 3, "rng": 0}


def mean_equation(rows, theta):
    return rows[["Ozone"]].to_numpy() - theta


FITS = {
    "cc": (lambda: OZONE.fit("cc"), "complete-case analysis", None),
    "ipw": (lambda: OZONE.fit("ipw"), "42 incomplete ones informed only the weights", 111),
    "dr": (lambda: OZONE.fit("dr"), "doubly robust", 111),
    "ml": (lambda: OZONE.fit("ml"), "sandwich estimator (HC0)", 111),
    "mean": (lambda: OZONE.fit("mean"), "improper", 111),
    "bootstrap": (lambda: OZONE.fit("mi", cov_type="bootstrap", resamples=10, rng=0), "10 bootstrap", 111),
    "nothing missing": (lambda: smm.glm("Wind ~ Temp", AIR).fit(), "No value needed imputing", None),
    "gee": (lambda: smm.gee(**REPEATED).fit("ipw"), "generalized estimating equations", 280),
    "mmrm": (lambda: smm.mmrm(**REPEATED).fit(), "restricted maximum likelihood", None),
    "mmrm mi": (lambda: smm.mmrm(**REPEATED).fit("mi", **FEW), "imputed 3 times", 280),
    "ate": (lambda: smm.ate("Ozone ~ Wind", "I(Month > 7) ~ Wind", AIR).fit(), "doubly robust", 116),
    "heckman": (lambda: smm.heckman("Ozone ~ Wind", "Wind + Month", AIR).fit("twostep"), "two-step", 116),
    "mvn": (lambda: smm.mvn(AIR[["Ozone", "Wind"]]).fit("bayes", rng=0), "chains", 116),
    "table": (lambda: smm.table(TRIAL[["drug", "length"]]).fit(), "likelihood", None),
    "pool": (lambda: smm.pool([smf.ols("Wind ~ Temp", AIR[k:]).fit() for k in range(3)]), "Rubin", None),
    "equations": (
        lambda: smm.estimating_equations(mean_equation, AIR, start=[0.0], variables=["Ozone", "Wind"]).fit(
            "ipw"
        ),
        "weighted",
        116,
    ),
}


@pytest.mark.parametrize("kind", FITS)
def test_every_kind_of_result(kind):
    fit, phrase, naive_rows = FITS[kind]
    report = smm.report(fit())
    assert phrase in report.methods and f"smmissing {smm.__version__}" in report.methods
    assert "## Results" in report.as_markdown() and "<h2>Methods</h2>" in report.as_html(figures=False)
    assert (report.comparison and list(report.comparison.results.values())[1].nobs) == naive_rows


def test_imputation_report_states_what_reviewers_ask_for(tmp_path):
    result = OZONE.fit(m=4, rng=7)
    report = smm.report(result, also=[result.get_margeff()])
    for fact in (
        "Of 153 rows, 111 (72.5%)",
        "Ozone (37; 24.2%)",
        "4 times",
        "seed 7",
        "Temp",
        "missing at random",
    ):
        assert fact in report.methods
    np.testing.assert_allclose(report.comparison.params["Complete cases"], OZONE.fit("cc").params)
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for part in ("complete and incomplete rows", "Observed and imputed", "Average marginal effects"):
        assert part in page
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    with pytest.raises(ValueError, match=r"\.html or \.md"):
        report.save(tmp_path / "report.csv")


def test_names_stay_text():
    name = "<script>a|b*</script>"
    result = smm.glm(f"Ozone ~ Q({name!r})", AIR.rename(columns={"Solar_R": name})).fit(**FEW)
    report, tags = smm.report(result, title="<b>T</b>\n# x"), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(report.as_html(figures=False))
    assert not tags & {"script", "b"}
    assert "<" not in report.as_markdown() and "a|b" not in report.as_markdown()
    assert "\n# x" not in report.as_markdown()


def test_a_failed_complete_case_fit_is_explained():
    data = AIR.assign(g=np.where(AIR.Solar_R.isna(), "rare", np.where(AIR.Day > 15, "late", "early")))
    report = smm.report(smm.glm("Wind ~ Solar_R + g", data).fit(models={"Solar_R": "1"}, **FEW))
    assert "rare" in report.comparison.errors["Complete cases"]


def test_only_a_fit_can_be_reported():
    with pytest.raises(TypeError, match="also="):
        smm.report(OZONE)


def test_a_trial_has_dropout_by_arm_and_each_analysis_at_the_last_visit():
    model = smm.mmrm("bdi ~ drug + treatment * C(month)", TRIAL.dropna(), groups="id", time="month")
    jump = model.fit("mi", assume="jump_to_reference", reference={"treatment": "TAU"}, **FEW)
    report = smm.report(jump, also={"At <b>random</b>": model.fit()})
    observed = TRIAL.groupby(["treatment", "month"]).bdi.count()
    np.testing.assert_array_equal(report.dropout["observed"], observed)
    np.testing.assert_array_equal(report.dropout.loc["TAU"]["newly lost"], [0, 9, 7, 4])
    assert "Of 388 scheduled visits, 280 (72.2%) were complete" in report.methods
    assert "(jump to reference; Carpenter et al. 2013)" in report.methods
    page = report.as_html(figures=False)
    assert (
        "Carpenter JR" in page and "At &lt;b&gt;random&lt;/b&gt;, BtheB - TAU" in page and "<b>" not in page
    )
    assert smm.report(jump, by="length").dropout.index.names == ["length", "month"]


def test_rows_before_the_first_lag_are_not_counted_as_incomplete():
    panel = AIR[["Month", "Day", "Temp", "Wind"]]
    result = smm.ols("Temp ~ lag(Wind)", panel, panel=("Month", "Day")).fit("cc")
    assert "Of 148 rows within the panel's times, 148 (100.0%) were complete." in smm.report(result).methods
