"""One of each kind of result, and what a user can see of it. This runs under version 0.3.0 too.

To write the files that the tests open, from a directory outside the repository:

    PYTHONPATH=<a checkout of commit 3f6df03> python fits.py old
    python fits.py new

Run the first on the oldest supported libraries, whose pickles the newer ones read.
The second is for a new format alone: files of earlier formats must stay as they are.
"""

import gzip
import json
import lzma
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import smmissing as smm

FILES = Path(__file__).parent / "files"
MI, BAYES = {"m": 3, "rng": 0}, {"draws": 100, "chains": 2, "rng": 0}
NAMED = {"x": smm.covariate("z", law="normal")}


def people(n=70):
    rng = np.random.default_rng(0)
    z, arm = rng.normal(size=n), rng.integers(2, size=n)
    x = 0.5 * z + rng.normal(size=n)
    y = 3 + 0.3 * x + 0.3 * z + 0.3 * arm + 0.5 * rng.normal(size=n)
    data = pd.DataFrame({"y": y, "x": x, "z": z, "arm": arm, "w": rng.uniform(1, 2, n)}).round(2)
    data = data.assign(
        sick=(y + rng.normal(size=n) > 3) * 1.0, g=rng.choice(["a", "b"], n), site=np.arange(n) % 14
    )
    data["whole"] = data.y
    for name in ("y", "x", "g", "sick"):
        data[name] = data[name].mask(rng.random(n) < 0.15)
    return data.set_axis(np.arange(n) * 2)


def visits(n=30):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": np.repeat(np.arange(n), 3), "visit": np.tile(np.arange(3), n)})
    data["arm"] = data.id % 2
    data["y"] = (
        6 + 0.4 * data.arm * data.visit + rng.normal(size=n)[data.id] + rng.normal(size=3 * n)
    ).round(2)
    data["y"] = data.y.where(np.cumprod(np.c_[np.ones(n), rng.random((n, 2)) < 0.75], axis=1).ravel() > 0)
    return data.drop(data.index[data.y.isna()][::2])


def every_kind():
    data, long, cut = people(), visits(), 0.2
    linear, logistic = smm.glm("y ~ x + z", data), smm.glm("sick ~ x + z", data, "binomial")
    layout = {"groups": "id", "time": "visit"}
    gee = smm.gee("y ~ arm * visit", long, **layout, cov_struct="exchangeable")
    mmrm, ate = smm.mmrm("y ~ arm * C(visit)", long, **layout), smm.ate("y ~ z", "arm ~ z", data, weights="w")
    heckman, mvn = smm.heckman("y ~ z", "~ z + w", data), smm.mvn(data, ["y", "x"])
    table = smm.table(data, ["sick", "g"])
    root = sm.families.Gamma(sm.families.links.InversePower())
    mean = smm.estimating_equations(np.subtract, data[["y"]], start={"mean": 0}, variables="y")
    kinds = {f"glm {m}": logistic.fit(m) for m in ("cc", "ipw", "dr", "ml", "mean")}
    kinds |= {f"gee {m}": gee.fit(m) for m in ("cc", "ipw", "dr")}
    kinds |= {
        "glm mi": logistic.fit("mi", **MI),
        "glm bayes": linear.fit("bayes", models=NAMED, **BAYES),
        "named ml": logistic.fit("ml", models=NAMED),
        "selection": smm.glm("y ~ z", data).fit("ml", selection={"y": "y + z"}, fixed={"y": {"y": 0.5}}),
        "arguments": smm.glm(
            f"y ~ bs(z, df=3) + I(x > {cut})", data, root, weights=data.w, groups="site"
        ).fit("cc"),
        "transformed": smm.glm("np.log(y) ~ center(z) + g", data).fit("mi", delta={"y": 0.3}, **MI),
        "shifted odds": smm.glm("sick ~ z", data, "binomial").fit("mi", delta={"sick": 1.0}, **MI),
        "bootstrap": linear.fit("ipw", cov_type="bootstrap", resamples=10, rng=0),
        "bootstrap mi": smm.glm("y ~ z", data).fit("mi", cov_type="bootstrap", resamples=10, rng=0),
        "equations": mean.fit("cc"),
        "gee mi": gee.fit("mi", **MI),
        "mmrm reml": mmrm.fit(),
        "mmrm mi": mmrm.fit("mi", **MI),
        "ate dr": ate.fit("dr"),
        "ate mi": ate.fit("mi", **MI),
        "heckman ml": heckman.fit(),
        "heckman twostep": heckman.fit("twostep"),
        "mvn ml": mvn.fit(),
        "mvn bayes": mvn.fit("bayes", **BAYES),
        "table ml": table.fit(),
        "table bayes": table.fit("bayes", **BAYES),
        "pmm": smm.impute(data[["y", "x", "g"]], **MI),
        "impute formula": smm.impute(data, "np.log(y) ~ z", **MI),
        "described": smm.describe(data),
        "bounds": smm.bounds("sick", data),
    }
    fits = kinds["pmm"].apply(lambda frame: sm.formula.ols("y ~ x", frame).fit())
    return kinds | {
        "pooled": smm.pool(fits),
        "pooled variances": smm.pool([fit.params for fit in fits], [fit.bse**2 for fit in fits]),
        "margins": kinds["glm cc"].get_margeff(),
        "margins mi": kinds["glm mi"].get_margeff(),
        "margins bayes": kinds["glm bayes"].get_margeff(),
        "tipping": smm.tipping_point(smm.glm("y ~ z", data), "z", "y", grid=[-1, 0, 1], **MI),
        "comparison": smm.compare([kinds["glm cc"], kinds["glm mi"]]),
    }


VIEWS = {
    "frame": lambda r: r.to_frame(),
    "predictions": lambda r: r.get_prediction().summary_frame(),
    "margins": lambda r: r.get_margeff().to_frame()[["estimate", "std_error"]],
    "completed": lambda r: getattr(r, "imputations", r).to_long(),
    "weights": lambda r: r.weights,
    "balance": lambda r: r.balance(),
    "response": lambda r: r.response_results.to_frame(),
    "draws": lambda r: r.draws,
    "replicates": lambda r: r.replicates,
    "covariates": lambda r: r.covariate_results["x"].to_frame(),
    "selection": lambda r: r.selection_params,
    "correlation": lambda r: r.working_correlation,
    "means": lambda r: r.means("arm"),
    "effects": lambda r: r.effects(),
    "ancillary": lambda r: r.ancillary(),
    "corr": lambda r: r.corr,
    "odds ratio": lambda r: r.odds_ratio(),
}


def numbers(table):
    """Return a table's cells as floats, with text as its code."""
    frame = pd.DataFrame(table)
    columns = [
        c if c.dtype.kind in "biuf" else pd.Series(pd.factorize(c, sort=True)[0]) for _, c in frame.items()
    ]
    return np.array([column.to_numpy(dtype=float) for column in columns])


def seen(result):
    """Return each of `VIEWS` that the result has."""
    found = {}
    for name, view in VIEWS.items():
        try:
            found[name] = numbers(view(result)).tolist()
        except (AttributeError, TypeError, KeyError):
            continue
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kinds = every_kind()
    if sys.argv[1] == "old":
        name = "0.3.0"
        (FILES / "0.3.0.pickle.xz").write_bytes(lzma.compress(pickle.dumps(kinds)))
        kinds["pmm"].to_long().to_csv(FILES / "0.3.0-long.csv", index=False)
    else:
        name = "format-1"
        kinds = {
            key: kinds[key] for key in ("glm ipw", "glm ml", "bootstrap mi", "mmrm mi", "mvn bayes", "pmm")
        }
        for key, result in kinds.items():
            result.save(FILES / f"{name} {key}.smm".replace(" ", "-"))
        kinds = {key: pickle.loads(pickle.dumps(result)) for key, result in kinds.items()}
    expected = {key: {**seen(result), "summary": str(result)} for key, result in kinds.items()}
    (FILES / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode(), mtime=0))
