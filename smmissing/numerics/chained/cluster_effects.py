"""What a row's cluster adds to its prediction, drawn from a linear mixed model."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from smmissing.numerics.chained.basis import cross_products, least_squares, ridge

_MOST_SLOPES = 3
_GIBBS_STEPS = 2


class Clusters:
    """Cluster `codes`, from zero and without gaps."""

    def __init__(self, codes: np.ndarray, count: int | None = None) -> None:
        self.codes, self.sizes = codes, np.bincount(codes, minlength=count or 0)

    def take(self, rows: np.ndarray) -> Clusters:
        """Return the same clusters, on some rows."""
        return Clusters(self.codes[rows], len(self.sizes))

    @cached_property
    def _members(self) -> sparse.csc_array:
        rows = np.arange(len(self.codes) + 1)
        ones = np.ones(len(self.codes))
        return sparse.csc_array((ones, self.codes, rows), shape=(len(self.sizes), len(self.codes)))

    def sums(self, design: np.ndarray) -> np.ndarray:
        """Add up a design of shape (terms, rows), to shape (clusters, terms)."""
        return self._members @ design.T

    def means(self, design: np.ndarray) -> np.ndarray:
        """Return each row's cluster means, in the shape of `design`."""
        return (self.sums(design) / self.sizes.clip(1)[:, None]).T.astype(np.float32)[:, self.codes]


def varying_slopes(design: np.ndarray, n_main: int, target: np.ndarray, clusters: Clusters) -> list[int]:
    """Return those of the first `n_main` terms whose slopes seem most to vary between clusters."""
    room = int(min(_MOST_SLOPES, len(target) / np.count_nonzero(clusters.sizes) - 2))
    both = np.vstack([design[1:], target])
    both -= clusters.means(both)
    within = np.vstack([design[:1], both[:-1]])
    slopes = least_squares(within, both[-1])
    scores = within[1:n_main] * (both[-1] - slopes @ within)
    # A score test of the slope's variance (Lin 1997): a cluster's rows then pull in one direction.
    excess = clusters.sums(scores) ** 2 - clusters.sums(scores**2)
    statistics = excess.sum(axis=0) / (np.linalg.norm(excess, axis=0) + 1e-6)
    # The strongest predictor may be the analysis's outcome, whose varying slope this regression hardly shows.
    if n_main > 1:
        statistics[(np.abs(slopes) * within.std(axis=1))[1:n_main].argmax()] = np.inf
    return [int(k) + 1 for k in np.argsort(-statistics, kind="stable")[: max(room, 0)] if statistics[k] > 0.5]


def spread_terms(predictors: np.ndarray, clusters: Clusters) -> np.ndarray:
    """Return each predictor's spread in the row's cluster, and its product with the predictor.

    A cluster with a steep slope has a widely spread outcome. That changes both the slope and the error of the
    reverse regression, by which a covariate is imputed.
    """
    deviations = predictors - clusters.means(predictors)
    variances = clusters.means(deviations**2)
    spreads = np.log(variances + 0.1 * variances.mean(axis=1, keepdims=True) + np.float32(1e-6))
    spreads -= spreads.mean(axis=1, keepdims=True)
    spreads /= spreads.std(axis=1, keepdims=True) + np.float32(1e-3)
    return np.vstack([spreads, spreads * deviations])


def draw_cluster_effects(
    design: np.ndarray,
    means: np.ndarray,
    slopes: list[int],
    donors: np.ndarray,
    target: np.ndarray,
    clusters: Clusters,
    ratio: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return every row's cluster effect, and the random effects' covariance over the residual variance.

    The model has `design`, the predictors' cluster `means` (Mundlak 1978), a random intercept, and random
    `slopes` of some terms. `target` is known for `donors`, and `ratio` comes from the previous call. The
    fixed effects are drawn with the random ones integrated out, so that neither holds the other in place.
    """
    fixed = np.vstack([design, means, np.zeros_like(design[:1])]).take(donors, axis=1)
    fixed[-1], varying, own = target, [0, *slopes], clusters.take(donors)
    whole, size = cross_products(fixed), len(fixed) - 1
    mixed = np.stack([own.sums(fixed * fixed[k]) for k in varying], axis=1)
    penalty, count, seen = ridge(size, len(donors)), len(varying), own.sizes > 0
    steps, ratio = (10 * _GIBBS_STEPS, np.eye(count)) if ratio is None else (_GIBBS_STEPS, ratio)
    for _ in range(steps):
        covariances = np.linalg.inv(mixed[:, :, varying] + np.linalg.inv(ratio))
        shrunk = covariances @ mixed
        marginal = whole - mixed.reshape(-1, size + 1).T @ shrunk.reshape(-1, size + 1)
        precision = marginal[:size, :size] + np.diag(penalty + 2e-6 * whole.diagonal()[:size])
        estimate = np.linalg.solve(precision, marginal[:size, size])
        squares = max(marginal[size, size] - estimate @ marginal[:size, size], 2e-6 * whole[size, size], 1e-9)
        sd = np.sqrt(squares / rng.chisquare(max(len(donors) - size, len(donors) / 2)))
        drawn = estimate + sd * np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal(size))
        noise = np.linalg.cholesky(covariances) @ rng.standard_normal((len(seen), count, 1))
        effects = shrunk @ np.r_[-drawn, 1] + sd * noise[..., 0]
        scatter = effects[seen].T @ effects[seen] / sd**2 + 0.1 * np.eye(count)
        # An inverse Wishart draw.
        normals = rng.standard_normal((max(seen.sum(), count + 2), count))
        root = np.linalg.cholesky(scatter)
        ratio = root @ np.linalg.solve(normals.T @ normals, root.T)
    random = (effects[clusters.codes].T * design[varying]).sum(axis=0)
    return (drawn[len(design) :] @ means + random).astype(np.float32), ratio
