"""Bias and coverage of default imputation on each covariate shape.

python -m tests.validation.shape_study bias
python -m tests.validation.shape_study coverage --jobs 2 [--only "two modes"]
"""

import argparse
import warnings

import numpy as np
from joblib import Parallel, delayed

import smmissing as smm
from tests.validation.shapes import SHAPES

LARGE, REFERENCE, SMALL = 40_000, 1000, 500


def bias(name):
    """The worst coefficient's gap from the full-data fit, in full-data standard errors at n = 1,000."""
    shape = SHAPES[name]
    full, data = shape.sample(LARGE, seed=2027)
    target = smm.glm(shape.formula, full).fit(method="cc")
    unit = target.bse * np.sqrt(LARGE / REFERENCE)
    model = smm.glm(shape.formula, data)
    imputed = model.fit(rng=0)
    gaps = [((fit.params - target.params).abs() / unit).max() for fit in (model.fit(method="cc"), imputed)]
    return f"{gaps[0]:.1f} | {gaps[1]:.2f} | {imputed.description.helpers['Model for x']}"


def one_repeat(name, seed):
    shape = SHAPES[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = smm.glm(shape.formula, shape.sample(SMALL, seed)[1]).fit(rng=seed)
    low, high = result.conf_int().to_numpy().T
    covers = (low < shape.coefficients) & (high > shape.coefficients)
    return (
        result.params.to_numpy() - shape.coefficients,
        result.bse,
        covers,
        np.full(len(low), len(caught) > 0),
    )


def coverage(name, repeats, jobs):
    """Each coefficient's coverage, bias in true standard errors, and reported over true standard error."""
    runs = Parallel(jobs)(delayed(one_repeat)(name, 10_000 + k) for k in range(repeats))
    error, reported, covers, warned = np.array(runs, dtype=float).transpose(1, 0, 2)
    spread = error.std(axis=0, ddof=1)
    columns = (
        100 * covers.mean(axis=0),
        error.mean(axis=0) / spread,
        np.sqrt((reported**2).mean(axis=0)) / spread,
    )
    cells = [
        ", ".join(f"{value:.{digits}f}" for value in values)
        for values, digits in zip(columns, (1, 2, 2), strict=True)
    ]
    return " | ".join([*cells, f"{warned[:, 0].sum():.0f} warned"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["bias", "coverage"])
    parser.add_argument(
        "--only", nargs="*", default=[""], help="beginnings of the names of the shapes to run"
    )
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    for name in dict.fromkeys(name for part in arguments.only for name in SHAPES if name.startswith(part)):
        line = bias(name) if arguments.study == "bias" else coverage(name, arguments.repeats, arguments.jobs)
        print(f"| {name} | {line} |", flush=True)


if __name__ == "__main__":
    main()
