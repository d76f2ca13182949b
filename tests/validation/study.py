"""Run the validation study: ``python -m tests.validation.study --help``.

A repeat's data depend only on its design, size and number. So methods share their data sets, and the
figures do not depend on the workers or on which cells are run.
"""

import argparse
import time
import zlib
from collections import Counter
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from .cells import CELLS, DESIGNS

RESULTS = Path(__file__).with_name("results.csv")
REPEATS, BATCH = 1000, 250


class Sample(NamedTuple):
    full: pd.DataFrame
    observed: pd.DataFrame
    seed: int


@lru_cache(REPEATS)
def draw_sample(design, n, repeat):
    rng = np.random.default_rng([zlib.crc32(design.encode()), n, repeat])
    return Sample(*DESIGNS[design].draw(rng, n), seed=repeat)


def _run_batch(name, repeats):
    cell = CELLS[name]
    return cell.fit_batch(cell.design, [draw_sample(cell.design.name, cell.n, repeat) for repeat in repeats])


def run_cell(name, repeats, workers=1):
    """Return one row for each coefficient, from the fits that returned; the others are counted."""
    batches = [range(repeats)[start : start + BATCH] for start in range(0, repeats, BATCH)]
    outcomes = [
        o for batch in Parallel(workers)(delayed(_run_batch)(name, b) for b in batches) for o in batch
    ]
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    if errors.total() == repeats:
        raise RuntimeError(f"Every fit of {name} raised: {dict(errors)}")
    truth = pd.Series(CELLS[name].design.truth)
    estimate, se, lower, upper = np.moveaxis([o.values for o in outcomes if not o.error], 2, 0)
    columns = {
        "cell": name,
        "term": truth.index,
        "repeats": repeats,
        "raised": errors.total(),
        "warned": sum(outcome.warned for outcome in outcomes),
        "true_se": estimate.std(axis=0, ddof=1),
        "bias": (estimate.mean(axis=0) - truth.values) / estimate.std(axis=0, ddof=1),
        "se_ratio": np.sqrt((se**2).mean(axis=0)) / estimate.std(axis=0, ddof=1),
        "coverage": 100 * ((lower <= truth.values) & (truth.values <= upper)).mean(axis=0),
        "errors": "; ".join(f"{count} {error}" for error, count in errors.items()),
    }
    return pd.DataFrame(columns)


def save(rows, path):
    """Replace one cell's rows in the file, which keeps the order of the plan."""
    tables = dict(list(pd.read_csv(path).groupby("cell"))) if path.exists() else {}
    tables[rows.cell[0]] = rows
    pd.concat(tables[name] for name in CELLS if name in tables).to_csv(path, index=False, float_format="%.4g")


def main():
    parser = argparse.ArgumentParser(description="Run the cells that the results file lacks.")
    parser.add_argument("cells", nargs="*", default=["*"], help="patterns of design/n/method, such as '*/mi'")
    parser.add_argument("--redo", action="store_true", help="also run cells that the file already has")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    done = set(pd.read_csv(options.results).cell) if options.results.exists() and not options.redo else set()
    if unknown := [p for p in options.cells if not any(fnmatch(name, p) for name in CELLS)]:
        parser.error(f"no cell matches {unknown}")
    noise = options.repeats**-0.5
    print(
        f"Monte Carlo errors: bias {noise:.3f}, ratio {noise / 2**0.5:.3f}, coverage {noise * 475**0.5:.2f}"
    )
    for name in dict.fromkeys(n for p in options.cells for n in CELLS if fnmatch(n, p) and n not in done):
        start = time.process_time()
        rows = run_cell(name, options.repeats, options.workers)
        save(rows, options.results)
        print(
            f"{name:40} {CELLS[name].expected:10} bias {max(rows.bias, key=abs):5.2f}",
            f"ratio {rows.se_ratio.min():.2f}-{rows.se_ratio.max():.2f}",
            f"coverage {rows.coverage.min():.1f}-{rows.coverage.max():.1f}",
            f"warned {rows.warned[0]} raised {rows.errors[0] or 0} ({time.process_time() - start:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
