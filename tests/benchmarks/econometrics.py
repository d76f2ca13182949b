"""CPU time of fixed effects and quantile regression beside pyfixest, mice and quantreg, on one thread.

python -m tests.benchmarks.econometrics [absorb] [impute] [quantile] [million]
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

import smmissing as smm

FORMULA = "y ~ x + w + z | unit + period"


def panel(units: int, periods: int = 10) -> pd.DataFrame:
    """Unit effects correlated with x, a slope of x that varies by unit, and x and w each 20% missing."""
    rng, n = np.random.default_rng(0), units * periods
    unit, period = np.divmod(np.arange(n), periods)
    effect, slope = rng.normal(size=units)[unit], rng.normal(1, 0.3, units)[unit]
    z = rng.normal(size=n)
    x = 0.6 * effect + 0.3 * z + rng.normal(size=n)
    w = rng.binomial(1, expit(0.5 * x)) * 1.0
    y = effect + 0.05 * period + slope * x + 0.5 * w + 0.3 * z + rng.normal(size=n)
    data = pd.DataFrame({"unit": unit, "period": period, "y": y, "x": x, "w": w, "z": z})
    return data.assign(**{name: data[name].mask(rng.random(n) < expit(-1.5 + 0.2 * y)) for name in "xw"})


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def r_seconds(data: pd.DataFrame, package: str, call: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "data.csv"), index=False)
        timed = f"cat(min(replicate(2, sum(system.time({call})[1:2]))))"
        code = f"suppressMessages(library({package})); d <- read.csv('{path.as_posix()}'); {timed}"
        return float(subprocess.check_output(["Rscript", "-e", code], text=True))


def absorb() -> str:
    import pyfixest

    data = panel(100_000)
    ours = seconds(lambda: smm.ols(FORMULA, data, groups="unit").fit("cc"))
    theirs = seconds(lambda: pyfixest.feols(FORMULA, data, vcov={"CRV1": "unit"}))
    return f"Complete cases, 1,000,000 rows: {ours:.2f} s; pyfixest {theirs:.2f} s"


def impute() -> str:
    data = panel(2000)
    ours = seconds(lambda: smm.ols(FORMULA, data, groups="unit").fit("mi", m=20, rng=0), 2)
    theirs = r_seconds(data.drop(columns="unit"), "mice", "mice(d, m = 20, printFlag = FALSE)")
    return f"20 imputations, 20,000 rows: {ours:.2f} s; mice without the units {theirs:.2f} s"


def quantile() -> str:
    data, formula = panel(32_000).dropna().head(200_000), "y ~ x + w + z"
    ours = seconds(lambda: smm.quantreg(formula, data).fit("cc"))
    theirs = r_seconds(data, "quantreg", f"summary(rq({formula}, data = d, method = 'fn'), se = 'nid')")
    return f"Median regression, {len(data):,} rows: {ours:.2f} s; rq {theirs:.2f} s"


def million() -> str:
    data = panel(100_000)
    ours = seconds(lambda: smm.ols(FORMULA, data, groups="unit").fit("mi", m=20, rng=0), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"20 imputations, 1,000,000 rows: {ours:.0f} s, {peak:.2f} GB"


if __name__ == "__main__":
    with threadpool_limits(1):
        for case in (absorb, impute, quantile, million):
            if case.__name__ in (sys.argv[1:] or [case.__name__]):
                print(case(), flush=True)
