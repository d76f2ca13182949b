"""What every model promises under every method. A new model joins by one line in `MODELS`."""

import inspect
import pickle
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.special import expit

import smmissing as smm
from smmissing.results.base import Results


@dataclass(frozen=True)
class Entry:
    """A model of the data below.

    Attributes
    ----------
    make : callable
        Makes the model from a frame.
    plain : str or None
        The method that gives the plain fit of complete data.
    gaps : str
        The columns that lose values.
    refuses : str
        Those of margins, predictions and tipping that it must refuse. The rest must work.
    methods : str or None
        To spare time, only these.
    approximate : str
        Methods that are other estimators even with nothing missing, and so are only near the plain fit.
    """

    make: Callable
    plain: str | None = "cc"
    gaps: str = "x"
    refuses: str = ""
    methods: str | None = None
    approximate: str = ""


def slope(data, theta):
    residual = data.y - theta["Intercept"] - theta["x"] * data.x
    return [residual, residual * data.x]


VISITS = {"groups": "id", "time": "visit"}
# fmt: off
MODELS = {
    "ols": Entry(lambda d: smm.ols("y ~ x + z + g", d), gaps="x y"),
    "logit": Entry(lambda d: smm.logit("sick ~ x + z", d, auxiliary="y")),
    "probit": Entry(lambda d: smm.probit("sick ~ center(x) + z", d), methods="cc ipw mi"),
    "poisson": Entry(lambda d: smm.poisson("count ~ x", d, weights="w", groups="id"), methods="cc ipw dr mi"),
    "glm": Entry(lambda d: smm.glm("count + misses ~ x", d, "binomial"), methods="cc dr mi ml"),
    "ordinal": Entry(lambda d: smm.ordinal("grade ~ x + z", d)),
    "multinomial": Entry(lambda d: smm.multinomial("grade ~ x", d)),
    "tobit": Entry(lambda d: smm.tobit("floored ~ x + z", d, left=0)),
    "cox": Entry(lambda d: smm.cox("Surv(time, event) ~ x + z + strata(g)", d)),
    "aft": Entry(lambda d: smm.aft("Surv(time, event) ~ x + z", d)),
    "kaplan_meier": Entry(lambda d: smm.kaplan_meier("Surv(time, event) ~ sick", d, horizon=1), gaps="sick", refuses="margins predictions"),  # noqa: E501
    "survey": Entry(lambda d: smm.ols("y ~ x", d, design=smm.survey(weights="w", strata="arm", psu="id"), subset="visit > 0"), methods="cc ipw mi"),  # noqa: E501
    "panel": Entry(lambda d: smm.ols("y ~ lag(x, 1)", d, panel=("id", "visit")), refuses="tipping", methods="cc ipw mi"),  # noqa: E501
    "rules": Entry(lambda d: smm.ols("y ~ x + xz", d.assign(xz=d.x * d.z), rules={"xz": smm.derived("x * z")}), methods="cc ipw mi"),  # noqa: E501
    "interval": Entry(lambda d: smm.tobit("Interval(low, high) ~ x", d), methods="cc mi"),
    "absorbed": Entry(lambda d: smm.ols("y ~ x + z | visit", d), refuses="predictions"),
    "iv": Entry(lambda d: smm.iv("y ~ g + [x ~ z]", d)),
    "quantreg": Entry(lambda d: smm.quantreg("y ~ x + z", d)),
    "estimating_equations": Entry(lambda d: smm.estimating_equations(slope, d, start={"Intercept": 0, "x": 0}, variables=["y", "x"]), refuses="margins predictions"),  # noqa: E501
    "ate": Entry(lambda d: smm.ate("y ~ x + z", "arm ~ z", d), plain=None, gaps="y", refuses="margins predictions"),  # noqa: E501
    "gee": Entry(lambda d: smm.gee("score ~ x + arm * visit", d, **VISITS), gaps="score"),
    "mmrm": Entry(lambda d: smm.mmrm("score ~ arm * visit", d, **VISITS), "reml", "score", refuses="margins", approximate="ipw conditional_mean"),  # noqa: E501
    "mixed": Entry(lambda d: smm.mixed("score ~ x + z + (1 | id)", d)),
    "mixed counts": Entry(lambda d: smm.mixed("count ~ x + (1 | id)", d, "poisson"), refuses="margins", methods="cc mi"),  # noqa: E501
    "heckman": Entry(lambda d: smm.heckman("wage ~ x", "~ x + z", d), plain=None, gaps="", refuses="tipping"),
    "mvn": Entry(lambda d: smm.mvn(d, ["y", "x"]), "ml", refuses="margins predictions tipping"),
    "table": Entry(lambda d: smm.table(d, ["sick", "g"]), "ml", "sick", refuses="margins predictions tipping"),  # noqa: E501
}
# fmt: on

OPTIONS = {"mi": {"m": 4, "rng": 0}, "bayes": {"draws": 100, "chains": 2, "rng": 0}, "hotdeck": {"rng": 0}}


def simulate(subjects=60, visits=3):
    """Return complete data with a column for every model, and the cells that each column loses, at random."""
    rng, n = np.random.default_rng(3), subjects * visits
    data = pd.DataFrame(
        {"id": np.arange(n) // visits, "visit": np.arange(n) % visits, "z": rng.normal(size=n)}
    )
    data["arm"], data["g"], data["w"] = data.id % 2, rng.choice(["a", "b"], n), rng.uniform(1, 2, n)
    data["x"] = 0.4 * data.z + rng.normal(size=n)
    eta, noise = 0.5 * data.x + 0.3 * data.z + 0.3 * data.arm, rng.normal(size=n)
    data["y"], data["sick"] = eta + noise, (rng.random(n) < expit(eta)) * 1.0
    data["count"], data["misses"] = rng.poisson(np.exp(eta / 2)) * 1.0, 1.0 + rng.poisson(1, n)
    data["grade"], data["floored"] = (
        np.digitize(eta + rng.logistic(size=n), [-0.6, 0.8]) * 1.0,
        data.y.clip(0),
    )
    data["score"] = data.y + rng.normal(size=subjects)[data.id]
    data["wage"] = data.y.where(0.5 + data.z + 0.4 * noise + rng.normal(size=n) > 0)
    data["time"], data["event"] = rng.exponential(np.exp(-eta)), (rng.random(n) < 0.75) * 1.0
    data["low"], data["high"] = np.floor(data.y), np.ceil(data.y).mask(data.y > 1, np.inf)
    data["name"] = "A PATIENT'S NAME"
    lost = {name: rng.random(n) < expit(-1.7 + 0.4 * data.z) for name in data}
    stays = np.c_[np.ones(subjects), rng.random((subjects, visits - 1)) < 0.8]
    return data, lost | {"score": np.cumprod(stays, axis=1).ravel() == 0}


FULL, LOST = simulate()


def incomplete(name):
    return FULL.assign(**{column: FULL[column].mask(LOST[column]) for column in MODELS[name].gaps.split()})


def fit(name, method, data):
    return MODELS[name].make(data).fit(method, **OPTIONS.get(method, {}))


@cache
def fitted(name, method):
    return fit(name, method, incomplete(name))


def methods(name):
    return (MODELS[name].methods or " ".join(MODELS[name].make(FULL).methods)).split()


every_model = pytest.mark.parametrize("name", MODELS)
every_fit = pytest.mark.parametrize(("name", "method"), [(n, m) for n in MODELS for m in methods(n)])


@pytest.fixture(autouse=True)
def short_chains():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains have not mixed", smm.ConvergenceWarning)
        yield


def assert_close(result, expected, tolerance):
    """Compare in standard errors, so that units cancel."""
    assert list(result.params.index) == list(expected.params.index)
    np.testing.assert_allclose(result.tvalues, expected.tvalues, atol=tolerance, rtol=tolerance)


def test_every_public_model_is_in_the_table():
    public = {name: getattr(smm, name) for name in smm.__all__}
    assert {name for name, each in public.items() if hasattr(each, "__wrapped__")} <= set(MODELS)


@pytest.mark.parametrize(
    ("name", "method"), [(n, m) for n in MODELS for m in methods(n) if MODELS[n].plain not in (None, m)]
)
def test_nothing_missing_gives_the_plain_fit(name, method):
    result, plain = fit(name, method, FULL), fit(name, MODELS[name].plain, FULL)
    # A posterior mean differs by its prior and its noise, and ml's errors have no small-sample correction.
    near = dict.fromkeys(MODELS[name].approximate.split(), (0.1, 0.35))
    gap, ratio = {"bayes": (0.5, 0.35), "ml": (1e-4, 0.1), **near}.get(method, (1e-4, 0.02))
    np.testing.assert_allclose((result.params - plain.params) / plain.bse, 0, atol=gap)
    np.testing.assert_allclose(result.bse, plain.bse, rtol=ratio)


@every_fit
def test_units_dtypes_and_index_do_not_matter(name, method):
    data = incomplete(name)
    data = data.assign(x=data.x * 1024, z=data.z / 4096, g=data.g.astype("category"))
    data = data.drop(columns="high").convert_dtypes().assign(high=data.high)
    result = fit(name, method, data.set_axis([f"row {k // 2}" for k in range(len(data))]))
    assert_close(result, fitted(name, method), 1e-3)


@every_fit
def test_row_order_does_not_matter(name, method):
    result, expected = (
        fit(name, method, incomplete(name).sample(frac=1, random_state=0)),
        fitted(name, method),
    )
    # A random method's draws fall on other rows.
    np.testing.assert_allclose((result.params - expected.params) / expected.bse, 0, atol=_noise(expected))
    np.testing.assert_allclose(result.bse, expected.bse, rtol=_noise(expected) / 2)


def _noise(result):
    return 1e-3 if result.description.seed is None else 0.9 if result.method in OPTIONS else 2.0


def outcome(step):
    """Return what `step` gives, or None if it refuses with a reason."""
    try:
        return step()
    except (TypeError, ValueError) as error:
        origin = inspect.trace()[-1]
        assert "smmissing" in origin.filename and "raise" in inspect.getsource(origin.frame), error
        assert len(str(error).split()) > 6 and str(error).endswith("."), error
        return None


def own_tables(result):
    """Return every table and number that a model's details add, without arguments."""
    found = {}
    for name in sorted(set(dir(result)) - set(dir(Results)) - set(vars(result))):
        value = getattr(result, name, None)
        if inspect.ismethod(value) and not name.startswith(("plot", "_")):
            needed = [p for p in inspect.signature(value).parameters.values() if p.default is p.empty]
            value = None if needed else outcome(value)
        if isinstance(value, (pd.DataFrame, pd.Series, float)) or name.endswith("results"):
            found[name] = value.to_json() if isinstance(value, (pd.DataFrame, pd.Series)) else str(value)
    return found


@cache
def uses(result):
    return {
        "margins": outcome(lambda: result.get_margeff().to_frame()),
        "predictions": outcome(lambda: result.get_prediction().summary_frame()),
        "means": outcome(lambda: pd.DataFrame(result.predict())),
    }


@every_fit
def test_margins_and_predictions_work_or_are_refused(name, method):
    for use, table in uses(fitted(name, method)).items():
        assert use == "means" or (table is None) == (use in MODELS[name].refuses.split()), use
        assert table is None or np.isfinite(table.iloc[:, :2]).all(axis=1).mean() > 0.5


@every_fit
def test_it_saves_and_loads_whole(name, method, tmp_path):
    result = fitted(name, method)
    result.save(tmp_path / "fit.smm")
    loaded = smm.load(tmp_path / "fit.smm")
    assert type(loaded) is type(result) and str(loaded) == str(result)
    assert_frame_equal(loaded.to_frame(), result.to_frame(), check_exact=True)
    assert own_tables(loaded) == own_tables(result)
    for use, table in uses(result).items():
        assert uses(loaded)[use] is None if table is None else uses(loaded)[use].equals(table), use
    if result.imputations is not None:
        assert_frame_equal(loaded.imputations[-1], result.imputations[-1][loaded.imputations.data.columns])
    pickled = pickle.dumps(loaded)
    assert b"PATIENT" not in pickled and str(pickle.loads(pickled)) == str(result)


@every_model
def test_its_fits_can_be_compared(name):
    results = {method: fitted(name, method) for method in methods(name)}
    table = smm.compare(results).to_frame().set_index(["method", "term"]).estimate
    for method, result in results.items():
        np.testing.assert_allclose(table[method], result.params)


@every_fit
def test_a_report_is_the_same_after_loading(name, method):
    result = fitted(name, method)
    texts = [smm.report(each).as_markdown() for each in (result, pickle.loads(pickle.dumps(result)))]
    assert re.sub(r" \(Python .*?\)", "", texts[0]) == texts[1]
    assert f"smmissing {result.description.version}" in " ".join(texts[0].split())


@every_model
def test_a_tipping_point_starts_from_the_fit_or_is_refused(name):
    model, variable = MODELS[name].make(incomplete(name)), (MODELS[name].gaps or "x").split()[0]
    term = np.eye(len(model.exog_names))[-1]
    found = outcome(
        lambda: smm.tipping_point(model, term, variable, grid=[0, 1], exact=True, **OPTIONS["mi"])
    )
    assert (found is None) == ("tipping" in MODELS[name].refuses.split())
    if found is not None:
        result = fitted(name, "mi")
        shifted = pickle.loads(pickle.dumps(result)).shifted({variable: 1.0})
        expected = [each.params.iloc[-1] for each in (result, shifted)]
        np.testing.assert_allclose(found.table.estimate, expected, atol=0.01 * result.bse.iloc[-1])


def declared_options(model, method):
    """Return the name of the TypedDict that an editor shows for ``model.fit(method)``."""
    source = inspect.getsource(next(kind for kind in type(model).__mro__ if "fit" in vars(kind)))
    for literal, options in re.findall(
        r"method: Literal\[(.*?)\].*?(?:Unpack\[(\w+)\].*?)?\) ->", source, re.S
    ):
        if f'"{method}"' in literal:
            return options or "NoOptions"
    return None


@every_fit
def test_the_options_that_are_declared_are_those_accepted(name, method):
    model = MODELS[name].make(incomplete(name))
    entry = model.method(method)
    assert declared_options(model, method) in (entry.options.__name__, None)
    with pytest.raises(TypeError, match="has no option 'colour'"):
        model.fit(method, colour="red")
    named = inspect.signature(entry.fit).parameters
    hints = {option: str(hint) for option, hint in entry.options.__annotations__.items()}
    allowed = entry.allowed({})
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()):
        assert set(allowed) <= set(named)
    # An option that may be None has that as its default.
    spelled_out = {option: None for option in allowed if "None" in hints[option]} | OPTIONS.get(method, {})
    if spelled_out.keys() - OPTIONS.get(method, {}):
        assert model.fit(method, **spelled_out).params.equals(fitted(name, method).params)
