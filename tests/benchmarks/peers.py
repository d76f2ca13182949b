"""The same jobs in other packages. Each function returns the CPU seconds of the job alone."""

import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import statsmodels.api as sm
import statsmodels.formula.api as smf
from delicatessen import MEstimator
from scipy.special import expit
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from statsmodels.imputation import mice

from .inputs import LOGISTIC, TERMS

IMPUTATIONS, SWEEPS = 20, 10
OBSERVED = "s1 + z1 + z2 + z3 + z4 + s2 + y"
BINOMIAL = sm.families.Binomial()


def timed(job):
    def seconds(*arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = time.process_time()
            job(*arguments)
            return time.process_time() - start

    return seconds


@timed
def statsmodels_glm(data):
    return smf.glm(LOGISTIC, data, family=BINOMIAL).fit().bse


@timed
def statsmodels_gee(data, formula):
    exchangeable = sm.cov_struct.Exchangeable()
    return smf.gee(formula, "id", data.dropna(), family=BINOMIAL, cov_struct=exchangeable).fit().bse


@timed
def statsmodels_mice(data):
    # It cannot take a categorical column, so it matches on the codes.
    coded = data.drop(columns="yc").assign(g=data.g.cat.codes.replace(-1, np.nan))
    formula = LOGISTIC.replace(" g ", " C(g) ")
    run = mice.MICE(formula, sm.GLM, mice.MICEData(coded), n_skip=SWEEPS - 1, init_kwds={"family": BINOMIAL})
    return run.fit(n_burnin=SWEEPS, n_imputations=IMPUTATIONS).bse


@timed
def scikit_learn(data):
    dummies = pd.get_dummies(data.g, drop_first=True, dtype=float).mask(data.g.isna()).add_prefix("g")
    numeric = data.drop(columns=["yc", "g"]).join(dummies)
    for seed in range(IMPUTATIONS):
        imputer = IterativeImputer(
            sample_posterior=True, max_iter=SWEEPS, skip_complete=True, random_state=seed
        )
        completed = pd.DataFrame(imputer.fit_transform(numeric), columns=numeric.columns)
        smf.glm(LOGISTIC.replace(" g ", " gb + gc + gd "), completed, family=BINOMIAL).fit().cov_params()


def _design(terms, data):
    return np.nan_to_num(patsy.dmatrix(terms, data.fillna({"x1": 0, "x2": 0, "b": 0, "g": "a"})))


def _solve(equations, start):
    estimator = MEstimator(equations, init=start)
    estimator.estimate()
    return estimator.variance


@timed
def delicatessen_ipw(data):
    X, W, y = _design(TERMS, data), _design(OBSERVED, data), data.y.to_numpy()
    complete = data.notna().all(axis=1).to_numpy()

    def equations(theta):
        alpha, beta = np.split(theta, [W.shape[1]])
        pi = expit(W @ alpha)
        return np.vstack([W.T * (complete - pi), X.T * (complete / pi * (y - expit(X @ beta)))])

    return _solve(equations, np.zeros(W.shape[1] + X.shape[1]))


@timed
def delicatessen_dr(data):
    """x1 alone is incomplete. Its working model is normal, and integrated on five points."""
    W, y = _design(f"{OBSERVED} + x2 + b + g", data), data.y.to_numpy()
    at_zero, at_one = (_design(TERMS, data.assign(x1=value)) for value in (0.0, 1.0))
    slope, seen, x = at_one - at_zero, data.x1.notna().to_numpy(), data.x1.fillna(0).to_numpy()
    points, masses = np.polynomial.hermite_e.hermegauss(5)

    def score(beta, values):
        X = at_zero + slope * values[:, None]
        return X.T * (y - expit(X @ beta))

    def equations(theta):
        alpha, gamma, log_sd, beta = np.split(theta, np.cumsum([W.shape[1], W.shape[1], 1]))
        pi, mean, sd = expit(W @ alpha), W @ gamma, np.exp(log_sd)
        expected = sum(
            m * score(beta, mean + sd * p) for p, m in zip(points, masses / masses.sum(), strict=True)
        )
        target = seen / pi * score(beta, x) + (1 - seen / pi) * expected
        return np.vstack(
            [W.T * (seen - pi), W.T * (seen * (x - mean)), seen * ((x - mean) ** 2 - sd**2), target]
        )

    return _solve(equations, np.zeros(2 * W.shape[1] + 1 + at_zero.shape[1]))


def in_r(job):
    """Return a function that runs `job` of peers.R, which times itself."""

    def seconds(data, formula=LOGISTIC):
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(path := Path(folder, "data.csv"), index=False)
            command = ["Rscript", Path(__file__).with_name("peers.R"), job, formula, path]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            done = subprocess.run(command, check=True, capture_output=True, env=one_thread)
            return float(done.stdout.split()[-1])

    return seconds


def r_call(package, call, data):
    """The least of two runs of an R `call` on the frame d."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "data.csv"), index=False)
        read = f"d <- read.csv('{path.as_posix()}', na.strings = '', stringsAsFactors = TRUE)"
        seconds = f"cat(max(min(replicate(2, sum(system.time({call})[1:2]))), 0.001))"
        code = f"suppressMessages(library({package})); {read}; {seconds}"
        return float(subprocess.check_output(["Rscript", "-e", code], text=True))
