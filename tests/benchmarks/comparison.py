"""Each job by smmissing and by its peer, in CPU seconds on one thread."""

import time
from functools import partial
from pathlib import Path

import pandas as pd

import smmissing as smm

from . import peers
from .catalogue import WITHIN
from .inputs import LINEAR, LOGISTIC, THREE_NORMAL, cohort, panel, skewed_cohort, trial, wide

OBESITY, TRIAL = "obese ~ gender + I(age - 12) + I((age - 12) ** 2)", "y ~ base + arm * C(visit)"
WIDE = "y ~ " + " + ".join(f"v{k}" for k in range(150))


def logistic(method, **options):
    return peers.timed(lambda data: smm.glm(LOGISTIC, data, "binomial").fit(method, **options).bse)


def bayes(data):
    start = time.process_time()
    result = smm.glm(LOGISTIC, data, "binomial").fit("bayes", rng=0)
    return (time.process_time() - start) / result.ess.min()


def muscatine():
    data = pd.read_csv(Path(__file__).parents[1] / "datasets" / "muscatine.csv")
    return data.assign(obese=data.numobese)


@peers.timed
def gee(data):
    model = smm.gee(OBESITY, data, groups="id", time="occasion", family="binomial", cov_struct="exchangeable")
    return model.fit("cc").bse


def imputing(make, seeds=5):
    """The mean over seeds, which decide how far calibration goes."""
    fit = peers.timed(lambda data, seed: make(data).fit("mi", m=20, rng=seed).bse)
    return lambda data: sum(fit(data, seed) for seed in range(seeds)) / seeds


def wide_mice(data):
    """Twenty times one imputation, as all twenty would take most of an hour."""
    return 20 * peers.in_r("mice_once")(data, WIDE)


mi = imputing(partial(smm.logit, LOGISTIC))
linear_ml = peers.timed(lambda data: smm.glm(LINEAR, data).fit("ml").bse)
NORMAL = dict.fromkeys(THREE_NORMAL, smm.covariate(law="normal"))
normal_ml = peers.timed(lambda data: smm.glm(LINEAR, data).fit("ml", models=NORMAL).bse)
lavaan = partial(peers.in_r("lavaan"), formula=LINEAR)
mmrm = peers.timed(lambda data: smm.mmrm(TRIAL, data, groups="id", time="visit").fit().bse)
small, large = partial(cohort, 2000), partial(cohort, 20_000)

within = imputing(partial(smm.ols, WITHIN, groups="unit"))
in_units = partial(peers.r_call, "mice", "mice(d[-1], m = 20, printFlag = FALSE)")

#: The job, its data, our call, the peer, and its call.
JOBS = [
    ("cc", partial(cohort, 10**6), logistic("cc"), "statsmodels GLM", peers.statsmodels_glm),
    ("ipw", large, logistic("ipw"), "delicatessen", peers.delicatessen_ipw),
    (
        "dr, x1 incomplete",
        partial(large, {"x1": -1.0}),
        logistic("dr"),
        "delicatessen",
        peers.delicatessen_dr,
    ),
    ("mi", small, mi, "statsmodels MICE", peers.statsmodels_mice),
    ("mi", small, mi, "smcfcs", peers.in_r("smcfcs")),
    ("mi", large, mi, "statsmodels MICE", peers.statsmodels_mice),
    ("mi", large, mi, "mice, pmm", peers.in_r("mice")),
    ("mi", large, mi, "Amelia", peers.in_r("Amelia")),
    ("mi", large, mi, "scikit-learn", peers.scikit_learn),
    ("mi, skewed covariates", partial(skewed_cohort, 20_000), mi, "mice, pmm", peers.in_r("mice")),
    ("mi, fixed effects", partial(panel, 2000), within, "mice, without the units", in_units),
    (
        "mi, 150 columns",
        lambda: wide(5000, 150, 50)[1],
        imputing(partial(smm.logit, WIDE), 1),
        "mice",
        wide_mice,
    ),
    ("ml, linear", partial(large, THREE_NORMAL), linear_ml, "lavaan", lavaan),
    ("ml, named normal models", partial(large, THREE_NORMAL), normal_ml, "lavaan", lavaan),
    ("bayes, per effective draw", small, bayes, "JAGS", peers.in_r("rjags")),
    ("gee", muscatine, gee, "statsmodels GEE", lambda data: peers.statsmodels_gee(data, OBESITY)),
    (
        "mmrm",
        partial(trial, 1000),
        mmrm,
        "nlme::gls",
        partial(peers.in_r("nlme"), formula=TRIAL.replace("C(", "factor(")),
    ),
]


def best(job, data, patience=2):
    """The least of up to five runs, which stop once they have taken `patience` seconds."""
    start, seconds = time.perf_counter(), []
    while len(seconds) < 5 and time.perf_counter() - start < patience:
        seconds.append(job(data))
    return min(seconds)


def run(is_chosen):
    yield "Job", "Rows", "smmissing", "Peer", "Its time", "Ratio"
    for name, make, ours, peer, theirs in JOBS:
        if is_chosen(f"{name} {peer}"):
            data = make()
            own, other = best(ours, data), best(theirs, data)
            yield name, f"{len(data):,}", f"{own:.3g} s", peer, f"{other:.3g} s", f"{other / own:.3g}"
