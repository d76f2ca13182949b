"""Growth of time with the rows, peak memory, and the gain from a second core."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from threadpoolctl import threadpool_limits

import smmissing as smm

from .inputs import LOGISTIC, cohort, trial
from .peers import timed

OPTIONS = {"mi": {"m": 20, "rng": 0}, "bayes": {"draws": 10, "chains": 1, "rng": 0}}
LAYOUT = {"groups": "id", "time": "visit"}


def _logistic(data):
    return smm.glm(LOGISTIC, data, "binomial")


def _glm(method):
    return cohort, lambda data: _logistic(data).fit(method, **OPTIONS.get(method, {})).bse


def _visits(fit):
    return lambda rows: trial(rows // 6), fit


GROWTH = {
    **{method: _glm(method) for method in ("cc", "ipw", "dr", "mi", "ml", "bayes")},
    "gee, ipw": _visits(
        lambda d: smm.gee("y ~ base + arm * visit", d, cov_struct="ar1", **LAYOUT).fit("ipw")
    ),
    "mmrm": _visits(lambda d: smm.mmrm("y ~ base + arm * C(visit)", d, **LAYOUT).fit()),
}


def _grow(name):
    make, fit = GROWTH[name]
    with threadpool_limits(1):
        seconds = [timed(fit)(make(rows)) for rows in (1200, 10**5, 10**6)]
    return *seconds[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def growth(is_chosen):
    """Each job has a process of its own, whose peak memory includes Python, the libraries and the data."""
    yield "Job", "100,000 rows", "1,000,000 rows", "Growth", "Peak memory"
    for name in filter(is_chosen, GROWTH):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            first, second, peak = process.submit(_grow, name).result()
        yield name, f"{first:.3g} s", f"{second:.3g} s", f"{second / first:.1f}", f"{peak / 1e9:.2f} GB"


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
