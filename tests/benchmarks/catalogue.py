"""Each analysis model on simulated data of any size. Importing this loads no peer."""

from functools import partial

import numpy as np
from scipy.linalg import hadamard

import smmissing as smm

from .inputs import LOGISTIC, TERMS, cohort, panel, trial


def outcomes(n):
    """The cohort, with an outcome for each model and a survey design."""
    data, rng = cohort(n), np.random.default_rng(4)
    time, censored = rng.exponential(np.exp(-0.4 * data.yc)), rng.exponential(2, n)
    return data.assign(
        grade=np.digitize(data.yc, [-1, 0, 1]),
        floored=data.yc.clip(lower=0),
        time=np.minimum(time, censored),
        event=(time < censored) * 1,
        psu=np.arange(n) % 100,
        stratum=np.arange(n) % 20,
        w=rng.uniform(1, 3, n),
    )


def competing(n):
    data = outcomes(n)
    return data.assign(status=data.event * (1 + (data.psu % 3 == 0)))


def replicated(n):
    """The same with 16 of Fay's replicate weights."""
    data = outcomes(n)
    signs = hadamard(len(REPLICATES))[:, data.stratum % 15 + 1] * (1 - 2 * (data.psu.to_numpy() // 20 % 2))
    return data.assign(
        **{name: data.w * (1 + sign / 2) for name, sign in zip(REPLICATES, signs, strict=True)}
    )


def units(n):
    return panel(n // 10)


def visits(n):
    return trial(n // 6)


SURVIVAL, WITHIN = f"Surv(time, event) ~ {TERMS}", "y ~ x + w + z | unit + period"
DESIGN, LAYOUT = smm.survey("w", strata="stratum", psu="psu"), {"groups": "id", "time": "visit"}
MIXED_LOGIT, REPLICATES = "I(y > 0) ~ x + w + z + (1 | unit)", [f"rep{k}" for k in range(16)]
FAY = smm.survey("w", replicates=REPLICATES, kind="fay", rho=0.5)
CC, IPW, DR = ("cc",), ("cc", "ipw"), ("cc", "ipw", "dr")
#: The data, the model, and its methods that do not impute.
MODELS = {
    "logit": (cohort, partial(smm.logit, LOGISTIC), DR),
    "ordinal": (outcomes, partial(smm.ordinal, f"grade ~ {TERMS}"), DR),
    "multinomial": (outcomes, partial(smm.multinomial, f"grade ~ {TERMS}"), DR),
    "tobit": (outcomes, partial(smm.tobit, f"floored ~ {TERMS}", left=0), DR),
    "binomial counts": (outcomes, partial(smm.logit, f"grade + I(3 - grade) ~ {TERMS}"), DR),
    "cox": (outcomes, partial(smm.cox, SURVIVAL), DR),
    "Fine-Gray": (
        competing,
        partial(smm.cox, SURVIVAL.replace("event", "status"), cause=1, subdistribution=True),
        DR,
    ),
    "aft": (outcomes, partial(smm.aft, SURVIVAL), DR),
    "kaplan_meier": (outcomes, partial(smm.kaplan_meier, "Surv(time, event) ~ g"), IPW),
    "survey logit": (outcomes, partial(smm.logit, LOGISTIC, design=DESIGN), DR),
    "replicate weights": (replicated, partial(smm.logit, LOGISTIC, design=FAY), DR),
    "quantreg": (units, partial(smm.quantreg, "y ~ x + w + z"), IPW),
    "fixed effects": (units, partial(smm.ols, WITHIN, groups="unit"), IPW),
    "iv": (units, partial(smm.iv, "y ~ w + [x ~ z]"), DR),
    "mixed": (units, partial(smm.mixed, "y ~ x + w + z + (1 + x | unit)"), CC),
    "logistic mixed": (units, partial(smm.mixed, MIXED_LOGIT, family="binomial"), CC),
    "gee": (visits, partial(smm.gee, "y ~ base + arm * visit", cov_struct="ar1", **LAYOUT), DR),
    "mmrm": (visits, partial(smm.mmrm, "y ~ base + arm * C(visit)", **LAYOUT), ("reml", "ipw")),
}
