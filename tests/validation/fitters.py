"""Ways to fit a batch of data sets. Each returns one `Outcome` for every data set."""

import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

RANDOM = {"mi", "bayes", "hotdeck"}


@dataclass(frozen=True)
class Outcome:
    #: For each true coefficient: the estimate, its standard error and its 95% limits. None if the fit raised.
    values: np.ndarray | None
    error: str = ""
    warned: bool = False


def _attempt(fit, design):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = fit()
        except Exception as error:  # Any failure is a finding, to be counted.
            return Outcome(None, type(error).__name__)
    rows = result.params.index.get_indexer(list(design.truth))
    assert (rows >= 0).all(), f"{design.name} expects {list(design.truth)}, not {list(result.params.index)}"
    return Outcome(np.column_stack([result.params, result.bse, result.conf_int()])[rows], warned=bool(caught))


def ours(method, *, seeded=False, full=False, **options):
    """Our own `method`, on the incomplete data or on the `full` data."""

    def fit_batch(design, samples):
        def fit(sample):
            seed = {"rng": sample.seed} if seeded or method in RANDOM else {}
            return design.model(sample.full if full else sample.observed).fit(
                method=method, **options, **seed
            )

        return [_attempt(lambda sample=sample: fit(sample), design) for sample in samples]

    return fit_batch


def statsmodels_mice(design, samples):
    """Five imputations a sweep apart: with one incomplete variable, sweeps are independent."""
    import statsmodels.api as sm
    from statsmodels.imputation import mice

    def fit(sample):
        np.random.seed(sample.seed)
        imputer = mice.MICEData(sample.observed[["y", "x", "z", "b"]])
        formula = design.model(sample.full).formula
        result = mice.MICE(formula, sm.OLS, imputer, n_skip=0).fit(n_burnin=0, n_imputations=5)
        result.params = pd.Series(result.params, result.exog_names)
        return result

    return [_attempt(lambda sample=sample: fit(sample), design) for sample in samples]


def r_package(package):
    """R's mice or smcfcs, run by peers.R."""

    def fit_batch(design, samples):
        columns = ["y", "x", "z", "b"]
        stacked = pd.concat([s.observed[columns].assign(seed=s.seed) for s in samples])
        with tempfile.TemporaryDirectory() as folder:
            data, fits = Path(folder, "data.csv"), Path(folder, "fits.csv")
            stacked.to_csv(data, index=False)
            formula = design.model(samples[0].full).formula
            script = Path(__file__).with_name("peers.R")
            subprocess.run(["Rscript", script, package, formula, data, fits], check=True, capture_output=True)
            table = pd.read_csv(fits).replace("(Intercept)", "Intercept").set_index(["seed", "term"])
        return [Outcome(table.loc[s.seed].loc[list(design.truth)].to_numpy()) for s in samples]

    return fit_batch
