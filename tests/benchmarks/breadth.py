"""Every public entry point, on small real data and on large or awkward simulated data."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import matplotlib
import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

import smmissing as smm

from .catalogue import LAYOUT, SURVIVAL, outcomes
from .inputs import LINEAR, LOGISTIC, cohort, skewed_cohort, trial, wide
from .peers import timed

matplotlib.use("Agg")
METHODS = ("cc", "ipw", "dr", "mi", "ml")
PATIENCE = 120
load, large = cache(smm.datasets.load), cache(partial(cohort, 20_000))


def _fit(model, method):
    return model.fit(method, **({"rng": 0} if method in ("mi", "bayes") else {}))


def _with_sites(count):
    return large().assign(site=np.random.default_rng(3).integers(count, size=len(large())))


def _wide(rows, covariates, incomplete):
    formula, data = wide(rows, covariates, incomplete)
    return partial(smm.glm, formula, data, "binomial")


def _logistic(formula, data, **arguments):
    return partial(smm.glm, formula, data, "binomial", **arguments)


#: Each makes the data, and returns a function that sets up the model.
REGRESSIONS = {
    "pbc, 418 rows": lambda: _logistic("I(status == 2) ~ age + np.log(chol) * sex + C(stage)", load("pbc")),
    "card, 3,010 rows": lambda: partial(smm.glm, "lwage ~ educ + exper + black + IQ + KWW", load("card")),
    "cohort, 20,000 rows": lambda: _logistic(LOGISTIC, large()),
    "cohort, 200,000 rows": lambda: _logistic(LOGISTIC, cohort(200_000)),
    "skewed and zero-heavy": lambda: _logistic(LOGISTIC, skewed_cohort(20_000)),
    "text columns": lambda: _logistic(LOGISTIC, large().astype({"g": object, "s2": str})),
    "spline of x2": lambda: _logistic(LOGISTIC.replace("x2", "bs(x2, df=4)"), large()),
    "2,000 clusters": lambda: _logistic(LOGISTIC, _with_sites(2000), groups="site"),
    "500 levels": lambda: partial(smm.glm, "yc ~ x1 + z1 + C(site)", _with_sites(500)),
    "30 of 50 incomplete, 5,000 rows": lambda: _wide(5000, 50, 30),
    "150 columns, 50 incomplete": lambda: _wide(5000, 150, 50),
}


def _give_up(*_):
    raise TimeoutError


def _seconds(call):
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        return f"{timed(call)():.2f}"
    except TimeoutError:
        return f"over {PATIENCE}"
    except (smm.IdentificationError, smm.SizeLimitError):
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def regressions(is_chosen):
    yield "Seconds", *METHODS
    for method in METHODS:
        _fit(REGRESSIONS["pbc, 418 rows"]()(), method).summary()
    for name, prepare in REGRESSIONS.items():
        if is_chosen(name):
            make = prepare()
            yield name, *(_seconds(lambda m=m, make=make: _fit(make(), m).summary()) for m in METHODS)


class _After(NamedTuple):
    """A call that starts from a fit, which is no part of its time."""

    fit: Callable
    use: Callable


def _time(call):
    return _seconds(partial(call.use, call.fit()) if isinstance(call, _After) else call)


def _save_and_load(fit):
    with TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "fit.smm"))
        smm.load(path).summary()


def _write_tables(fit):
    with TemporaryDirectory() as folder:
        fit.summary().to_docx(Path(folder, "fit.docx"))
        fit.summary().to_excel(Path(folder, "fit.xlsx"))


def _trial_tools(mmrm, visits):
    few = partial(smm.mmrm, mmrm.args[0], visits[:6000], **LAYOUT)
    jump = {"assume": "jump_to_reference", "reference": {"arm": 0}}
    yield "mmrm, Kenward-Roger", lambda: mmrm().fit(df="kenward_roger").contrasts("arm")
    yield "mmrm, Toeplitz", lambda: mmrm(cov_struct="toeplitz").fit().means("arm")
    yield "mmrm, jump to reference", lambda: mmrm().fit("mi", rng=0, **jump).contrasts("arm")
    yield (
        "conditional mean, at most 1,000 subjects",
        lambda: few().fit("conditional_mean", **jump).contrasts("arm"),
    )
    yield "responders", _After(cache(lambda: _fit(mmrm(), "mi")), lambda fit: fit.responders("y <= 0", "arm"))
    yield "attrition_weights", lambda: smm.attrition_weights("y + arm", visits, panel=("id", "visit"))
    yield (
        "panel with a lag, mi",
        lambda: _fit(smm.ols("y ~ lag(y) + arm", visits, panel=("id", "visit")), "mi"),
    )


def _other_tools(rows, data, hidden):
    learners = {"treatment": LogisticRegression(), "outcome": Ridge()}
    effect = partial(smm.ate, "yc ~ z1 + z2 + z3", "s1 ~ z1 + z2")
    yield "ate, cross-fitted", lambda: effect(data).fit(learners=learners, rng=0).summary()
    yield (
        "ate, four treatments",
        lambda: smm.ate("yc ~ z1 + z2", "g ~ z1 + z4", data.dropna()).fit().summary(),
    )
    learned = {"response": LogisticRegression(), "working": Ridge()}
    yield "dr, cross-fitted", lambda: smm.ols("yc ~ z1 + z2", hidden).fit("dr", learners=learned, rng=0)
    yield "heckman, mi", lambda: smm.heckman("yc ~ x2 + z3", "z1 + x2 + y", hidden).fit("mi", rng=0).summary()
    yield "lee_bounds", lambda: smm.lee_bounds("x1 ~ s1", data).summary()
    yield "impute, by group", lambda: list(smm.impute(data, by="s1", rng=0))
    yield (
        "imputations.transform",
        _After(cache(lambda: smm.impute(data, rng=0)), lambda made: list(made.transform(data))),
    )
    rules = {"x2": smm.between(-8, 8), "squared": smm.derived("x1 ** 2")}
    yield "rules, mi", lambda: _fit(smm.ols("yc ~ x1 + squared + x2", data, rules=rules), "mi").summary()
    timed_events = outcomes(rows)
    clusters = timed_events.assign(other=np.arange(rows) % 37)
    yield "two-way clusters, ipw", lambda: smm.logit(LOGISTIC, clusters, groups=["psu", "other"]).fit("ipw")
    cox = cache(lambda method: _fit(smm.cox(SURVIVAL, timed_events, auxiliary="y"), method))
    for method in ("cc", "ipw", "dr", "mi"):
        curves = _After(partial(cox, method), lambda fit: fit.survival([0.5, 1], at={"s1": [0, 1]}))
        yield f"survival curves, {method}", curves
    for name, use in [
        ("rmst", lambda fit: fit.rmst(1, at={"s1": [0, 1]}, contrast="difference")),
        ("concordance", lambda fit: fit.concordance()),
        ("test_proportional_hazards", lambda fit: fit.test_proportional_hazards()),
    ]:
        yield f"{name}, mi", _After(partial(cox, "mi"), use)
    short = smm.cox("Surv(time, event) ~ s1 + z1", timed_events)
    yield (
        "censoring_tipping_point",
        lambda: smm.censoring_tipping_point(short, "s1", subgroup="s1 == 1", rng=0),
    )


def _entry_points(rows):
    """Yield each name with a call."""
    data, visits = cohort(rows), trial(rows // 6)
    model, numeric = smm.glm(LOGISTIC, data, "binomial"), data[["x1", "x2", "z1", "z2", "yc"]]
    fits = {method: cache(partial(_fit, model, method)) for method in METHODS}
    gee = partial(smm.gee, "y ~ base + arm * visit", visits, cov_struct="exchangeable", **LAYOUT)
    mmrm = partial(smm.mmrm, "y ~ base + arm * C(visit)", visits, **LAYOUT)
    hidden = data.assign(yc=data.yc.where(data.x1.notna()))
    yield "describe", lambda: str(smm.describe(data))
    yield "plot_patterns", lambda: smm.describe(data).plot_patterns().canvas.draw()
    yield "little_test", lambda: smm.little_test(data)
    yield "ampute", lambda: smm.ampute(data[["z1", "z2", "yc"]], "yc", rng=0)
    yield "impute, matching", lambda: list(smm.impute(data, rng=0))
    yield "mvn", lambda: smm.mvn(numeric).fit().summary()
    yield "mvn, bayes", lambda: smm.mvn(numeric).fit("bayes", rng=0).summary()
    yield "table", lambda: smm.table(data[["b", "g", "y"]]).fit().summary()
    yield "heckman", lambda: smm.heckman("yc ~ z2 + z3", "z1 + z2 + y", hidden).fit().summary()
    yield "bounds", lambda: smm.bounds("b ~ s1", data).summary()
    yield "ate", lambda: smm.ate("yc ~ z1 + z2 + z3", "s1 ~ z1 + z2", hidden).fit().summary()
    yield "selection model", lambda: smm.glm("yc ~ z1 + z2", hidden).fit("ml", selection={"yc": "yc + z1"})
    yield "tipping_point", lambda: smm.tipping_point(smm.glm(LINEAR, data), "x1", "x1", rng=0).summary()
    for method in ("ipw", "dr", "mi"):
        yield f"gee, {method}", lambda method=method: _fit(gee(), method).summary()
    yield "mmrm", lambda: mmrm().fit().contrasts("arm")
    yield "mmrm, mi", lambda: _fit(mmrm(), "mi").contrasts("arm")
    mean = partial(smm.estimating_equations, lambda d, theta: d.x1 - theta[0], start={"mean": 0})
    yield "estimating_equations, dr", lambda: mean(data, variables=["x1"], auxiliary=["y", "z1"]).fit("dr")
    yield from _trial_tools(mmrm, visits)
    yield from _other_tools(rows, data, hidden)
    yield "the dr fit itself", lambda: _fit(model, "dr").summary()
    for name, method, use in [
        *((f"get_margeff, {m}", m, lambda fit: fit.get_margeff().summary()) for m in METHODS),
        ("get_margeff, by subgroup", "mi", lambda fit: fit.get_margeff(at={}, over="g").summary()),
        ("plot_margins", "mi", lambda fit: fit.plot_margins("x1", by="s1").canvas.draw()),
        ("nlcom", "mi", lambda fit: fit.nlcom("x1 / x2").summary()),
        ("lr_test_terms", "mi", lambda fit: fit.lr_test_terms()),
        ("pseudo R-squared and residuals", "mi", lambda fit: (fit.prsquared, fit.resid)),
        ("predict, imputing", "mi", lambda fit: fit.predict(data, impute=True)),
        ("a model of imputations", "mi", lambda fit: smm.ols("x1 ~ x2 + g", fit.imputations).fit().summary()),
        ("save and load", "mi", _save_and_load),
        ("Word and Excel tables", "mi", _write_tables),
        ("check", "ipw", lambda fit: fit.check(rng=0)),
        ("performance, 20 resamples", "ipw", lambda fit: fit.performance(20, rng=0)),
        ("table_one", "mi", lambda fit: smm.table_one(fit.imputations, by="y")),
        ("get_prediction", "mi", lambda fit: fit.get_prediction().summary_frame()),
        ("pool", "cc", lambda fit: smm.pool([fit] * 20).summary()),
        ("pickle", "mi", lambda fit: pickle.loads(pickle.dumps(fit))),
        ("report", "mi", lambda fit: smm.report(fit).as_html()),
        ("compare, with its plot", "mi", lambda fit: smm.compare([fit, fits["cc"]()]).plot().canvas.draw()),
        ("plot_distributions", "mi", lambda fit: fit.imputations.plot_distributions().canvas.draw()),
        ("plot_weights", "ipw", lambda fit: fit.plot_weights().canvas.draw()),
    ]:
        yield name, _After(fits[method], use)


def entry_points(is_chosen):
    yield "Seconds", "600 rows", "30,000 rows"
    for code in ("import smmissing", "from smmissing import glm", "import statsmodels.formula.api"):
        script = f"import time; t = time.process_time(); {code}; print(time.process_time() - t)"
        yield f"`{code}`", f"{float(subprocess.check_output([sys.executable, '-c', script])):.2f}", ""
    for (name, small), (_, big) in zip(_entry_points(600), _entry_points(30_000), strict=True):
        if is_chosen(name):
            _time(small)  # Leave the imports out.
            yield name, _time(small), _time(big)
