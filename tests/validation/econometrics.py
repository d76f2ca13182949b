"""Bias and coverage of the econometric models, with values missing at random given the outcome.

python -m tests.validation.econometrics REPEATS [METHOD] [STUDY ...]
"""

from __future__ import annotations

import sys

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import smmissing as smm

PANEL = {"panel": ("unit", "time"), "groups": "unit"}


def _remove(data: pd.DataFrame, name: str, rng: np.random.Generator) -> pd.DataFrame:
    chance = expit(-1 + 0.7 * (data.y - data.y.mean()) / data.y.std())
    return data.assign(**{name: data[name].mask(rng.random(len(data)) < chance)})


def _units(count: int, periods: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    unit, time = np.divmod(np.arange(count * periods), periods)
    effect = rng.normal(size=count)[unit]
    return pd.DataFrame({"unit": unit, "time": time, "x": effect + rng.normal(size=len(unit))}), effect


def three_periods(rng):
    data, effect = _units(200, 3, rng)
    data["y"] = data.x - 2 * effect + 0.5 * effect**2 + 0.2 * data.time + rng.normal(size=len(data))
    return smm.ols("y ~ x | unit + time", _remove(data, "x", rng), groups="unit"), "x", 1.0


def event_study(rng):
    data, effect = _units(100, 6, rng)
    data["start"] = np.where(effect + rng.normal(size=100)[data.unit] > 0, 2 + data.unit % 3, np.nan)
    since = data.time - data.start
    data["x"] += 0.5 * (since >= 0)
    data["y"] = (since + 1).clip(0, 3).fillna(0) / 2 + data.x - 2 * effect + rng.normal(size=len(data))
    term = "event_time(start, first=-3, last=2)"
    return smm.ols(f"y ~ {term} + x | unit + time", _remove(data, "x", rng), **PANEL), f"{term}[T.1]", 1.0


def lags(rng):
    data, effect = _units(120, 5, rng)
    shocks = rng.normal(size=(120, 12))
    for time in range(1, 12):
        shocks[:, time] += 0.6 * shocks[:, time - 1]
    data["x"], last = effect + shocks[:, -5:].ravel(), effect + shocks[:, -6:-1].ravel()
    data["y"] = data.x + 0.5 * last - 2 * effect + rng.normal(size=len(data))
    return smm.ols("y ~ x + lag(x) | unit", _remove(data, "x", rng), **PANEL), "lag(x)", 0.5


def instrument(rng):
    w, z, shock, error = rng.normal(size=(4, 600))
    d = 0.7 * z + 0.3 * w + shock
    data = pd.DataFrame({"y": d + 0.5 * w + 0.8 * shock + error, "d": d, "w": w, "z": z})
    return smm.iv("y ~ w + [d ~ z]", _remove(data, "d", rng)), "d", 1.0


def quantile(rng):
    x = rng.uniform(0, 4, 600)
    data = pd.DataFrame({"x": x, "y": x + (0.5 + 0.4 * x) * rng.normal(size=600)})
    return smm.quantreg("y ~ x", _remove(data, "x", rng), q=0.75), "x", 1 + 0.4 * ndtri(0.75)


def main(repeats: str, method: str = "mi", *names: str) -> None:
    for study in (three_periods, event_study, lags, instrument, quantile):
        if study.__name__ not in (names or [study.__name__]):
            continue
        rows = []
        for seed in range(int(repeats)):
            model, name, truth = study(np.random.default_rng(seed))
            row = model.fit(method, **({"m": 10, "rng": seed} if method == "mi" else {})).to_frame().loc[name]
            rows.append([row.estimate - truth, row.std_error, row.conf_low < truth < row.conf_high])
        errors, reported, covered = np.array(rows).T
        print(
            f"{study.__name__:14} bias {errors.mean():+.3f}  sd {errors.std(ddof=1):.3f}  "
            f"mean SE {reported.mean():.3f}  coverage {covered.mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
