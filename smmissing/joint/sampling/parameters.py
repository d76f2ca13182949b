"""Drawing one factor's parameters, given completed data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import lapack

from smmissing.distributions.location import Location
from smmissing.distributions.regression import Observations, Prior
from smmissing.joint.sequential import Factor
from smmissing.numerics.scaling import gram

_MOST_LEAPS = 24
# Past a right angle, a draw is negatively correlated with the last. That offsets the drag of the imputed
# values, which were drawn under it (Adler 1981).
_OVERRELAXED = 2 * np.pi / 3


@dataclass
class Tuning:
    """How a factor's proposals are made. It changes only during warm-up.

    Attributes
    ----------
    root : ndarray
        A square root of the parameters' approximate posterior covariance.
    leaps : int
        Steps in a Hamiltonian trajectory.
    rounds : int
        Fresh proposals for the missing values per sweep.
    walks_always : bool
        Whether each is followed by a random-walk move, or only some.
    walk_size : float
    freshness : float
        The share of fresh proposals that are accepted.
    hindrance : float
        The log density that an imputed value loses when its predictors are redrawn, or 0 if unknown.
    """

    root: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    leaps: int = 1
    acceptance: float = 0.8
    rounds: int = 1
    walks_always: bool = True
    walk_size: float = 0.7
    freshness: float = 1.0
    hindrance: float = 0.0


def inverse_root(precision: np.ndarray) -> np.ndarray:
    """Return a triangular R with R R' the inverse of `precision`, damped until that is positive definite."""
    upper, failed = lapack.dpotrf(precision)
    damping = 1e-12
    while failed and damping < 1e6:
        upper, failed = lapack.dpotrf(precision + np.diag(damping * (np.abs(np.diag(precision)) + 1)))
        damping *= 10
    return lapack.dtrtri(upper)[0]


class GibbsBlock:
    """A factor's current parameters, with its linear predictors and log densities on every row."""

    def __init__(
        self,
        factor: Factor,
        cases: Observations,
        params: np.ndarray,
        tuning: Tuning,
        incomplete: Collection[str],
    ) -> None:
        self.factor, self.law, self.regression = factor, factor.law, factor.regression
        self.cases, self.tuning = cases, tuning
        is_normal = isinstance(self.law, Location) and self.law.is_plain and bool(self.regression.free.all())
        self.is_conjugate = is_normal and type(self.regression.prior) is Prior
        reads = [not term.variables.isdisjoint(incomplete) for term in factor.terms]
        self._changing = np.flatnonzero(np.take(reads, factor.columns.term_of[: factor.width]))
        self._gram: np.ndarray | None = None
        self.is_nearly_normal = len(cases.y) > 300 * len(params)
        self.set(params)

    def set(self, params: np.ndarray) -> None:
        """Adopt `params`, and recompute what depends on them or on the offset."""
        self.params = params
        self.eta, self.shape = self.regression.predictors(params, self.cases)
        self.log_density = self.law.log_density(self.cases.y, self.eta, self.shape)

    def settle(self, cases: Observations | None = None) -> None:
        """Move towards the posterior mode for `cases`, and learn the posterior's shape there."""
        cases = self.cases if cases is None else cases
        # Any point will do as a start, since the draws that follow are exact.
        self.set(self.regression.maximum(cases, self.params).x)
        if not self.is_conjugate:
            # One leap is an independence proposal, which sticks where shape parameters skew the posterior.
            self.tuning.leaps = max(
                self.tuning.leaps, 1 + (len(self.shape) + len(self.eta) > 2 and len(cases.y) < 5000)
            )
            self.tuning.root = inverse_root(self.regression.information(self.params, cases))

    def draw(self, rng: np.random.Generator, adapt: bool) -> float:
        """Draw the parameters, and return the chance that they had of moving."""
        if self.is_conjugate:
            self._gibbs(rng, adapt)
            return 1.0
        tuning = self.tuning
        # An occasional finer trajectory frees the sampler where the curvature is far above the mode's.
        acceptance = self._hamiltonian(tuning.leaps * (3 if rng.random() < 0.08 else 1), rng)
        if adapt:
            tuning.acceptance += 0.25 * (acceptance - tuning.acceptance)
            if tuning.acceptance < 0.6:
                tuning.leaps, tuning.acceptance = min(tuning.leaps + 1 + tuning.leaps // 3, _MOST_LEAPS), 0.8
        return acceptance

    def _gibbs(self, rng: np.random.Generator, adapt: bool) -> None:
        """Draw coefficients given the variance, then the variance, under a flat prior on its logarithm."""
        assert isinstance(self.law, Location) and self.regression.prior is not None
        y, columns, weights, offset = self.cases
        prior = self.regression.prior
        target = self.law.scale.forward(y)[0]
        shift = 0.0 if offset is None else np.atleast_2d(offset)[0]
        precision = np.exp(-2 * self.params[-1])
        root = inverse_root(precision * self._products() + prior.precision[:-1, :-1])
        pull = (
            precision * (columns @ (weights * (target - shift))) + prior.precision[:-1, :-1] @ prior.mean[:-1]
        )
        centre, noise = root @ (pull @ root), root @ rng.standard_normal(len(pull))
        turn = np.pi / 2 if adapt else _OVERRELAXED
        coefficients = centre + np.cos(turn) * (self.params[:-1] - centre) + np.sin(turn) * noise
        mean = coefficients @ columns + shift
        squares = np.square(target - mean) @ weights + prior.squares
        self.params = np.append(coefficients, 0.5 * np.log(squares / rng.chisquare(weights.sum())))
        self.eta, self.shape = mean[None], self.params[-1:]
        self.log_density = self.law.log_density(y, self.eta, self.shape)

    def _products(self) -> np.ndarray:
        """Return the columns' weighted cross-products, redoing only those of the columns that can change."""
        _, columns, weights, _ = self.cases
        if self._gram is None:
            self._gram = gram(columns.T, weights)
        elif len(self._changing):
            fresh = (columns[self._changing] * weights) @ columns.T
            self._gram[self._changing], self._gram[:, self._changing] = fresh, fresh.T
        return self._gram

    def _hamiltonian(self, leaps: int, rng: np.random.Generator) -> float:
        """Make one Metropolis-corrected turn, and return its acceptance probability.

        With these step lengths the leapfrog is exact for a normal posterior of the learned shape, wherever
        that is centred. A quarter turn in one leap is then a Newton step plus noise.
        """
        regression, cases, root = self.regression, self.cases, self.tuning.root
        angle = (_OVERRELAXED if self.is_nearly_normal else np.pi / 2) / leaps
        kick, drift = np.tan(angle / 2), np.sin(angle)
        params = self.params
        scores = self.law.summed_scores(cases.y, self.eta, self.shape, cases.weights)
        value, gradient = regression.total(params, scores, cases)
        momentum = rng.standard_normal(len(params))
        energy = 0.5 * momentum @ momentum - value
        for _ in range(leaps):
            momentum += kick * (gradient @ root)
            params = params + drift * (root @ momentum)
            eta, shape = regression.predictors(params, cases)
            scores = self.law.summed_scores(cases.y, eta, shape, cases.weights)
            value, gradient = regression.total(params, scores, cases)
            momentum += kick * (gradient @ root)
        gain = energy - (0.5 * momentum @ momentum - value)
        if gain > -rng.standard_exponential():
            self.params, self.eta, self.shape, self.log_density = params, eta, shape, scores.log_density
        return float(np.exp(np.minimum(gain, 0))) if np.isfinite(gain) else 0.0


def learn_shapes(blocks: Sequence[GibbsBlock], sweep: Callable[[], None], count: int) -> None:
    """Tune the blocks to their mean curvature over `count` sweeps, which suits skewed posteriors."""
    blocks = [block for block in blocks if not block.is_conjugate]
    curvatures = []
    for step in range(count):
        sweep()
        if (count - 1 - step) % -(-count // 5) == 0:
            curvatures.append([block.regression.information(block.params, block.cases) for block in blocks])
    for block, own in zip(blocks, zip(*curvatures, strict=True), strict=True):
        block.tuning.root = inverse_root(np.mean(own, axis=0))
