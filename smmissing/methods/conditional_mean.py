"""Conditional mean imputation with jackknife standard errors (Wolbers et al. 2022)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from smmissing.analysis.events import EventOptions, Events, split_at_events
from smmissing.analysis.mmrm import NormalVisits, by_arm
from smmissing.data.arguments import read_shift
from smmissing.data.design import ALL_ROWS, Design, quote
from smmissing.data.terms import default_term
from smmissing.data.visits.events import AfterEvent, Assume
from smmissing.errors import DataError, IdentificationError, SizeLimitError, SmmissingError
from smmissing.imputation.shifts import shift_in_words as shift_in_words
from smmissing.numerics.repeated import fit_repeated
from smmissing.numerics.scaling import Whitening, whiten
from smmissing.numerics.strategies import SubjectEvents, expected_residuals
from smmissing.numerics.visit_covariance import CovarianceStructure
from smmissing.parallel import map_seeded
from smmissing.results.base import Results
from smmissing.results.hypotheses import find_name
from smmissing.results.records import Description, Estimates, Extra

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: The jackknife's cost grows with the square of the number of subjects.
MOST_SUBJECTS = 5000
_BATCH = 25
Delta = Mapping[str, object] | None
AT_RANDOM = "Missed visits are missing at random given the covariates and the subject's observed outcomes."


class _Replicate(NamedTuple):
    """One sample's estimates, the inverse of each arm's covariance, and the analysis's information."""

    params: np.ndarray
    precisions: np.ndarray
    information: np.ndarray


@dataclass(frozen=True, eq=False)
class _Trial:
    """Everything that one estimate needs, with subjects on the first axis and then visits.

    Attributes
    ----------
    analysed : ndarray
        The analysis's design.
    own, reference : ndarray
        The imputation model's design, as it is and with every subject in the reference arm.
    outcomes, modelled : ndarray
        The analysis's outcomes, and the mask of those to which the imputation model is fitted.
    own_block, reference_block : ndarray
        Each subject's covariance among those of `structure`, likewise.
    sigma : ndarray
        The estimate from all subjects.
    """

    analysed: np.ndarray
    own: np.ndarray
    reference: np.ndarray
    outcomes: np.ndarray
    modelled: np.ndarray
    own_block: np.ndarray
    reference_block: np.ndarray
    baseline: np.ndarray
    ids: pd.Index
    events: SubjectEvents
    structure: CovarianceStructure
    sigma: np.ndarray

    def estimate(self, used: np.ndarray) -> _Replicate:
        """Fit the imputation model to the marked subjects, complete their outcomes, and fit the analysis."""
        n_visits, cells = self.events.n_visits, self.modelled & used[:, None]
        subject, visit = np.nonzero(cells)
        fit = fit_repeated(
            self.own[cells],
            self.outcomes[cells],
            np.cumsum(cells.any(axis=1))[subject] - 1,
            self.own_block[subject] * n_visits + visit,
            self.structure,
            near=self.sigma,
        )
        roots = np.linalg.inv(np.linalg.cholesky(by_arm(fit.sigma, len(self.sigma) // n_visits)))
        events, y, own, beta = (
            self.events.take(used),
            self.outcomes[used],
            roots[self.own_block[used]],
            fit.beta,
        )
        regressions = np.where(events.in_reference[:, :, None], roots[self.reference_block[used]], own)
        means = events.means(self.own[used] @ beta, self.reference[used] @ beta, self.baseline[used])
        means = means + events.retrieved_offsets(y - means, regressions)
        completed = means + expected_residuals(y - means, regressions)
        # With the covariance held fixed the analysis is linear in the outcomes, as the method requires.
        X = (own @ self.analysed[used]).reshape(y.size, -1)
        params = np.linalg.solve(X.T @ X, (own @ completed[:, :, None]).ravel() @ X)
        return _Replicate(params, roots.swapaxes(1, 2) @ roots, X.T @ X)

    def leave_out(self, subjects: range, rng: np.random.Generator) -> list[_Replicate]:
        estimates, ids = [], self.ids
        for subject in subjects:
            try:
                estimates.append(self.estimate(np.arange(len(ids)) != subject))
            except SmmissingError as error:
                raise IdentificationError(
                    "The jackknife needs a fit without each subject, and there is none without "
                    f"{ids[subject]}. Merge rare levels, use a simpler cov_struct, or use method='mi'. The "
                    f"reason: {error}"
                ) from error
        return estimates


@dataclass(frozen=True, eq=False)
class ConditionalMeans:
    """The fit without each subject in turn, and then with all, ready for any shift of the imputed values."""

    analysis: NormalVisits
    trial: _Trial
    replicates: Sequence[_Replicate]
    whitening: Whitening
    description: Description
    extras: Mapping[str, Extra]

    @classmethod
    def fit(
        cls,
        analysis: NormalVisits,
        *,
        assume: Assume = "mar",
        reference: Mapping[str, object] | None = None,
        baseline: str | float | None = None,
        after_event: AfterEvent = "keep",
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> ConditionalMeans:
        analysis, modelled, events = split_at_events(analysis, assume, reference, baseline, after_event)
        panel, design = analysis.grid, _imputation_design(analysis)
        count, rows = panel.n_subjects, np.flatnonzero(~np.isnan(modelled.outcome.observed))
        if count > MOST_SUBJECTS:
            raise SizeLimitError(
                f"The jackknife of {count:,} subjects is past the limit of {MOST_SUBJECTS:,}. Use "
                "method='mi' with cov_type='bootstrap'."
            )
        X, y, arms = design.matrix(), analysis.outcome.observed, analysis.arms(ALL_ROWS, {})
        fit = analysis.fit_arrays(X[rows], y[rows], rows, arms[rows], design.names)
        levels, shape = np.unique(arms[rows]), (*panel.rows.shape, -1)
        if len(levels) < len(np.unique(arms)):
            raise IdentificationError(
                f"A level of {analysis.cov_by!r} has no outcome to give it a covariance."
            )
        in_reference = {} if events.arm is None else {events.arm: np.full(analysis.nobs, events.reference)}
        whitening = whiten(analysis.design.matrix(), names=analysis.names)
        trial = _Trial(
            analysed=whitening.apply(analysis.design.matrix()).reshape(shape),
            own=X.reshape(shape),
            reference=design.matrix(values=in_reference).reshape(shape),
            outcomes=analysis.outcomes,
            modelled=~np.isnan(modelled.outcomes),
            own_block=np.searchsorted(levels, arms[:: panel.n_visits]),
            reference_block=np.searchsorted(levels, analysis.arms(ALL_ROWS, in_reference)[:: panel.n_visits]),
            baseline=_baseline(analysis, events),
            ids=panel.ids,
            events=events.subjects,
            structure=fit.solution.likelihood.structure,
            sigma=fit.solution.sigma,
        )
        batches = [range(first, min(first + _BATCH, count + 1)) for first in range(0, count + 1, _BATCH)]
        no_draws = np.random.SeedSequence(0)
        outputs = map_seeded(
            trial.leave_out, batches, no_draws, n_jobs=n_jobs, progress=progress, label="jackknife"
        )
        description = replace(
            fit.describe(analysis.describe("conditional_mean")).adding(notes=events.notes),
            cov_type="jackknife",
            assumption=events.assumption or AT_RANDOM,
        )
        return cls(
            analysis, trial, [each for batch in outputs for each in batch], whitening, description, fit.extras
        )

    def read_delta(self, delta: Delta) -> np.ndarray:
        """Return the shift of each missing outcome, with shape (subjects, visits)."""
        name, missing = self.analysis.outcome.name, np.isnan(self.analysis.outcomes)
        if not delta:
            return np.zeros(missing.shape)
        if not isinstance(delta, Mapping) or [find_name(str(key), [name]) for key in delta] != [0]:
            raise DataError(f"Only the outcome is imputed, so write delta={{{name!r}: ...}}, not {delta!r}.")
        (amount,) = delta.values()
        return read_shift(self.analysis.grid.full_source(), amount).reshape(missing.shape) * missing

    def results(self, delta: Delta = None) -> Results:
        trial, shift, description = self.trial, self.read_delta(delta), self.description
        params, precisions, information = map(np.array, zip(*self.replicates, strict=True))
        if delta and shift.any():
            in_block = np.arange(precisions.shape[1]) == trial.own_block[:, None]
            products = np.einsum("ng,nap,nb->gabp", in_block, trial.analysed, shift, optimize=True)
            moves, own = (
                np.tensordot(precisions, products, 3),
                precisions[np.arange(len(shift)), trial.own_block],
            )
            moves[:-1] -= np.einsum("nap,nab,nb->np", trial.analysed, own, shift)
            params = params + np.linalg.solve(information, moves[:, :, None])[:, :, 0]
            ((name, amount),) = delta.items()
            description = replace(
                description.adding(
                    helpers={"Shift of the imputed values": f"{name} {shift_in_words(amount)}"}
                ),
                assumption=f"{description.assumption} The imputed values then move by the stated shift.",
            )
        deviations = params[:-1] - params[:-1].mean(axis=0)
        cov = self.whitening.covariance(deviations.T @ deviations * (1 - 1 / len(deviations)))
        estimates = Estimates(self.analysis.names, self.whitening.transform @ params[-1], cov)
        result = Results(estimates, description, **self.analysis.result_parts)
        result.extras = [self.extras]
        return result


def fit_conditional_mean(
    analysis: NormalVisits,
    *,
    delta: Delta = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Unpack[EventOptions],
) -> Results:
    """Replace each missing outcome by its expectation under the subject's strategy, and fit the formula."""
    return ConditionalMeans.fit(analysis, n_jobs=n_jobs, progress=progress, **options).results(delta)


def _imputation_design(analysis: NormalVisits) -> Design:
    """Return the formula's terms, and each auxiliary with its own effect at each visit."""
    panel, source = analysis.grid, analysis.source
    for name in analysis.covariates + analysis.auxiliary:
        if (unknown := np.isnan(panel.cells(name)).any(axis=1)).any():
            raise IdentificationError(
                f"Conditional mean imputation needs every covariate at every visit, but {name!r} is unknown "
                f"for {panel.name_subjects(unknown)}. Use method='mi', which imputes covariates too."
            )
    visit, known = f"C({quote(panel.time)})", analysis.design.expressions.values()
    extra = [(default_term(name, source, known), visit) for name in analysis.auxiliary]
    terms = [term.factors for term in analysis.design.terms]
    return analysis.nuisance_design([*terms, (visit,), *extra]) if extra else analysis.design


def _baseline(analysis: NormalVisits, events: Events) -> np.ndarray:
    start = events.baseline
    return (
        analysis.grid.cells(start)[:, 0]
        if isinstance(start, str)
        else np.full(len(events.arms), start or 0.0)
    )
