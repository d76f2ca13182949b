"""Each analysis model at two sizes: complete cases beside its peer, and then with 20 imputations."""

from functools import cache, partial

import numpy as np
import pyfixest

import smmissing as smm

from . import peers
from .comparison import WITHIN, best
from .inputs import TERMS, cohort, panel

SIZES, LARGEST_IMPUTED = (2000, 200_000), 20_000


@cache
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


def units(n):
    return panel(n // 10)


SURVIVAL, DESIGN = f"Surv(time, event) ~ {TERMS}", smm.survey("w", strata="stratum", psu="psu")
# fmt: off
#: The data, our model, and the peer: an R package with its call on the frame d, or a Python function.
MODELS = {
    "ordinal": (outcomes, partial(smm.ordinal, f"grade ~ {TERMS}"), "ordinal::clm", f"clm(factor(grade) ~ {TERMS}, data = d)"),  # noqa: E501
    "multinomial": (outcomes, partial(smm.multinomial, f"grade ~ {TERMS}"), "nnet::multinom", f"multinom(grade ~ {TERMS}, d, Hess = TRUE, trace = FALSE)"),  # noqa: E501
    "tobit": (outcomes, partial(smm.tobit, f"floored ~ {TERMS}", left=0), "survival::survreg", f"survreg(Surv(floored, floored > 0, type = 'left') ~ {TERMS}, d, dist = 'gaussian')"),  # noqa: E501
    "cox": (outcomes, partial(smm.cox, SURVIVAL), "survival::coxph", f"coxph({SURVIVAL}, d)"),
    "aft": (outcomes, partial(smm.aft, SURVIVAL), "survival::survreg", f"survreg({SURVIVAL}, d)"),
    "kaplan_meier": (outcomes, partial(smm.kaplan_meier, "Surv(time, event) ~ g"), "survival::survfit", "survfit(Surv(time, event) ~ g, d)"),  # noqa: E501
    "survey logit": (outcomes, partial(smm.logit, f"y ~ {TERMS}", design=DESIGN), "survey::svyglm", f"svyglm(y ~ {TERMS}, svydesign(~psu, strata = ~stratum, weights = ~w, data = d), family = quasibinomial)"),  # noqa: E501
    "quantreg": (units, partial(smm.quantreg, "y ~ x + w + z"), "quantreg::rq", "summary(rq(y ~ x + w + z, data = d, method = 'fn'), se = 'nid')"),  # noqa: E501
    "fixed effects": (units, partial(smm.ols, WITHIN, groups="unit"), "pyfixest", lambda d: pyfixest.feols(WITHIN, d, vcov={"CRV1": "unit"})),  # noqa: E501
    "iv": (units, partial(smm.iv, "y ~ w + [x ~ z]"), "pyfixest", lambda d: pyfixest.feols("y ~ w | x ~ z", d, vcov="hetero")),  # noqa: E501
    "mixed": (units, partial(smm.mixed, "y ~ x + w + z + (1 + x | unit)"), "lme4::lmer", "lmer(y ~ x + w + z + (1 + x | unit), d)"),  # noqa: E501
}
# fmt: on


def _fit(make, method, **options):
    return peers.timed(lambda data: make(data).fit(method, **options).bse)


def run(is_chosen):
    yield "Model", "Rows", "cc", "Peer", "Its time", "Ratio", "Rows imputed", "mi"
    for name, (data, make, peer, call) in MODELS.items():
        theirs = peers.timed(call) if callable(call) else partial(peers.r_call, peer.split("::")[0], call)
        for size in SIZES * is_chosen(name):
            own, other = best(_fit(make, "cc"), data(size), 1), best(theirs, data(size), 1)
            rows = min(size, LARGEST_IMPUTED)
            imputed = _fit(make, "mi", m=20, rng=0)(data(rows))
            times = f"{own:.2g} s", peer, f"{other:.2g} s", f"{other / own:.1f}"
            yield name, f"{size:,}", *times, f"{rows:,}", f"{imputed:.2g} s"
