"""Link functions, written in the linear predictor ``eta``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import special

Kernel = Callable[[Any], Any]

_ROOT_TWO_PI = float(np.sqrt(2 * np.pi))
# exp(300) can still be squared and summed without overflow.
LARGEST_EXPONENT = 300.0


@dataclass(frozen=True)
class Link:
    """A link ``eta = apply(mu)``, with its inverse and that inverse's derivatives in ``eta``.

    Links whose mean reaches 0 or 1 in floating point at moderate ``eta`` also give
    ``log_odds(eta)`` and ``log_odds_slopes(eta)`` (two derivatives), which stay accurate there.
    """

    name: str
    apply: Kernel = field(compare=False, repr=False)
    mean: Kernel = field(compare=False, repr=False)
    derivative: Kernel = field(compare=False, repr=False)
    second_derivative: Kernel = field(compare=False, repr=False)
    log_odds: Kernel | None = field(default=None, compare=False, repr=False)
    log_odds_slopes: Kernel | None = field(default=None, compare=False, repr=False)


def bounded_exp(x: Any) -> Any:
    """The exponential, capped so that a wild trial value cannot overflow."""
    return np.exp(np.minimum(x, LARGEST_EXPONENT))


def _power(coefficient: float, exponent: float, x: Any) -> Any:
    with np.errstate(all="ignore"):
        return coefficient * np.power(x, exponent)


def _logit_mean(eta: Any) -> Any:
    return 1 / (1 + bounded_exp(-eta))


def _logit_derivative(eta: Any) -> Any:
    odds = np.exp(-np.abs(eta))
    return odds / (1 + odds) ** 2


def _logit_second(eta: Any) -> Any:
    return -_logit_derivative(eta) * np.tanh(eta / 2)


def _probit_derivative(eta: Any) -> Any:
    return np.exp(-0.5 * eta * eta) / _ROOT_TWO_PI


def _probit_second(eta: Any) -> Any:
    return -eta * _probit_derivative(eta)


def _probit_log_odds(eta: Any) -> Any:
    tail = special.log_ndtr(-np.abs(eta))
    return np.sign(eta) * (np.log1p(-np.exp(tail)) - tail)


def _probit_log_odds_slopes(eta: Any) -> tuple[Any, Any]:
    below = 2 / _ROOT_TWO_PI / special.erfcx(-eta / np.sqrt(2))
    above = 2 / _ROOT_TWO_PI / special.erfcx(eta / np.sqrt(2))
    return below + above, (below + above) * (above - below - eta)


def _cloglog_apply(mu: Any) -> Any:
    return np.log(-np.log1p(-mu))


def _cloglog_mean(eta: Any) -> Any:
    return -np.expm1(-bounded_exp(eta))


def _cloglog_derivative(eta: Any) -> Any:
    return np.exp(eta - bounded_exp(eta))


def _cloglog_second(eta: Any) -> Any:
    return _cloglog_derivative(eta) * (1 - bounded_exp(eta))


def _cloglog_log_odds(eta: Any) -> Any:
    hazard = bounded_exp(eta)
    return hazard + eta + np.log(special.exprel(-hazard))


def _cloglog_log_odds_slopes(eta: Any) -> tuple[Any, Any]:
    hazard = bounded_exp(eta)
    slope = 1 / special.exprel(-hazard)
    return slope, slope * (1 - slope * np.exp(-hazard))


def _mirrored(sign: float, kernel: Kernel, eta: Any) -> Any:
    return sign * kernel(-eta)


def _loglog_apply(mu: Any) -> Any:
    return -np.log(-np.log(mu))


def _loglog_mean(eta: Any) -> Any:
    return np.exp(-bounded_exp(-eta))


def _loglog_log_odds_slopes(eta: Any) -> tuple[Any, Any]:
    first, second = _cloglog_log_odds_slopes(-eta)
    return first, -second


def _cauchy_apply(mu: Any) -> Any:
    return np.tan(np.pi * (mu - 0.5))


def _cauchy_mean(eta: Any) -> Any:
    return np.arctan2(1, -eta) / np.pi


def _cauchy_derivative(eta: Any) -> Any:
    return 1 / (np.pi * (1 + eta * eta))


def _cauchy_second(eta: Any) -> Any:
    return -2 * np.pi * eta * _cauchy_derivative(eta) ** 2


def _logc_apply(mu: Any) -> Any:
    return np.log1p(-mu)


def _logc_mean(eta: Any) -> Any:
    return 1 - bounded_exp(eta)


def _logc_derivative(eta: Any) -> Any:
    return -bounded_exp(eta)


def _negative_binomial_apply(alpha: float, mu: Any) -> Any:
    return -np.log1p(1 / (alpha * mu))


def _negative_binomial_mean(alpha: float, order: int, eta: Any) -> Any:
    with np.errstate(all="ignore"):
        mu = 1 / (alpha * np.expm1(-eta))
        slope = mu * (1 + alpha * mu)
        return (mu, slope, slope * (1 + 2 * alpha * mu))[order]


IDENTITY = Link("identity", np.asarray, np.asarray, np.ones_like, np.zeros_like)
LOG = Link("log", np.log, bounded_exp, bounded_exp, bounded_exp)
LOGIT = Link("logit", special.logit, _logit_mean, _logit_derivative, _logit_second)
PROBIT = Link(
    "probit",
    special.ndtri,
    special.ndtr,
    _probit_derivative,
    _probit_second,
    _probit_log_odds,
    _probit_log_odds_slopes,
)
CLOGLOG = Link(
    "cloglog",
    _cloglog_apply,
    _cloglog_mean,
    _cloglog_derivative,
    _cloglog_second,
    _cloglog_log_odds,
    _cloglog_log_odds_slopes,
)
LOGLOG = Link(
    "loglog",
    _loglog_apply,
    _loglog_mean,
    partial(_mirrored, 1.0, _cloglog_derivative),
    partial(_mirrored, -1.0, _cloglog_second),
    partial(_mirrored, -1.0, _cloglog_log_odds),
    _loglog_log_odds_slopes,
)
CAUCHY = Link("cauchy", _cauchy_apply, _cauchy_mean, _cauchy_derivative, _cauchy_second)
LOGC = Link("logc", _logc_apply, _logc_mean, _logc_derivative, _logc_derivative)


def power_link(power: float) -> Link:
    """The link ``eta = mu ** power``; a power of zero means the logarithm."""
    if power in (0, 1):
        return IDENTITY if power else LOG
    name = {-1.0: "inverse", -2.0: "inverse_squared", 0.5: "sqrt"}.get(power, f"power({power:g})")
    root = 1 / power
    return Link(
        name,
        partial(_power, 1.0, float(power)),
        partial(_power, 1.0, root),
        partial(_power, root, root - 1),
        partial(_power, root * (root - 1), root - 2),
    )


def resolve_link(link: Any) -> Link:
    """The record for one of statsmodels' link instances, or for a user's subclass of one."""
    # Exact class names, because statsmodels derives Probit, CLogLog and others from Logit.
    name = type(link).__name__.lower()
    if type(link).__module__.startswith("statsmodels."):
        for known in (IDENTITY, LOG, LOGIT, PROBIT, CLOGLOG, LOGLOG, CAUCHY, LOGC):
            if name == known.name:
                return known
        if hasattr(link, "power"):
            return power_link(link.power)
        if hasattr(link, "alpha"):
            means = [partial(_negative_binomial_mean, link.alpha, order) for order in range(3)]
            return Link(f"nbinom({link.alpha:g})", partial(_negative_binomial_apply, link.alpha), *means)
    return Link(type(link).__name__, link, link.inverse, link.inverse_deriv, link.inverse_deriv2)
