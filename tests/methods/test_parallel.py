"""Workers, progress bars, interruption and size limits."""

import os
import signal
import subprocess
import sys
from functools import partialmethod

import numpy as np
import pytest
from joblib import parallel_config
from tqdm import tqdm

import smmissing as smm
from smmissing.numerics import gibbs

AIR = smm.datasets.load("airquality")
POSIX = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def rooted(values):
    return np.sqrt(values)


def model():
    return smm.glm("Ozone ~ rooted(Solar_R) + Wind", AIR)


JOBS = {
    "mi": lambda **jobs: model().fit("mi", rng=0, **jobs).to_frame(),
    "mi, branching": lambda **jobs: model().fit("mi", m=47, rng=0, **jobs).to_frame(),
    "bayes": lambda **jobs: model().fit("bayes", draws=300, rng=0, **jobs).draws,
    "bootstrap": lambda **jobs: (
        model().fit("ipw", cov_type="bootstrap", resamples=20, rng=0, **jobs).replicates
    ),
    "tipping": lambda **jobs: smm.tipping_point(model(), "Wind", "Ozone", m=8, rng=0, **jobs).table,
    "matching": lambda **jobs: smm.impute(AIR, m=4, rng=0, **jobs)[3],
}


@pytest.mark.parametrize("name", JOBS)
def test_any_number_of_workers_gives_the_same_numbers(name):
    np.testing.assert_allclose(JOBS[name](n_jobs=2).astype(float), JOBS[name]().astype(float), rtol=1e-9)


@pytest.mark.parametrize(
    "impute", [lambda: model().fit(m=60, rng=0).imputations, lambda: smm.impute(AIR, m=60, rng=0)]
)
def test_many_imputations_are_work_for_more_than_four_workers(impute, monkeypatch):
    tasks, original = [], gibbs.map_seeded

    def counting(function, states, *arguments, **options):
        tasks.append(len(states))
        return original(function, states, *arguments, **options)

    monkeypatch.setattr(gibbs, "map_seeded", counting)
    imputations = impute()
    assert max(tasks) == 8
    assert len({tuple(frame.Ozone) for frame in imputations}) == 60
    assert imputations.traces.index.levshape[0] == 4


def test_a_bar_moves_within_each_chain(monkeypatch):
    shown = []
    monkeypatch.setattr(
        "tqdm.tqdm.refresh", lambda bar, **_: shown.append((bar.desc, bar.n / max(bar.total, 1)))
    )
    monkeypatch.setattr("tqdm.tqdm.__init__", partialmethod(tqdm.__init__, mininterval=0))
    model().fit(m=20, rng=0, progress=True)
    shares = [share for label, share in shown if label == "imputing"]
    assert max(shares) == pytest.approx(1) and np.diff(shares).max() < 0.03


def test_a_dask_cluster_gives_the_same_numbers():
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client, parallel_config(backend="dask"):
        found = {name: JOBS[name](n_jobs=-1) for name in ("mi", "bootstrap")}
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    for name, table in found.items():
        np.testing.assert_allclose(table, JOBS[name](), rtol=1e-9)


def test_progress_is_shown_only_when_asked_for_or_watched(capsys):
    model().fit(m=4, rng=0)
    assert capsys.readouterr().err == ""
    model().fit(m=4, rng=0, progress=True)
    assert "imputing" in capsys.readouterr().err


@POSIX
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_an_interrupt_stops_the_work_and_leaves_the_model_usable(n_jobs):
    script = f"""
import signal, smmissing as smm
signal.signal(signal.SIGINT, signal.default_int_handler)
model = smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
try:
    model.fit("bayes", draws=10**6, n_jobs={n_jobs}, progress=True)
except KeyboardInterrupt:
    print(model.fit(m=4, n_jobs={n_jobs}).nobs)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            child.stderr.read(5)  # The bar has appeared.
            child.send_signal(signal.SIGINT)
            output = child.communicate(timeout=120)[0]
        finally:
            child.kill()
    assert (output.strip(), child.returncode) == (b"153", 0)


@POSIX
def test_requests_that_cannot_fit_are_refused_within_a_memory_cap():
    script = """
import resource
import numpy as np, pandas as pd, smmissing as smm
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
rng, n = np.random.default_rng(0), 200_000
data = pd.DataFrame(rng.integers(60, size=(n, 5)), columns=list("abcde"))
data = data.assign(y=rng.normal(size=n), id=range(n))
for request in (
    lambda: smm.glm("y ~ C(id)", data).fit(),
    lambda: smm.glm("y ~ C(a):C(b):C(c)", data).fit(),
    lambda: smm.table(data[list("abcde")]).fit(),
    lambda: smm.mmrm("y ~ 1", data, groups="a", time="id").fit(),
):
    try:
        request()
    except smm.SizeLimitError as error:
        print("limit" in str(error))
"""
    threads = {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | threads
    )
    assert done.stdout.split() == ["True"] * 4, done.stderr
