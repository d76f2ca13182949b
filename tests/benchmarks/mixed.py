"""CPU time of a random-slope model beside lme4 and mice, on one thread. It needs R.

python -m tests.benchmarks.mixed
"""

import subprocess
import tempfile
import time
from pathlib import Path

from threadpoolctl import threadpool_limits

import smmissing as smm
from tests.benchmarks.econometrics import panel

FORMULA = "y ~ x + w + z + period + (1 + x | unit)"
IN_R = {
    "cc": f"lmer({FORMULA}, d)",
    "mi": "p <- make.predictorMatrix(d); p[, 'unit'] <- 0; "
    f"with(mice(d, 20, predictorMatrix = p, printFlag = FALSE), lmer({FORMULA}))",
}


def r_seconds(data, code):
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder) / "data.csv", index=False)
        script = f"library(lme4); library(mice); d <- read.csv('{path}'); cat(system.time({{{code}}})[1])"
        return float(subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout)


def seconds(data, method, **options):
    start = time.process_time()
    smm.mixed(FORMULA, data).fit(method, **options)
    return time.process_time() - start


if __name__ == "__main__":
    with threadpool_limits(1):
        seconds(panel(50), "mi", m=2)
        whole, gaps = panel(10_000).fillna(0.5), panel(2_000)
        print(
            f"100,000 rows: {seconds(whole, 'cc'):.2f} s; lme4 {r_seconds(whole, IN_R['cc']):.2f} s",
            flush=True,
        )
        print(f"20 imputations of 20,000 rows: {seconds(gaps, 'mi', m=20, rng=0):.1f} s", flush=True)
        print(f"mice with lme4: {r_seconds(gaps, IN_R['mi']):.1f} s")
