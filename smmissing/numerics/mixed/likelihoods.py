"""Log-likelihoods with the random effects integrated out, and their exact gradients.

Each level's covariance is ``root @ root.T``. The lower triangles of the roots are free parameters of either
sign, so that a variance of zero is an ordinary maximum (Pinheiro and Bates 1996).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from smmissing.numerics.families import Family
from smmissing.numerics.mixed.elimination import CrossedSystem, Level, NestedSystem, Solved, are_nested

QUADRATURE_NODES = 21
_NODES, _NODE_WEIGHTS = roots_hermitenorm(QUADRATURE_NODES)
_LOG_WEIGHTS = np.log(_NODE_WEIGHTS / _NODE_WEIGHTS.sum()) + _NODES**2 / 2


class Roots:
    """Goes between a vector of parameters and the levels' triangular roots."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self._masks = [np.tri(len(level.columns), dtype=bool) for level in levels]
        self._ends = np.cumsum([mask.sum() for mask in self._masks])
        self.size = int(self._ends[-1])

    def unpack(self, theta: np.ndarray) -> list[np.ndarray]:
        roots = [np.zeros(mask.shape) for mask in self._masks]
        for root, mask, own in zip(roots, self._masks, np.split(theta, self._ends[:-1]), strict=True):
            root[mask] = own
        return roots

    def pack(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([each[mask] for each, mask in zip(matrices, self._masks, strict=True)])

    @property
    def start(self) -> np.ndarray:
        return self.pack([0.6 * np.eye(len(mask)) for mask in self._masks])


class Profile(NamedTuple):
    """The linear model at given roots. `unscaled` times `scale` is the covariance of `beta`."""

    value: float
    gradient: np.ndarray
    beta: np.ndarray
    unscaled: np.ndarray
    scale: float
    solved: list[Solved]


class Restricted:
    """The linear model's REML criterion, profiled over the error variance (Patterson and Thompson 1971)."""

    def __init__(self, X: np.ndarray, y: np.ndarray, levels: Sequence[Level]) -> None:
        columns, self.roots, self.df = np.vstack([X.T, y]), Roots(levels), len(y) - X.shape[1]
        is_nested = are_nested([level.codes for level in levels])
        self.system = NestedSystem(levels, columns, 1.0) if is_nested else CrossedSystem(levels, columns)

    def profile(self, theta: np.ndarray) -> Profile:
        roots = self.roots.unpack(theta)
        log_determinant, gram, solve = self.system.eliminate(roots)
        unscaled = np.linalg.inv(gram[:-1, :-1])
        residual = np.r_[-unscaled @ gram[:-1, -1], 1.0]
        scale, solved = residual @ gram @ residual / self.df, solve()
        log_determinant += np.linalg.slogdet(gram[:-1, :-1])[1]
        in_gram = np.outer(residual, residual) / scale
        in_gram[:-1, :-1] += unscaled
        gradients = [
            (np.tensordot(in_gram @ each.scores, each.scores, ((1, 2), (1, 2))) - each.trace) @ root
            for each, root in zip(solved, roots, strict=True)
        ]
        value = -(log_determinant + self.df * (1 + np.log(2 * np.pi * scale))) / 2
        return Profile(value, self.roots.pack(gradients), -residual[:-1], unscaled, scale, solved)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        return self.profile(theta)[:2]


class Modes(NamedTuple):
    """The effects' conditional modes, with each row's linear predictor and its derivatives there."""

    value: float
    eta: np.ndarray
    score: np.ndarray
    weights: np.ndarray
    log_determinant: float
    solved: list[Solved]


class Integrated:
    """A generalized model's likelihood in the coefficients and then the roots, for nested levels.

    One effect is integrated by adaptive quadrature (Liu and Pierce 1994), several by Laplace's method.
    """

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        offset: np.ndarray | float,
        family: Family,
        levels: Sequence[Level],
    ) -> None:
        self.X, self.y, self.offset, self.family, self.levels = X, y, offset, family, levels
        self.roots, self._last = Roots(levels), np.zeros(len(y))
        self._constant = float(np.sum(family.constant(y)))

    def _on_rows(self, solved: Sequence[Solved]) -> np.ndarray:
        pairs = zip(self.levels, solved, strict=True)
        return np.sum([level.on_rows(each.effects[:, 0]) for level, each in pairs], axis=0)

    def modes(self, params: np.ndarray) -> Modes:
        """Penalised iteratively reweighted least squares, from the modes that were last found."""
        fixed = self.X @ params[: -self.roots.size] + self.offset
        roots, point = self.roots.unpack(params[-self.roots.size :]), self._last
        # The effects' sum on each row, and a vector whose product with that is their penalty.
        best, value = np.zeros((2, len(fixed))), self.family.kernel(self.y, fixed).sum()
        for _ in range(100):
            score, weights = self.family.derivatives(self.y, fixed + point)
            weights = np.maximum(weights, 1e-12)
            working = point + score / weights
            elimination = NestedSystem(self.levels, working[None], weights).eliminate(roots)
            solved = elimination.solve()
            total = self._on_rows(solved)
            if np.abs(total - point).max() < 1e-9:
                self._last = total
                value = self.family.kernel(self.y, fixed + total).sum()
                value -= sum((each.effects * each.scores).sum() for each in solved) / 2
                return Modes(value, fixed + total, score, weights, elimination.log_determinant, solved)
            trial = np.array([total, weights * (working - total)])
            if not np.isfinite(trial).all() and point is not self._last:
                break
            for _ in range(30):
                reached = self.family.kernel(self.y, fixed + trial[0]).sum() - trial[0] @ trial[1] / 2
                if reached >= value - 1e-9 * abs(value):
                    best, value = trial, reached
                    break
                trial = (trial + best) / 2
            point = best[0]
        return Modes(-np.inf, fixed, score, weights, 0.0, solved)

    def __call__(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        modes = self.modes(params)
        if not np.isfinite(modes.value):
            return -np.inf, np.zeros(len(params))
        ahead, behind = (self.family.curvature(self.y, modes.eta + step) for step in (1e-4, -1e-4))
        rule = self._quadrature if self.roots.size == 1 else self._laplace
        value, in_eta, in_roots = rule(params[-self.roots.size :], modes, (ahead - behind) / 2e-4)
        return value + self._constant, np.r_[in_eta @ self.X, in_roots]

    def _laplace(
        self, theta: np.ndarray, modes: Modes, bend: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        roots, cov = self.roots.unpack(theta), modes.solved[0].cov
        assert cov is not None
        Z = np.vstack([level.columns for level in self.levels])
        pull = -np.einsum("ai,abi,bi->i", Z, cov[..., self.levels[0].codes], Z) * bend / 2
        # The log determinant moves with the modes, which move with the parameters.
        moved = (
            NestedSystem(self.levels, (pull / modes.weights)[None], modes.weights).eliminate(roots).solve()
        )
        gradients = []
        for own, other, root in zip(modes.solved, moved, roots, strict=True):
            score, cross = own.scores[:, 0], own.scores[:, 0] @ other.scores[:, 0].T
            gradients.append((score @ score.T + cross + cross.T - own.trace) @ root)
        in_eta = modes.score + pull - modes.weights * self._on_rows(moved)
        return modes.value - modes.log_determinant / 2, in_eta, self.roots.pack(gradients)

    def _quadrature(
        self, theta: np.ndarray, modes: Modes, bend: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        (sd,), codes, (z,) = theta, self.levels[0].codes, self.levels[0].columns
        slope, precision = modes.solved[0].scores[0, 0], np.bincount(codes, z * z * modes.weights)
        mode, width = sd * slope, (1 + sd**2 * precision) ** -0.5
        points, step = mode + width * _NODES[:, None], sd * z * width[codes]
        logs, slopes, scores = np.empty(points.shape), np.empty(points.shape), []
        for k, node in enumerate(_NODES):
            eta = modes.eta + node * step
            scores.append(self.family.score(self.y, eta))
            logs[k], slopes[k] = (
                np.bincount(codes, self.family.kernel(self.y, eta)),
                np.bincount(codes, z * scores[k]),
            )
        logs += _LOG_WEIGHTS[:, None] - points**2 / 2
        shares = np.exp(logs - logs.max(axis=0))
        value = (logs.max(axis=0) + np.log(width * shares.sum(axis=0))).sum()
        shares /= shares.sum(axis=0)
        # The nodes move with the mode and the width, which matters where the rule is not exact.
        drift = shares * (sd * slopes - points)
        in_precision = -(1 + width * (_NODES @ drift)) * width**2 / 2
        pull = in_precision[codes] * (sd * z) ** 2 * bend
        along = np.bincount(codes, z * pull)
        in_mode = (drift.sum(axis=0) + sd * along) * width**2
        in_eta = sum(share[codes] * score for share, score in zip(shares, scores, strict=True))
        in_sd = (shares * slopes * points).sum() + 2 * sd * in_precision @ precision + along @ mode
        in_sd += in_mode @ (slope - sd * mode * precision)
        return value, in_eta + pull - sd * z * modes.weights * in_mode[codes], np.array([in_sd])
