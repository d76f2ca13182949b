"""Growth of time with the rows, peak memory, and the gain from a second core."""

import gc
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from threadpoolctl import threadpool_limits

import smmissing as smm

from .catalogue import MODELS
from .inputs import LINEAR, LOGISTIC, THREE_NORMAL, cohort

NORMAL = dict.fromkeys(THREE_NORMAL, smm.covariate(law="normal"))
#: Each size, with the most runs of which the least counts. The first leaves the imports out.
RUNS = {1200: 1, 10**5: 5, 10**6: 3}
PATIENCE = 3
#: These share their weighting with another row, and would double the table's time.
VARIANTS = ("binomial counts", "Fine-Gray", "replicate weights")
#: Together these take six minutes, so they run only when named, as by --only ", dr".
ON_REQUEST = [f"{name}, dr" for name in ("ordinal", "multinomial", "tobit", "cox", "aft", "survey logit")]


def _logistic(data):
    return smm.glm(LOGISTIC, data, "binomial")


#: The data, the model, its method and the options. The gaps depend on y, so every model must see it.
GROWTH = {
    **{
        f"{name}, {method}": (data, partial(make, auxiliary="y"), method, {})
        for name, (data, make, methods) in MODELS.items()
        for method in (methods[:1] if name in VARIANTS else methods)
    },
    "ml, named models": (
        partial(cohort, gaps=THREE_NORMAL),
        partial(smm.glm, LINEAR),
        "ml",
        {"models": NORMAL},
    ),
    "ml, default": (cohort, _logistic, "ml", {}),
    "mi, logit": (cohort, _logistic, "mi", {"m": 20, "rng": 0}),
    "mi, fixed effects": (*MODELS["fixed effects"][:2], "mi", {"m": 20, "rng": 0}),
    "bayes": (cohort, _logistic, "bayes", {"draws": 10, "chains": 1, "rng": 0}),
}


def _timed(call):
    """Return the CPU seconds, and those of them that were spent outside the kernel."""
    gc.collect()  # A model and its analysis refer to each other, so an earlier run's data would linger.
    before = resource.getrusage(resource.RUSAGE_SELF)
    call()
    after = resource.getrusage(resource.RUSAGE_SELF)
    own = after.ru_utime - before.ru_utime
    return own + after.ru_stime - before.ru_stime, own


def _grow(name):
    simulate, make, method, options = GROWTH[name]
    warnings.simplefilter("ignore")
    least = []
    for rows, runs in RUNS.items():
        data, seconds = simulate(rows), []
        while len(seconds) < runs and sum(total for total, _ in seconds) < PATIENCE:
            with threadpool_limits(1):
                seconds.append(_timed(lambda data=data: make(data).fit(method, **options)))
        least.append(min(seconds))
    return *least[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def growth(is_chosen):
    """Each job has a process of its own, whose peak memory includes Python, the libraries and the data.

    The kernel's time goes on supplying fresh memory, and on a virtual machine varies greatly between runs.
    """
    yield "Job", "100,000 rows", "1,000,000 rows", "Growth", "Without the kernel", "Peak memory"
    skipped = ON_REQUEST if is_chosen("") else ()
    for name in (name for name in GROWTH if is_chosen(name) and name not in skipped):
        # A spawned process would inherit this one's peak memory.
        with ProcessPoolExecutor(1, get_context("forkserver")) as process:
            first, second, peak = process.submit(_grow, name).result()
        ratios = (f"{large / small:.1f}" for small, large in zip(first, second, strict=True))
        yield name, f"{first[0]:.3g} s", f"{second[0]:.3g} s", *ratios, f"{peak / 1e9:.2f} GB"


PARALLEL = {
    "mi, m = 100": (20_000, lambda d, **jobs: _logistic(d).fit("mi", m=100, **jobs)),
    "bayes": (1000, lambda d, **jobs: _logistic(d).fit("bayes", **jobs)),
    "bootstrap of ipw": (10_000, lambda d, **jobs: _logistic(d).fit("ipw", cov_type="bootstrap", **jobs)),
    "tipping point": (20_000, lambda d, **jobs: smm.tipping_point(_logistic(d), "x1", "x1", m=20, **jobs)),
}


def cores(is_chosen):
    """Wall-clock time, with the workers already started."""
    yield "Job", "Rows", "One worker", "Two workers", "Gain"
    for name, (rows, fit) in PARALLEL.items():
        if is_chosen(name):
            data, seconds = cohort(rows), []
            _logistic(cohort(500)).fit("mi", n_jobs=2)
            for n_jobs in (1, 2):
                start = time.perf_counter()
                fit(data, rng=0, n_jobs=n_jobs)
                seconds.append(time.perf_counter() - start)
            yield name, f"{rows:,}", *(f"{s:.3g} s" for s in seconds), f"{seconds[0] / seconds[1]:.2f}"
