"""Working models for doubly robust estimation, fitted by unweighted maximum likelihood."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from smmissing.data.design import ALL_ROWS, Design
from smmissing.data.expression import Values
from smmissing.distributions.base import Law
from smmissing.distributions.location import Location
from smmissing.distributions.regression import ConditionalModel, Observations, Prior
from smmissing.errors import ConvergenceError, IdentificationError, SizeLimitError
from smmissing.joint.integration.expectation import Branches, CellColumns
from smmissing.numerics.families import Family
from smmissing.numerics.lazy import LazyRows
from smmissing.numerics.regression import fit_glm
from smmissing.numerics.response import WEAK_PRIOR
from smmissing.numerics.sandwich import Block
from smmissing.numerics.scaling import Whitening, whiten
from smmissing.numerics.separation import SeparationError
from smmissing.weighting.flexible import FlexibleDesign
from smmissing.weighting.stages import right_hand_side

MOST_SCORES = 150_000_000
MOST_PARAMETERS = 3000


@dataclass(frozen=True, eq=False)
class Inputs:
    """A working model's design, with an optional `extra` column, whitened on the `rows` that fit it."""

    design: Design | FlexibleDesign
    rows: np.ndarray
    extra: np.ndarray | None = None
    whitening: Whitening | None = None

    @property
    def ridge(self) -> np.ndarray:
        """Each column's penalty, in rows."""
        design = self.design
        ridge = design.ridge if isinstance(design, FlexibleDesign) else np.zeros(len(design.names))
        return np.r_[ridge, [0.0] * (self.extra is not None)]

    @property
    def text(self) -> str:
        return self.design.text if isinstance(self.design, FlexibleDesign) else right_hand_side(self.design)

    def matrix(self, part: slice = ALL_ROWS) -> np.ndarray:
        """Return the columns on a `part` of `rows`."""
        X = self.design.matrix(self.rows[part])
        if self.extra is not None:
            X = np.vstack([X.T, self.extra[self.rows[part]]]).T
        return X if self.whitening is None else self.whitening.apply(X)

    @cached_property
    def _transform(self) -> np.ndarray:
        design = self.design
        own = design.transform if isinstance(design, FlexibleDesign) else np.eye(len(design.names))
        own = own if self.extra is None else block_diag(own, 1.0)
        return own if self.whitening is None else own @ self.whitening.transform

    def at_nodes(self, rows: np.ndarray, repeats: int, values: Values) -> tuple[CellColumns, np.ndarray]:
        """Return the columns on `rows` repeated, and a mask of the cells at which they are defined.

        The others get no weight. Terms that read none of `values` are built once for each row.
        """
        design: Any = self.design
        moves = [not term.variables.isdisjoint(values) for term in design.terms]
        fixed = design.block(
            [term for term, own in zip(design.terms, moves, strict=True) if not own], rows, {}
        )
        moving = design.block(list(compress(design.terms, moves)), np.tile(rows, repeats), values)
        is_moving = np.repeat(moves, [term.width for term in design.terms])
        if self.extra is not None:
            fixed, is_moving = np.vstack([fixed, self.extra[rows]]), np.append(is_moving, False)
        in_row, in_cell = (np.isfinite(part.sum(axis=0)) for part in (fixed, moving))
        fixed[:, np.flatnonzero(~in_row)] = moving[:, np.flatnonzero(~in_cell)] = 0.0
        transform = self._transform[np.argsort(is_moving, kind="stable")]
        return CellColumns(fixed, moving, transform), in_cell & np.tile(in_row, repeats)


@dataclass(frozen=True, eq=False)
class DistributionModel:
    """A variable's whole conditional distribution. `repaired` says that separation needed a weak prior."""

    name: str
    inputs: Inputs
    regression: ConditionalModel
    params: np.ndarray
    block: Block
    repaired: bool
    shifts_itself = False

    @classmethod
    def fit(cls, name: str, values: np.ndarray, law: Law, inputs: Inputs) -> DistributionModel:
        columns, ridge = inputs.matrix().T, inputs.ridge
        if not isinstance(inputs.design, FlexibleDesign):
            whitening = whiten(columns.T, drop_aliased=True)
            inputs, columns = replace(inputs, whitening=whitening), whitening.apply(columns.T).T
            ridge = np.zeros(len(columns))
        size = len(law.predictors) * len(columns)
        if size > MOST_PARAMETERS or size * len(inputs.rows) > MOST_SCORES:
            raise SizeLimitError(
                f"The working model for {name!r} would have {size:,} coefficients on {len(inputs.rows):,} "
                f"rows; the limits are {MOST_PARAMETERS:,}, and {MOST_SCORES:,} for the product. Merge "
                "levels, or give it fewer terms through working=."
            )
        cases = Observations(values[inputs.rows], columns, np.ones(len(inputs.rows)))
        regression = ConditionalModel.start(law, cases, inputs.design.has_intercept)
        if type(law) is Location:
            standard = law.scale.forward(cases.y)[0]
            products = columns @ columns.T + np.diag(ridge)
            slopes = np.linalg.solve(products, columns @ standard)
            params = np.append(slopes, np.log(max(np.mean((standard - slopes @ columns) ** 2), 1e-12)) / 2)
            # The observed information, in a form that survives an exact fit's floored variance.
            information = block_diag(products * np.exp(-2 * params[-1]), 2.0 * len(standard))
        else:
            if ridge.any():
                # A penalty of so many rows is that share of the information at zero slopes.
                rows = np.r_[np.tile(ridge, len(law.predictors)), np.zeros(len(law.shape_names))]
                root = np.sqrt(rows[regression.free] / len(cases.y))
                precision = regression.information(regression.initial, cases) * np.outer(root, root)
                regression = replace(regression, prior=Prior(regression.initial, precision))
            params = regression.maximum(cases, tol=1e-8).x
            information = regression.information(params, cases)
        # On whitened columns only separation leaves a direction with next to no information.
        repaired = law.support is not None and not np.linalg.eigvalsh(information)[0] > 1e-5
        if repaired:
            regression = replace(
                regression, prior=Prior(regression.initial, WEAK_PRIOR * np.eye(len(params)))
            )
            params = regression.fit(cases, tol=1e-8)
            information = regression.information(params, cases)
        label = f"Working model for {name}"
        y = cases.y

        def scores(part: slice) -> np.ndarray:
            """The columns are built again, since those of all the models together would fill the memory."""
            return regression.scores(params, Observations(y[part], inputs.matrix(part).T, np.empty(0))).T

        lazy = cast("np.ndarray", LazyRows(scores, (len(y), len(params))))
        block = Block(label, lazy, {label: -information}, inputs.rows)
        return cls(name, inputs, regression, params, block, repaired)

    @property
    def distribution(self) -> str:
        return self.regression.law.name

    @property
    def free(self) -> np.ndarray:
        return self.regression.free

    @property
    def branching(self) -> int:
        support = self.regression.law.support
        return 0 if support is None else len(support)

    def branch(
        self,
        rows: np.ndarray,
        repeats: int,
        values: Values,
        normal: np.ndarray | None,
        delta: np.ndarray | None,
    ) -> Branches:
        law, (columns, is_defined) = self.regression.law, self.inputs.at_nodes(rows, repeats, values)
        coefficients, shape = self.regression.unpack(self.params)
        count = self.branching if normal is None else len(normal)
        eta, layout = np.tile(columns.predict(coefficients), count), (count, len(is_defined))
        if normal is None:
            y = np.repeat(np.asarray(law.support), len(is_defined))
            mass = np.exp(law.log_density(y, eta, shape)).reshape(layout)
        else:
            y, mass = law.quantile(np.broadcast_to(normal, layout).ravel(), eta, shape), np.ones((1, 1))

        def scores() -> tuple[np.ndarray, np.ndarray]:
            found = law.scores(y, eta, shape)
            # A far node can round onto the edge of a transformed scale, where it has no score and no weight.
            in_eta, in_shape = (np.where(np.isfinite(part), part, 0.0) for part in (found.eta, found.shape))
            return in_eta.reshape(len(in_eta), *layout), in_shape.reshape(len(in_shape), *layout)

        return Branches(y.reshape(layout), mass * is_defined, columns, scores)


@dataclass(frozen=True, eq=False)
class MeanModel:
    """A GLM for a variable in which the equations are linear, so that only its mean matters.

    Two values either side of the mean then give the expectation and its derivatives exactly.
    """

    name: str
    inputs: Inputs
    family: Family
    offset: np.ndarray | None
    gamma: np.ndarray
    dispersion: float
    spread: float
    block: Block
    repaired: bool
    branching, shifts_itself, free = 2, True, slice(None)

    @classmethod
    def fit(
        cls, name: str, values: np.ndarray, family: Family, inputs: Inputs, offset: np.ndarray | None
    ) -> MeanModel:
        """Fit with the family's own link, or with its natural one if that link gives impossible means."""
        if not family.always_valid:
            family, inputs = replace(family, link=family.natural), replace(inputs, extra=offset)
            offset = None
        X, y = inputs.matrix(), values[inputs.rows]
        known, repaired = None if offset is None else offset[inputs.rows], False
        try:
            penalty = np.diag(inputs.ridge * family.fisher(family.link.apply(y.mean(keepdims=True))))
            fit = fit_glm(X, y, family, offset=known, penalty=penalty, drop_aliased=True)
        except (SeparationError, ConvergenceError):
            fit, repaired = fit_glm(X, y, family, offset=known, penalty=WEAK_PRIOR, drop_aliased=True), True
        label, scores = f"Working model for {name}", fit.Z * fit.family.score(y, fit.eta)[:, None]
        jacobian, dispersion = -fit.information, 1.0
        if family.has_dispersion:
            # Delta also needs the dispersion: the mean squared Pearson residual, on the log scale.
            mu = family.mean(fit.eta)
            pearson = (y - mu) ** 2 / family.variance(mu)
            dispersion = max(float(pearson.mean()), 1e-300)
            bend = (family.variance(1.0001 * mu) - family.variance(0.9999 * mu)) / np.where(
                mu, 2e-4 * mu, 1.0
            )
            in_mean = -(2 * (y - mu) + pearson * bend) / family.variance(mu)
            slope = (in_mean * family.link.derivative(fit.eta)) @ fit.Z / dispersion
            scores = np.vstack([scores.T, pearson / dispersion - 1]).T
            jacobian = np.block([[jacobian, np.zeros((len(slope), 1))], [slope, -len(y)]])
        block, inputs = (
            Block(label, scores, {label: jacobian}, inputs.rows),
            replace(inputs, whitening=fit.whitening),
        )
        return cls(name, inputs, fit.family, offset, fit.gamma, dispersion, float(y.std()), block, repaired)

    @property
    def distribution(self) -> str:
        return (
            "normal"
            if self.family.linear
            else f"{self.family.name.replace('_', ' ')}, {self.family.link.name} link"
        )

    def branch(
        self,
        rows: np.ndarray,
        repeats: int,
        values: Values,
        normal: np.ndarray | None,
        delta: np.ndarray | None,
    ) -> Branches:
        family, (columns, is_defined) = self.family, self.inputs.at_nodes(rows, repeats, values)
        eta = columns.predict(self.gamma[None])[0]
        if self.offset is not None:
            eta += np.tile(self.offset[rows], repeats)
        mean, slope, in_dispersion = family.mean(eta), family.link.derivative(eta), np.zeros(len(eta))
        if delta is not None:
            before, mean = family.variance(mean), family.shifted_mean(mean, -delta * self.dispersion)
            if np.isnan(mean).any():
                raise IdentificationError(
                    f"With this delta the {self.distribution} working model gives the missing {self.name!r} "
                    "an infinite mean. Use a delta nearer to zero, or method='ipw'."
                )
            slope = slope * family.variance(mean) / np.maximum(before, 1e-300)
            in_dispersion = -delta * self.dispersion * family.variance(mean)
        sides = np.array([[-1e-3], [1e-3]]) * self.spread
        in_shape = (in_dispersion / sides)[None][: int(family.has_dispersion)]
        return Branches(
            mean + sides,
            np.full((2, 1), 0.5) * is_defined,
            columns,
            lambda: ((slope / sides)[None], in_shape),
        )
