"""A sequential model of linear-normal factors as a `GaussianSystem`, whose likelihood needs no nodes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from smmissing.data.design import ALL_ROWS
from smmissing.distributions.location import Location
from smmissing.distributions.scales import Scale
from smmissing.joint.integration.likelihood import spans_of
from smmissing.joint.sequential import SequentialModel
from smmissing.numerics.gaussian import GaussianSystem

_PROBE = np.linspace(-6, 6, 25)
#: For a factor's column that is ``a + b * variable``: the variable's position, a and b.
Lines = dict[int, tuple[int, float, float]]


def _lines(sequential: SequentialModel, position: int, scales: list[Scale]) -> Lines | None:
    """Return a factor's incomplete columns as lines in the modelled variables, or None if one is not."""
    factor, lines = sequential.factors[position], {}
    for k, parent in enumerate(sequential.factors[:position]):
        if not len(parent.missing_rows) or parent.target not in factor.parents:
            continue
        if any(parent.target in term.variables and len(term.variables) > 1 for term in factor.terms):
            return None
        part = factor.columns.part(parent.target)
        values = {parent.target: scales[k].backward(_PROBE)}
        block = factor.columns.build_part(part, np.zeros(len(_PROBE), dtype=np.intp), values)
        for at, column in zip(part.positions, block, strict=True):
            if at < factor.width:
                level, slope = column.mean(), column @ _PROBE / (_PROBE @ _PROBE)
                if not np.abs(column - level - slope * _PROBE).max() < 1e-7 * abs(slope):
                    return None
                lines[int(at)] = k, float(level), float(slope)
    return lines


def closed_form(sequential: SequentialModel) -> ClosedLikelihood | None:
    """Return the model's likelihood in closed form, if it has one."""
    scales = []
    for factor in sequential.factors:
        law, possible = factor.law, factor.possible
        if not (isinstance(law, Location) and law.is_plain and factor.regression.free.all()):
            return None
        if factor.skipped is not None or factor.limits is not None:
            return None
        if possible.lower > law.scale.lower or possible.upper < law.scale.upper:
            return None
        scales.append(law.scale)
    lines = [own for k in range(len(scales)) if (own := _lines(sequential, k, scales)) is not None]
    return ClosedLikelihood(sequential, scales, lines) if len(lines) == len(scales) else None


class ClosedLikelihood:
    """Has the methods of `IntegratedLikelihood`. The system's parameters are linear in the model's."""

    error = jump = 0.0

    def __init__(self, sequential: SequentialModel, scales: list[Scale], lines: list[Lines]) -> None:
        count, spans = len(sequential.factors), spans_of(sequential)
        design: dict[object, np.ndarray] = {"constant": np.ones(sequential.nobs)}
        # Entries are (equation, column of the system, parameter or None for an offset, multiplier).
        entries: list[tuple[int, object, int | None, float]] = []
        built = {id(f.columns): f.columns for f in sequential.factors}
        matrices = {key: columns.build(ALL_ROWS, {}) for key, columns in built.items()}
        for j, factor in enumerate(sequential.factors):
            columns = factor.columns
            for c in range(factor.width):
                if c in lines[j]:
                    k, level, slope = lines[j][c]
                    entries += [(j, "constant", spans[j].start + c, level), (j, k, spans[j].start + c, slope)]
                    continue
                is_constant = columns.has_intercept and c == 0
                key: object = (
                    "constant" if is_constant else (columns.names[c], columns.centre[c], columns.scale[c])
                )
                design.setdefault(key, matrices[id(columns)][c])
                entries.append((j, key, spans[j].start + c, 1.0))
            if factor.offset is not None:
                design["offset"] = factor.offset
                entries.append((j, "offset", None, 1.0))
        place = {key: at for at, key in enumerate([*design, *range(count)])}
        mask = np.zeros((count, len(place)), dtype=bool)
        for j, key, _, _ in entries:
            mask[j, place[key]] = True
        flat = np.cumsum(mask).reshape(mask.shape) - 1
        affine = np.zeros((mask.sum() + count, spans[-1].stop + 1))
        for j, key, parameter, multiplier in entries:
            affine[flat[j, place[key]], -1 if parameter is None else parameter] += multiplier
        affine[mask.sum() + np.arange(count), [span.stop - 1 for span in spans]] = 1
        self._map, self._shift = affine[:, :-1], affine[:, -1]
        self._inverse = np.linalg.pinv(self._map)

        variables, self._jacobian = np.empty((count, sequential.nobs)), 0.0
        weights = np.ones(sequential.nobs) if sequential.weights is None else sequential.weights
        for j, (factor, scale) in enumerate(zip(sequential.factors, scales, strict=True)):
            variables[j], log_jacobian = scale.forward(factor.observed)
            self._jacobian += (weights * log_jacobian)[~np.isnan(factor.observed)].sum()
        self._system = GaussianSystem(
            np.array(list(design.values())).T, variables.T, mask, sequential.weights
        )

    def _own(self, theta: np.ndarray) -> np.ndarray:
        return self._map @ theta + self._shift

    def loglike(self, theta: np.ndarray) -> float:
        try:
            return self._system.loglike(self._own(theta)) + self._jacobian
        except np.linalg.LinAlgError:  # a trial point with a vanishing variance
            return -np.inf

    def renew(self, theta: np.ndarray) -> None:
        """There are no nodes to renew."""

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self._system.gradient(self._own(theta)) @ self._map

    def information(self, theta: np.ndarray) -> np.ndarray:
        return self._map.T @ self._system.information(self._own(theta)) @ self._map

    def em_step(self, theta: np.ndarray) -> np.ndarray:
        return self._inverse @ (self._system.em_step(self._own(theta)) - self._shift)

    def row_scores(self, theta: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((rows, scores @ self._map) for rows, scores in self._system.score_blocks(self._own(theta)))
