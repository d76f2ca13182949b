"""Data that need a rule are refused with a rule that works, and data that need none are let through."""

import re

import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from smmissing.errors import DataError, DataWarning
from tests.validation import rules as studies

RNG, N = np.random.default_rng(0), 600
X, Z, NOISE = np.exp(RNG.normal(3, 0.3, N)), RNG.uniform(1, 2, N), RNG.normal(size=N)
LOST, SITE = RNG.random(N) < 0.3, RNG.integers(0, 5, N)
D = pd.DataFrame({"y": 0.1 * X + NOISE, "x": np.where(LOST, np.nan, X), "z": Z})


def pasted(call):
    """Return the rules that an error shows."""
    with pytest.raises(DataError) as caught:
        call()
    return eval(re.search(r"rules=(\{.*\})", str(caught.value))[1])


def fit(formula, data, method="mi", **arguments):
    return smm.glm(formula, data, **arguments).fit(method, **({"m": 4, "rng": 0} if method == "mi" else {}))


@pytest.mark.parametrize("method", ["mi", "ml"])
@pytest.mark.parametrize("term", ["smoker", "C(smoker)"])
def test_a_skip_pattern_shows_its_rule(term, method):
    data = studies.skip(np.random.default_rng(0), 400).data
    rules = pasted(lambda: fit(f"y ~ age + {term} + cigs", data, method))
    assert rules == {"cigs": smm.only_if("smoker == 1", otherwise=0)}


def test_impute_shows_all_its_rules_at_once():
    data = studies.skip(np.random.default_rng(0), N).data.assign(x=D.x, square=D.x**2)
    rules = pasted(lambda: smm.impute(data, m=2))
    assert rules == {"cigs": smm.only_if("smoker == 1"), "square": smm.derived("x ** 2")}
    assert smm.describe(data).rules == {name: (rule,) for name, rule in rules.items()}
    frame = smm.impute(data, m=2, rules=rules, rng=0)[0]
    assert (frame.cigs.isna() == (frame.smoker == 0)).all() and np.allclose(frame.square, frame.x**2)


@pytest.mark.parametrize(
    ("by", "applies", "condition"),
    [
        (np.array(["current", "former", "never"])[SITE % 3], SITE % 3 < 2, "by != 'never'"),
        (SITE, SITE > 0, "by > 0"),
        (np.arange(N) % 80, np.arange(N) % 80 >= 18, "by >= 18"),
    ],
)
def test_filters_of_each_kind(by, applies, condition):
    data = D.assign(by=by, x=D.x.where(applies))
    assert pasted(lambda: fit("y ~ x + by", data))["x"].condition == condition


def test_a_covariate_never_measured_at_one_site():
    dose, site = SITE + Z, np.where(np.arange(N) % 3 > 0, SITE % 4, SITE)
    data = pd.DataFrame(
        {"y": dose + NOISE, "dose": np.where(site == 4, np.nan, dose), "site": site.astype(str)}
    )
    with pytest.raises(DataError, match=r"'dose' is never observed where site == '4': \d+ rows"):
        fit("y ~ dose + site", data)
    # Only the prior informs that site's mean dose, so its draws wander.
    with pytest.warns(smm.ConvergenceWarning, match="data say very little about some missing values"):
        assert fit("y ~ dose + site", data, rules={"dose": smm.missing_codes(None)}).nobs == N
    assert smm.glm("y ~ dose + site", data).fit("ml", models={"dose": "1"}).nobs == N


@pytest.mark.parametrize(
    ("made", "code"),
    [
        (D.x**2 / 100, "0.01 * x ** 2"),
        (np.log10(D.x).round(3), "np.log10(x)"),
        (D.x * Z, "x * z"),
        ((D.x / Z**2).round(1), "x / z ** 2"),
        ((D.x >= 25) * 1, "x >= 25"),
        ((D.x < 25).where(D.x.notna()), "x < 25"),
        (pd.cut(D.x, [0, 15, 25, 99], labels=list("abc")), "np.select([x >= 25, x >= 15], ['c', 'b'], 'a')"),
    ],
)
def test_a_computed_column_shows_its_rule(made, code):
    data = D.assign(made=made)
    rules = pasted(lambda: fit("y ~ x + z + made", data))
    assert rules == {"made": smm.derived(code)}
    assert fit("y ~ x + z + made", data, rules=rules).imputations[0].made.notna().all()


def test_a_total_is_found_wherever_it_stands():
    data = studies.sum_score(np.random.default_rng(0), 400).data
    data.insert(0, "total", data.eval("q1 + q2 + q3 + q4"))
    (rule,) = smm.describe(data).rules.pop("total")
    assert sorted(rule.expression.split(" + ")) == ["q1", "q2", "q3", "q4"]


@pytest.mark.parametrize("method", ["cc", "ipw", "dr"])
def test_a_threshold_that_is_false_for_every_gap_stops_any_method(method):
    with pytest.raises(DataError, match="'high' is a function of 'x', and holds one value"):
        fit("y ~ high", D.assign(high=D.x > 25), method, auxiliary="x")


@pytest.mark.parametrize(
    ("values", "codes"),
    [(X, [-999]), (X, [-99, 999]), (SITE + 1, [98, 99]), (X * 2000, [-99]), (X, [999.9]), (SITE % 2, [-9])],
)
def test_unmistakable_codes_show_their_rule(values, codes):
    data = D.assign(x=np.where(LOST, np.resize(codes, N), values))
    assert pasted(lambda: smm.glm("y ~ x", data)) == {"x": smm.missing_codes(*codes)}


@pytest.mark.parametrize(
    ("values", "codes"),
    [(SITE + 1, [8, 9]), (np.arange(N) % 50 + 18, [99]), (np.array(list("abcde"))[SITE], ["NA"])],
)
def test_likely_codes_warn(values, codes):
    with pytest.warns(DataWarning, match=re.escape(str(smm.missing_codes(*codes)))):
        smm.glm("y ~ x", D.assign(x=np.where(np.arange(N) % 9 == 0, np.resize(codes, N), values)))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(N) % 82 + 18,  # ages up to 99
        np.arange(N) % 10,
        np.arange(N) % 4 - 2,
        np.arange(N) % 2 * 2 - 1,
        np.array([4, 5, 6, 8])[SITE % 4],  # cylinders
        np.minimum(np.round(X * 3), 99),  # a ceiling
        np.r_[np.round(X[1:] * 20), 999],
        np.array(["AA", "Aa", "aa"])[SITE % 3],
    ],
)
def test_real_values_pass(values):
    assert smm.describe(D.assign(x=values)).findings.empty
    assert fit("y ~ x", D.assign(x=values), "cc").nobs == N


@pytest.mark.parametrize("seed", range(20))
def test_random_gaps_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    rows, shared = int(rng.choice([30, 100, 1000])), rng.normal(size=1000)
    columns = {f"x{k}": (shared + rng.normal(size=1000)).round(k) for k in range(4)}
    columns |= {f"g{k}": rng.geometric(1 / k, 1000).astype(str) for k in (2, 3)}
    columns |= {f"b{k}": (shared + rng.normal(size=1000) > k) * 1 for k in range(3)}
    data = pd.DataFrame(columns).head(rows)
    gaps = rng.random((rows, 1)) < 0.2
    assert smm.describe(data.mask(gaps | (rng.random(data.shape) < 0.3))).findings.empty


def test_a_unit_with_no_value_among_many_is_imputed():
    unit = np.arange(N) // 40
    data = D.assign(unit=[f"firm {k}" for k in unit], x=np.where(unit == 3, np.nan, X + unit))
    assert smm.describe(data).findings.empty
    assert not smm.describe(data[unit < 5]).findings.empty


def test_a_filter_outside_the_model_warns_unless_it_only_marks_nonresponse():
    data = studies.skip(np.random.default_rng(0), 400).data.assign(note=[[]] * 400, far=np.inf)
    with pytest.warns(DataWarning, match=r"only_if\('smoker == 1', otherwise=0\)"):
        result = fit("y ~ age + cigs", data)
    assert list(result.analysis.source.narrowed().frame) == ["y", "age", "cigs"]
    assert fit("y ~ age + cigs", data.rename(columns={"smoker": "responded"})).nobs == 400


def test_a_threshold_of_a_column_outside_the_model_is_found():
    data = D.assign(high=(D.x >= 25) * 1)
    assert pasted(lambda: smm.glm("y ~ high", data)) == {"high": smm.derived("x >= 25")}
    assert fit("y ~ high", data, "cc", rules={"high": smm.missing_codes(None)}).nobs == N


def test_a_steep_chance_of_response_is_told_from_a_cut():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(30):
        y, x = rng.normal(size=(2, 200))
        data = pd.DataFrame({"y": y, "x": np.where(rng.logistic(size=200) < 8 * (y - 0.3), np.nan, x)})
        alarms += len(smm.describe(data).findings)
    assert alarms <= 1
    assert len(smm.describe(D.assign(x=D.x.where(Z < 1.7))).findings) == 1


def test_an_outlier_that_matching_has_copied_is_no_code():
    data = pd.DataFrame({"x": np.r_[np.linspace(51, 70, 98), 95, 95], "y": np.arange(100) % 7})
    assert smm.ols("y ~ x", data).fit("cc").nobs == 100
