"""Maximising a selection model's likelihood, which may have several peaks or none."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from smmissing.errors import IdentificationError
from smmissing.joint.likelihood.maximum import Peak, climb
from smmissing.joint.likelihood.model import JointModel
from smmissing.joint.likelihood.undetermined import UndeterminedError

_START, _MOST_STARTS = 1.5, 8  # log odds per standard deviation
#: Half the 95% point of chi-square: a peak this close to the highest is not rejected.
_RIVAL, _TIE = 1.92, 0.01
_OUTSIDE = 2.5  # standard errors


class Rival(NamedTuple):
    """A point far from the highest peak that is nearly as likely."""

    theta: np.ndarray
    llf: float


@dataclass(frozen=True, eq=False)
class Search:
    """The highest peak, the log-likelihood without the selection slopes, and any rival."""

    peak: Peak
    null_llf: float | None = None
    rival: Rival | None = None


def _at_random(model: JointModel) -> tuple[np.ndarray, float]:
    """Fit the model with its free selection slopes at zero. Return that point, and its log-likelihood."""
    null = model
    for selection in model.selections:
        columns = np.flatnonzero(selection.estimated(model.sequential))
        null = null.holding(selection.position, dict.fromkeys(columns.tolist(), 0.0))
    peak = climb(null)
    return np.concatenate(model.adopt(null, peak.theta)), peak.llf


def _starts(model: JointModel, origin: np.ndarray) -> list[np.ndarray]:
    """Return `origin`, and starts at which each model's high, or low, values are the unseen ones."""
    moves = []
    for selection in model.selections:
        free, estimated = (
            model.sequential.factors[selection.position].regression.free,
            selection.estimated(model.sequential),
        )
        columns = estimated & selection.own if (estimated & selection.own).any() else estimated
        for column in np.flatnonzero(columns[free])[:2]:
            moves.append(np.eye(1, len(origin), model.spans[selection.position].start + column)[0])
    # Opposite corners come together, in case not all can be tried.
    corners = islice(product((1, -1), repeat=len(moves) - 1), _MOST_STARTS // 2)
    shifts = [np.array([*signs, 1]) @ np.array(moves) * _START for signs in corners]
    return [origin, *(origin + sign * shift for shift in shifts for sign in (1, -1))]


def search(model: JointModel) -> Search:
    """Climb from several starts if any selection slope is to be estimated, and else from one."""
    if not len(model.selection_slopes):
        return Search(climb(model))
    origin, null_llf = _at_random(model)
    peaks, failures = [], []
    for start in _starts(model, origin):
        try:
            peaks.append(climb(model.at(start)))
        except UndeterminedError as failure:
            failures.append(failure)
    peaks.sort(key=lambda peak: -peak.llf)
    failures.sort(key=lambda failure: -np.nan_to_num(failure.llf, nan=-np.inf))
    if not peaks or (failures and failures[0].llf > peaks[0].llf + _TIE):
        level = [failure for failure in failures if failure.llf > failures[0].llf - 1e-6]
        raise min(level or failures, key=lambda failure: failure.is_rising)
    best, *others = peaks
    distances = [np.abs(peak.theta - best.theta) / np.sqrt(np.diag(best.cov)) for peak in others]
    rivals = [Rival(p.theta, p.llf) for p, far in zip(others, distances, strict=True) if far.max() > 1]
    if rivals and rivals[0].llf > best.llf - _TIE:
        raise IdentificationError(
            "The likelihood has two equal peaks with different selection coefficients, and the data cannot "
            "choose between them. Fix a coefficient with fixed=, or give it a prior under method='bayes'."
        )
    # A shoulder misleads as much as a second peak, and missing at random is where one usually lies.
    span, rows = model.spans[model.position], model.coefficients.matrix
    errors = np.sqrt(np.sum(rows @ best.cov[span, span] * rows, axis=1))
    if (np.abs(rows @ (origin - best.theta)[span]) > _OUTSIDE * errors).any():
        rivals.append(Rival(origin, null_llf))
    return Search(best, null_llf, next((rival for rival in rivals if rival.llf > best.llf - _RIVAL), None))
