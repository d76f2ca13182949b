"""The observed-data likelihood of a recursive linear-normal system, in closed form.

A row is u = (design, variables). Variable j has residual a_j'u with SD s_j, so the complete-data
log-density is -sum(log s_j) - u'Qu / 2 plus a constant, where Q = sum(a_j a_j' / s_j^2). Given the rest
of the row, the missing values M are normal with covariance C = inv(Q_MM) and mean -C (Q u0)_M, where u0
has zeros in their place.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from smmissing.numerics.compress import PatternRows, compress, sort_by_pattern
from smmissing.numerics.lazy import runs

_BATCH_ENTRIES = 1 << 21


@dataclass(frozen=True)
class _Batch:
    """Consecutive rows whose patterns all lack the same number of values."""

    rows: slice
    columns: np.ndarray  # (patterns, missing): the columns of u that each pattern lacks
    local: np.ndarray  # each row's position in `columns`
    totals: np.ndarray  # each pattern's weight; zero where an earlier batch has counted it

    def pairs(self, width: int) -> np.ndarray:
        """Flat positions of each pattern's missing-by-missing block in a square matrix."""
        return self.columns[:, :, None] * width + self.columns[:, None, :]


@dataclass(frozen=True)
class _Expectation:
    """The E-step at one parameter value."""

    theta: np.ndarray
    forms: np.ndarray  # row j is a_j
    precisions: np.ndarray
    filled: np.ndarray
    covariances: list[np.ndarray]  # one stack for each batch
    cross: np.ndarray  # expected sum of uu'
    llf: float


class GaussianSystem:
    """Linear-normal regressions of incomplete variables, each on some of the columns before it.

    The parameter vector holds the free coefficients, equation by equation (``coefficients[mask]``), and
    then each equation's log residual SD. Columns should be centred and scaled by the caller.

    Parameters
    ----------
    design : ndarray, shape (n, p)
        Always-observed columns, the constant among them.
    variables : ndarray, shape (n, k)
        NaN where missing.
    mask : ndarray of bool, shape (k, p + k)
        Row j marks the regressors of variable j, among the design and the variables before j.
    weights : ndarray, shape (n,), optional
        Multiply each row's log-likelihood.
    """

    def __init__(
        self, design: np.ndarray, variables: np.ndarray, mask: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self.n_design, self.n_variables = design.shape[1], variables.shape[1]
        self.width = self.n_design + self.n_variables
        if np.triu(mask, self.n_design).any():
            raise ValueError("a variable may only be regressed on the columns before it")
        self.mask, self.weights = mask, weights
        self.original = sort_by_pattern(np.hstack([design, variables]), np.isnan(variables), weights)
        self.data = compress(self.original, weights)
        self.total = float(self.data.totals.sum())
        self._observed_totals = self.data.totals @ ~self.data.missing
        self._batches = list(self._split(self.data))
        self._last: _Expectation | None = None

    def pack(self, coefficients: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
        """Join a (k, p + k) coefficient matrix and k log SDs into a parameter vector."""
        return np.concatenate([coefficients[self.mask], log_sd])

    def unpack(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a parameter vector into the (k, p + k) coefficient matrix and the k log SDs."""
        coefficients = np.zeros(self.mask.shape)
        coefficients[self.mask] = theta[: -self.n_variables]
        return coefficients, theta[-self.n_variables :]

    def positions(self, j: int) -> np.ndarray:
        """Where equation j's coefficients are in the parameter vector."""
        return np.flatnonzero(np.nonzero(self.mask)[0] == j)

    def start(self) -> np.ndarray:
        """Independent variables with their observed spread: no complete row is needed."""
        squares = (self.data.rows[:, self.n_design :] ** 2).sum(axis=0)
        return self.pack(np.zeros(self.mask.shape), 0.5 * np.log(squares / self._observed_totals))

    def loglike(self, theta: np.ndarray) -> float:
        """The observed-data log-likelihood, with all constants."""
        return self._expect(theta).llf

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        """Least squares for each equation on the expected cross-product."""
        cross = self._expect(theta).cross
        coefficients = np.zeros(self.mask.shape)
        for j, used in enumerate(self.mask):
            coefficients[j, used] = np.linalg.solve(cross[used][:, used], cross[used, self.n_design + j])
        forms = self._forms(coefficients)
        return self.pack(coefficients, 0.5 * np.log((forms @ cross * forms).sum(axis=1) / self.total))

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        """The score, which is the expected complete-data score."""
        state = self._expect(theta)
        products = state.precisions[:, None] * (state.forms @ state.cross)
        return self.pack(products, (products * state.forms).sum(axis=1) - self.total)

    def information(self, theta: np.ndarray) -> np.ndarray:
        """The observed information, by Louis' identity: complete minus missing."""
        state = self._expect(theta)
        equation, column = np.nonzero(self.mask)
        products = 2 * state.precisions[:, None] * (state.forms @ state.cross)
        slopes = (equation[:, None] == equation) * state.cross[np.ix_(column, column)]
        mixed = (equation[:, None] == np.arange(self.n_variables)) * products[self.mask][:, None]
        scales = np.diag((products * state.forms).sum(axis=1))
        complete = np.block([[slopes * state.precisions[equation], mixed], [mixed.T, scales]])
        if not self._batches:
            return complete
        return complete - self._to_scores(self._to_scores(self._fourth_moments(state), state).T, state)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        """Each row's score times its weight, shape (n, parameters), in the order given."""
        return np.vstack([scores for _, scores in self.score_blocks(theta)])

    def score_blocks(self, theta: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield a few rows at a time, with their `scores`."""
        state = self._expect(theta)
        scaled = state.precisions[:, None] * state.forms
        equation, column = np.nonzero(self.mask)
        means, covariances, pattern = self.conditional(theta)
        spread = scaled[:, self.n_design :] @ covariances
        by_pattern = np.zeros((len(spread), len(theta)))
        on_variable = np.flatnonzero(column >= self.n_design)
        by_pattern[:, on_variable] = spread[:, equation[on_variable], column[on_variable] - self.n_design]
        by_pattern[:, len(column) :] = (spread * state.forms[:, self.n_design :]).sum(axis=2) - 1
        for rows in runs(len(means), len(theta)):
            scores, residuals = by_pattern[pattern[rows]], means[rows] @ scaled.T
            for j, used in enumerate(self.mask):
                scores[:, self.positions(j)] += residuals[:, [j]] * means[rows][:, used]
            scores[:, len(column) :] += residuals**2 / state.precisions
            if self.weights is not None:
                scores *= self.weights[rows, None]
            yield rows.start + np.arange(len(scores)), scores

    def conditional_means(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows u with conditional means for their missing values, and each row's pattern number."""
        filled, _ = self._fill(self.original, list(self._split(self.original)), self._quadratic(theta))
        position = np.empty_like(self.original.order)
        position[self.original.order] = np.arange(len(position))
        return filled[position], self.original.pattern[position]

    def conditional(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distribution of the missing values given the observed ones.

        Returns
        -------
        means : ndarray, shape (n, p + k)
            The rows u, with conditional means for their missing values.
        covariances : ndarray, shape (patterns, k, k)
            Zero in the rows and columns of observed variables.
        pattern : ndarray, shape (n,)
            Each row's position in `covariances`.
        """
        means, pattern = self.conditional_means(theta)
        covariances = np.zeros((len(self.data.totals), self.n_variables, self.n_variables))
        for batch, stack in zip(self._batches, self._expect(theta).covariances, strict=True):
            lacking = batch.columns - self.n_design
            which = self.data.pattern[batch.rows.start] + np.arange(len(stack))
            covariances[which[:, None, None], lacking[:, :, None], lacking[:, None, :]] = stack
        return means, covariances, pattern

    def draw_cross_product(self, quadratic: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the sum of uu' over completed, unweighted rows, given the matrix Q.

        Compression rotates a pattern's rows, which leaves independent normal noise as it is. The rows
        that it turned to zero hold noise alone, and their cross-product is one Wishart draw.
        """
        filled, covariances = self._fill(self.data, self._batches, quadratic)
        removed = self.data.totals - np.bincount(self.data.pattern)
        rest = np.zeros(self.width**2)
        for batch, stack in zip(self._batches, covariances, strict=True):
            roots, size = np.linalg.cholesky(stack), stack.shape[1]
            noise = np.einsum("rab,rb->ra", roots[batch.local], rng.normal(size=(len(batch.local), size)))
            filled[batch.rows][np.arange(len(noise))[:, None], batch.columns[batch.local]] += noise
            df = removed[self.data.pattern[batch.rows.start] :][: len(stack)] * (batch.totals > 0)
            if df.any():
                factors = roots[df > 0] @ wishart_factors(df[df > 0], size, rng)
                draws = factors @ factors.transpose(0, 2, 1)
                rest += np.bincount(batch.pairs(self.width)[df > 0].ravel(), draws.ravel(), len(rest))
        return filled.T @ filled + rest.reshape(self.width, self.width)

    def _split(self, data: PatternRows) -> Iterator[_Batch]:
        lacking = data.missing.sum(axis=1)[data.pattern]
        for size in np.unique(lacking[lacking > 0]):
            first, last = np.searchsorted(lacking, [size, size + 1])
            step = max(_BATCH_ENTRIES // size**2, 1)
            for start in range(first, last, step):
                rows = slice(start, min(start + step, last))
                pattern = data.pattern[rows]
                span = slice(pattern[0], pattern[-1] + 1)
                totals = data.totals[span].copy()
                totals[0] *= start == first or data.pattern[start - 1] != pattern[0]
                columns = self.n_design + np.nonzero(data.missing[span])[1].reshape(-1, size)
                yield _Batch(rows, columns, pattern - pattern[0], totals)

    def _forms(self, coefficients: np.ndarray) -> np.ndarray:
        return np.eye(self.n_variables, self.width, self.n_design) - coefficients

    def _quadratic(self, theta: np.ndarray) -> np.ndarray:
        coefficients, log_sd = self.unpack(theta)
        standardised = self._forms(coefficients) * np.exp(-log_sd)[:, None]
        return standardised.T @ standardised

    def _fill(
        self, data: PatternRows, batches: list[_Batch], quadratic: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        filled, covariances = data.rows.copy(), []
        for batch in batches:
            covariances.append(np.linalg.inv(quadratic.take(batch.pairs(self.width))))
            rows = filled[batch.rows]
            cells = np.arange(len(rows))[:, None], batch.columns[batch.local]
            rows[cells] = -np.einsum("rab,rb->ra", covariances[-1][batch.local], (rows @ quadratic)[cells])
        return filled, covariances

    def _expect(self, theta: np.ndarray) -> _Expectation:
        if self._last is not None and np.array_equal(theta, self._last.theta):
            return self._last
        coefficients, log_sd = self.unpack(theta)
        forms, precisions = self._forms(coefficients), np.exp(-2 * log_sd)
        filled, covariances = self._fill(self.data, self._batches, self._quadratic(theta))
        cross = filled.T @ filled
        llf = -0.5 * ((filled @ forms.T) ** 2).sum(axis=0) @ precisions - self.total * log_sd.sum()
        llf -= 0.5 * np.log(2 * np.pi) * self._observed_totals.sum()
        for batch, stack in zip(self._batches, covariances, strict=True):
            llf += batch.totals @ np.log(np.einsum("gaa->ga", np.linalg.cholesky(stack))).sum(axis=1)
            weighted = batch.totals[:, None, None] * stack
            summed = np.bincount(batch.pairs(self.width).ravel(), weighted.ravel(), cross.size)
            cross += summed.reshape(cross.shape)
        self._last = _Expectation(theta.copy(), forms, precisions, filled, covariances, cross, float(llf))
        return self._last

    def _fourth_moments(self, state: _Expectation) -> np.ndarray:
        """The sum over rows of C[a, b] (uu' + C / 2)[c, e], with rows (a, c) and columns (b, e).

        By Isserlis' theorem it gives the conditional covariance of any two quadratic forms in u.
        """
        p, k, width = self.n_design, self.n_variables, self.width
        first, second = np.triu_indices(k)
        pair = np.zeros((width, width), dtype=np.intp)
        pair[p + first, p + second] = pair[p + second, p + first] = np.arange(len(first))
        by_pair = np.zeros((len(first), width, width))
        squares = np.zeros((len(first), len(first)))
        for batches in _bundles(self._batches, state.covariances):
            stacks, by_rows = [], []
            for batch, stack in batches:
                a, b = np.triu_indices(stack.shape[1])
                cells = pair[batch.columns[:, a], batch.columns[:, b]].ravel()
                ends = np.arange(len(stack) + 1) * len(a)
                entries = sparse.csr_array((stack[:, a, b].ravel(), cells, ends), (len(stack), len(first)))
                stacks.append(sparse.csr_array(entries.multiply(np.sqrt(batch.totals / 2)[:, None])))
                by_rows.append(entries[batch.local])
            weighted = sparse.vstack(stacks, format="csr")
            for start in range(0, weighted.shape[0], 2048):
                dense = weighted[start : start + 2048].toarray()
                squares += dense.T @ dense
            columns = sparse.vstack(by_rows, format="csr").tocsc()
            filled = state.filled[batches[0][0].rows.start :]
            for cell in np.flatnonzero(np.diff(columns.indptr)):
                span = slice(*columns.indptr[cell : cell + 2])
                rows = filled.take(columns.indices[span], axis=0)
                by_pair[cell] += (rows.T * columns.data[span]) @ rows
        by_pair[:, p:, p:] += squares[:, pair[p:, p:]]
        return by_pair[pair[p:, p:]].transpose(0, 2, 1, 3).reshape(k * width, k * width)

    def _to_scores(self, moments: np.ndarray, state: _Expectation) -> np.ndarray:
        """Carry rows indexed by (variable, column of u) over to the scores, each a product of two forms."""
        p, k = self.n_design, self.n_variables
        scaled = state.precisions[:, None] * state.forms
        moments = moments.reshape(k, self.width, -1)
        products = (scaled[:, p:] @ moments.reshape(k, -1)).reshape(moments.shape)
        products[:, p:] += (scaled @ moments).transpose(1, 0, 2)
        return np.concatenate([products[self.mask], np.einsum("jc,jcn->jn", state.forms, products)])


def _bundles(batches: list[_Batch], stacks: list[np.ndarray]) -> Iterator[list[tuple[_Batch, np.ndarray]]]:
    """Runs of batches that are small enough to be held at once."""
    bundle, entries = [], 0
    for batch, stack in zip(batches, stacks, strict=True):
        bundle.append((batch, stack))
        entries += len(batch.local) * stack[0].size
        if entries > _BATCH_ENTRIES or batch is batches[-1]:
            yield bundle
            bundle, entries = [], 0


def wishart_factors(df: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Bartlett's lower triangles L, one for each of `df`, such that LL' is standard Wishart."""
    factors = rng.normal(size=(len(df), size, size)) * np.tri(size, k=-1)
    diagonal = np.arange(size)
    factors[:, diagonal, diagonal] = np.sqrt(rng.chisquare(df[:, None] - diagonal))
    return factors
