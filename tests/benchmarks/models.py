"""Each analysis model at two sizes: complete cases beside its peer, and then with 20 imputations."""

from functools import cache, partial

import pyfixest

from . import peers
from .catalogue import MIXED_LOGIT, MODELS, SURVIVAL, WITHIN
from .comparison import best
from .inputs import TERMS

SIZES, LARGEST_IMPUTED = (2000, 200_000), 20_000
# These peers would take minutes, or run out of memory, on more rows.
OWN_SIZES = {"Fine-Gray": (2000, 10_000), "logistic mixed": (2000, 20_000), "fixed effects": (*SIZES, 10**6)}
# fmt: off
#: The peer: an R package with its call on the frame d, or a Python function.
PEERS = {
    "ordinal": ("ordinal::clm", f"clm(factor(grade) ~ {TERMS}, data = d)"),
    "multinomial": ("nnet::multinom", f"multinom(grade ~ {TERMS}, d, Hess = TRUE, trace = FALSE)"),
    "tobit": ("survival::survreg", f"survreg(Surv(floored, floored > 0, type = 'left') ~ {TERMS}, d, dist = 'gaussian')"),  # noqa: E501
    "binomial counts": ("stats::glm", f"summary(glm(cbind(grade, 3 - grade) ~ {TERMS}, binomial, d))"),
    "cox": ("survival::coxph", f"coxph({SURVIVAL}, d)"),
    "Fine-Gray": ("survival::finegray", f"coxph(Surv(fgstart, fgstop, fgstatus) ~ {TERMS}, finegray(Surv(time, factor(status)) ~ ., na.omit(d)), weights = fgwt)"),  # noqa: E501
    "aft": ("survival::survreg", f"survreg({SURVIVAL}, d)"),
    # Our estimates are the restricted means, which survfit leaves to its summary.
    "kaplan_meier": ("survival::survfit", "summary(survfit(Surv(time, event) ~ g, d), times = 1)$table"),
    "survey logit": ("survey::svyglm", f"svyglm(y ~ {TERMS}, svydesign(~psu, strata = ~stratum, weights = ~w, data = d), family = quasibinomial)"),  # noqa: E501
    # A column called g breaks svyglm with replicates.
    "replicate weights": ("survey::svyglm", f"svyglm(y ~ {TERMS.replace(' g ', ' level ')}, svrepdesign(repweights = 'rep[0-9]+', weights = ~w, type = 'Fay', rho = 0.5, data = transform(d, level = g, g = NULL)), family = quasibinomial)"),  # noqa: E501
    "quantreg": ("quantreg::rq", "summary(rq(y ~ x + w + z, data = d, method = 'fn'), se = 'nid')"),
    "fixed effects": ("pyfixest", lambda d: pyfixest.feols(WITHIN, d, vcov={"CRV1": "unit"})),
    "iv": ("pyfixest", lambda d: pyfixest.feols("y ~ w | x ~ z", d, vcov="hetero")),
    "mixed": ("lme4::lmer", "lmer(y ~ x + w + z + (1 + x | unit), d)"),
    "logistic mixed": ("lme4::glmer", f"glmer({MIXED_LOGIT}, d, binomial)"),
}
# fmt: on


def _fit(make, method, **options):
    return peers.timed(lambda data: make(data).fit(method, **options).bse)


def run(is_chosen):
    yield "Model", "Rows", "cc", "Peer", "Its time", "Ratio", "Rows imputed", "mi"
    for name, (peer, call) in PEERS.items():
        data, make, done = cache(MODELS[name][0]), MODELS[name][1], {}
        theirs = peers.timed(call) if callable(call) else partial(peers.r_call, peer.split("::")[0], call)
        if callable(call) and is_chosen(name):
            theirs(data(SIZES[0]))  # pyfixest compiles its loops on the first call.
        for size in OWN_SIZES.get(name, SIZES) * is_chosen(name):
            own, other = best(_fit(make, "cc"), data(size), 1), best(theirs, data(size), 1)
            rows = min(size, LARGEST_IMPUTED)
            done[rows] = done.get(rows) or _fit(make, "mi", m=20, rng=0)(data(rows))
            times = f"{own:.2g} s", peer, f"{other:.2g} s", f"{other / own:.1f}"
            yield name, f"{size:,}", *times, f"{rows:,}", f"{done[rows]:.2g} s"
