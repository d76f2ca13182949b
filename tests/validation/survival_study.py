"""Bias and coverage of Cox models with incomplete data, against the fit to a very large full sample.

python tests/validation/survival_study.py ROWS REPEATS METHODS [DESIGN ...]
python tests/validation/survival_study.py 600 400 mi,ipw,dr product skewed crossing
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import smmissing as smm


def _covariates(n: int, rng: np.random.Generator) -> pd.DataFrame:
    z = rng.normal(size=n)
    return pd.DataFrame({"z": z, "x": 0.5 * z + 0.87 * rng.normal(size=n), "arm": rng.integers(2, size=n)})


def _censor(data: pd.DataFrame, times: np.ndarray, rng: np.random.Generator, rate: Any = 0.3) -> pd.DataFrame:
    ends = np.minimum(rng.exponential(size=len(data)) / rate, 2.0)
    return data.assign(time=np.minimum(times, ends), event=1.0 * (times <= ends))


def _weibull(data: pd.DataFrame, eta: Any, rng: np.random.Generator, rate: Any = 0.3) -> pd.DataFrame:
    return _censor(data, (rng.exponential(size=len(data)) * np.exp(0.5 - eta)) ** 0.8, rng, rate)


def product(n: int, rng: np.random.Generator) -> pd.DataFrame:
    data = _covariates(n, rng)
    return _weibull(data, data.x + 0.5 * data.z + 0.5 * data.x * data.z, rng)


def skewed(n: int, rng: np.random.Generator) -> pd.DataFrame:
    data = _covariates(n, rng).assign(x=lambda d: np.exp(0.6 * d.x))
    return _weibull(data, 0.7 * (data.x - 1) + 0.5 * data.z, rng)


def crossing(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """The log hazard ratio of x is 1.2 until time 0.5, and -0.3 afterwards."""
    data = _covariates(n, rng)
    early, late = (rng.exponential(size=n) * np.exp(0.5 - b * data.x - 0.5 * data.z) for b in (1.2, -0.3))
    return _censor(data, np.where(early < 0.5, early, 0.5 + late), rng)


def censored_by_x(n: int, rng: np.random.Generator) -> pd.DataFrame:
    data = _covariates(n, rng)
    return _weibull(data, data.x + 0.5 * data.z, rng, 0.5 * np.exp(data.x))


def competing(n: int, rng: np.random.Generator) -> pd.DataFrame:
    data = _covariates(n, rng)
    first, second = rng.exponential(size=(2, n)) * np.exp([0.7 - 0.7 * data.x - 0.5 * data.z, 0.7 + data.x])
    data = _censor(data, np.minimum(first, second), rng)
    return data.assign(event=data.event * (1 + (second < first)))


def late_entry(n: int, rng: np.random.Generator) -> pd.DataFrame:
    data = _covariates(4 * n, rng).assign(entry=rng.uniform(0, 1.5, 4 * n))
    return _weibull(data, data.x + 0.5 * data.z, rng).query("time > entry").head(n)


def groups(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Two groups whose curves cross."""
    data = _covariates(n, rng).assign(x=lambda d: 1.0 * (d.x > 0))
    return _censor(data, (rng.exponential(size=n) * np.exp(-0.5 * data.z)) ** np.where(data.x, 2, 0.5), rng)


def visits(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """A fixed x, and a marker z that follows it and is measured four times."""
    data, parts = _covariates(n, rng).assign(id=np.arange(n)), []
    for start in np.arange(0, 2, 0.5):
        wait = rng.exponential(size=len(data)) * np.exp(0.5 - 0.7 * data.x - 0.5 * data.z)
        parts.append(data.assign(entry=start, time=start + np.minimum(wait, 0.5), event=1.0 * (wait < 0.5)))
        data = data[wait >= 0.5].assign(z=lambda d: 0.5 * d.z + 0.5 * d.x + 0.7 * rng.normal(size=len(d)))
    return pd.concat(parts, ignore_index=True)


def remove(data: pd.DataFrame, columns: tuple[str, ...], rng: np.random.Generator) -> pd.DataFrame:
    """Remove about 35% of each column, by the outcome and z. A subject loses x on all rows."""
    subject = data.groupby(data.get("id", data.index))
    has_event, z, end = (
        subject.event.transform("max") == 1,
        subject.z.transform("first"),
        subject.time.transform("max"),
    )
    chances = {"x": expit(-0.9 + has_event + 0.5 * z - 0.4 * end), "event": expit(-1.3 + 0.5 * z + 0.4 * end)}
    lost = {name: rng.random(len(data))[subject.ngroup()] < chances[name] for name in columns}
    return data.assign(**{name: data[name].mask(rows) for name, rows in lost.items()})


class Design(NamedTuple):
    make: Callable[[int, np.random.Generator], pd.DataFrame]
    formula: str = "Surv(time, event) ~ x + z"
    options: dict[str, Any] = {}  # noqa: RUF012
    model: Callable[..., Any] = smm.cox
    incomplete: tuple[str, ...] = ("x",)


DESIGNS = {
    "product": Design(product, "Surv(time, event) ~ x * z"),
    "skewed": Design(skewed),
    "crossing": Design(crossing),
    "censoring": Design(censored_by_x),
    "competing": Design(competing, options={"cause": 1}),
    "fine-gray": Design(competing, options={"cause": 1, "subdistribution": True}),
    "cause": Design(competing, options={"cause": 1}, incomplete=("event",)),
    "event": Design(product, "Surv(time, event) ~ x * z", incomplete=("event",)),
    "entry": Design(late_entry, "Surv(entry, time, event) ~ x + z"),
    "visits": Design(visits, "Surv(entry, time, event) ~ x + z", {"groups": "id"}),
    "stratum": Design(groups, "Surv(time, event) ~ z + strata(x)"),
    "curves": Design(groups, "Surv(time, event) ~ x", {"horizon": 1.5, "auxiliary": "z"}, smm.kaplan_meier),
    "weibull": Design(crossing, model=smm.aft),
}


def summarise(result: Any) -> pd.DataFrame:
    """Return the coefficients, and the chance of the event by time 1 if every subject had x = 1."""
    at = None if result.description.title == "Kaplan-Meier" else {"x": 1}
    return pd.concat(
        [result.to_frame(), result.cumulative_incidence(1.0, at).tail(1).set_axis(["incidence"])]
    )


def study(name: str, rows: int, repeats: int, methods: list[str]) -> None:
    design, rng = DESIGNS[name], np.random.default_rng(rows)

    def model(data: pd.DataFrame) -> Any:
        return design.model(design.formula, data, **design.options)

    truth = summarise(model(design.make(100_000 * (1 + 2 * (repeats > 50)), rng)).fit("cc")).estimate
    full = [design.make(rows, rng) for _ in range(repeats)]
    holed = [remove(data, design.incomplete, rng) for data in full]
    complete = pd.concat([summarise(model(data).fit("cc")) for data in full])
    for method in methods:
        started, tables = time.process_time(), []
        for seed, data in enumerate(holed):
            tables.append(
                summarise(model(data).fit(method, **({"m": 10, "rng": seed} if method == "mi" else {})))
            )
        found = pd.concat(tables)
        target, error = truth[found.index], found.estimate - complete.estimate
        covers = (
            ((found.conf_low <= target) & (target <= found.conf_high)).groupby(level=0, sort=False).mean()
        )
        bias = error.groupby(level=0).mean() / found.std_error.groupby(level=0).mean()
        cells = "; ".join(f"{term} {bias[term]:+.2f} {share:.1%}" for term, share in covers.items())
        print(f"{name:10}{method:4}{cells}  ({(time.process_time() - started) / repeats:.2f} s)", flush=True)


if __name__ == "__main__":
    print("Bias against the same sample's full data, in standard errors; and coverage of 95% intervals")
    for chosen in sys.argv[4:] or DESIGNS:
        study(chosen, int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split(","))
