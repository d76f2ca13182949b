"""One model's fits to each of several completed data sets, as one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import Cells
from smmissing.numerics.pooling import pool_r_squared
from smmissing.results.base import FittedModel, MarginsRequest, Results
from smmissing.results.imputations import Imputations
from smmissing.results.pool import POOLING_ASSUMPTION, read_alike
from smmissing.results.pooled import PooledDf, PooledResults
from smmissing.results.prediction import Prediction
from smmissing.results.records import Description, DfRule, Estimate


class CombinedResults(PooledResults):
    """The result of a model whose data are `Imputations`.

    If each fit imputed further values, they are pooled by the nested rules (Shen 2000; Rubin 2003).

    Attributes
    ----------
    fits : list of Results
        The fit to each of the given data sets.
    imputations : Imputations
        The completed data sets, with any further imputed values.

    Examples
    --------
    >>> import smmissing as smm
    >>> imputations = smm.impute(smm.datasets.load("airquality")[["Ozone", "Wind"]], m=3, rng=0)
    >>> len(smm.ols("Ozone ~ Wind", imputations).fit().fits)
    3
    """

    imputations: Imputations

    def __init__(
        self, fits: Sequence[Results], given: Imputations, model: FittedModel | None, seed: int | None = None
    ) -> None:
        first, read = fits[0], read_alike(fits)
        is_nested = any(isinstance(fit, PooledResults) and fit.riv.any() for fit in fits)
        estimates = [each for fit in fits for each in _estimates(fit, is_nested)]
        size = len(estimates) // len(fits)
        parts = first.parts
        parts["model"], parts["extras"] = model, [each for fit in fits for each in fit.extras[:size]]
        super().__init__(
            first.estimates.names,
            np.array([each.params for each in estimates]),
            np.array([each.cov for each in estimates]),
            first.rubin.df_complete if isinstance(first, PooledResults) else min(each.df for each in read),
            _describe(fits, given, size, seed),
            df_rule=_complete_data_rule(first),
            nests=len(fits) if is_nested else None,
            **parts,
        )
        self.fits, self.given, self.imputations = list(fits), given, given
        if is_nested and first.imputations is not None:
            provenance = replace(given.provenance, traces=None, spacing=None)
            provenance = provenance.reading(first.imputations.provenance)
            self.imputations = Imputations(
                given.data, self.m, partial(_nested_cells, fits, given), provenance
            )
        rows = [fit.analysis.source.rows for fit in fits if fit.analysis is not None]
        if rows and all(np.array_equal(each, rows[0]) for each in rows):
            completions = _CompletedInTurn(estimates, fits)
            if first.completions is not None or not any(
                fit.analysis and fit.analysis.incomplete for fit in fits
            ):
                self.completions = completions

    def margins(self, request: MarginsRequest) -> Results:
        """Pool each fit's margins.

        Parameters
        ----------
        request : MarginsRequest
            The arguments of `get_margeff`, which calls this.
        """
        seed = self.description.seed
        margins = [(fit.origin or fit.model).margins(fit, request) for fit in self.fits]
        return CombinedResults(margins, self.given, None, seed if isinstance(seed, int) else None)

    def __getattr__(self, name: str) -> Any:
        """Keep figures that need every data set from being read off the first alone."""
        is_first_alone = vars(self).get("completions") is None
        if is_first_alone and name in ("rsquared", "rsquared_adj", "rsquared_within", "prsquared"):
            return pool_r_squared(np.array([getattr(fit, name) for fit in self.fits]))
        if name in ("llf", "aic", "bic") or (is_first_alone and name in ("compare_lr_test", "lr_test_terms")):
            raise AttributeError(f"These pooled fits have no {name}. Use wald_test, or see each of fits.")
        return super().__getattr__(name)

    def _rows(self, exog: Any) -> Any:
        """The predictor's own rows are those of the first data set, which must not stand for all."""
        imputed = {str(label) for label in self.given.columns}
        is_fixed = self.analysis is not None and imputed.isdisjoint(self.analysis.covariates)
        return self.given.data if exog is None and not is_fixed else exog

    def predict(self, exog: Any = None, **options: Any) -> pd.Series | pd.DataFrame:
        """Predict at the pooled coefficients; NaN where an input is missing in the original data.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        **options
            As for `Results.predict`.
        """
        return super().predict(self._rows(exog), **options)

    def get_prediction(self, exog: Any = None, **options: Any) -> Prediction:
        """As `predict`, with errors and intervals.

        Parameters
        ----------
        exog : DataFrame, optional
            New rows, with the raw columns that the formula reads. The default is the model's data.
        **options
            As for `Results.get_prediction`.
        """
        return super().get_prediction(self._rows(exog), **options)


def _estimates(fit: Results, is_nested: bool) -> list[Estimate]:
    if is_nested and isinstance(fit, PooledResults):
        found = zip(fit.rubin.params, fit.rubin.covs, strict=True)
    else:
        found = zip([fit.estimates.params], [fit.estimates.cov], strict=True)
    return [Estimate(*each, fit.extras[k] if fit.extras else {}) for k, each in enumerate(found)]


def _complete_data_rule(fit: Results) -> DfRule | None:
    rule = fit.estimates.df
    if isinstance(fit, PooledResults):
        return rule.complete if isinstance(rule, PooledDf) else None
    return None if isinstance(rule, int | float | np.number) else rule


def _nested_cells(fits: Sequence[Results], given: Imputations, number: int) -> Cells:
    inner = [fit.imputations for fit in fits if fit.imputations is not None]
    nest, within = divmod(number, inner[0].m)
    cells = dict(given.cells(nest))
    for label, further in inner[nest].cells(within).items():
        cells[label] = pd.concat([cells[label].dropna(), further]).sort_index() if label in cells else further
    return cells


@dataclass(frozen=True, eq=False)
class _CompletedInTurn:
    analyses: Sequence[Estimate]
    fits: Sequence[Results]

    def values(self, number: int) -> dict[str, np.ndarray]:
        """Return all of the analysis's variables, since any may differ from those of the first data set."""
        nest, within = divmod(number, len(self.analyses) // len(self.fits))
        analysis, further = self.fits[nest].analysis, self.fits[nest].completions
        assert analysis is not None
        known = {name: analysis.source.variable(name).values for name in analysis.variables}
        return known if further is None else {**known, **further.values(within)}


def _describe(fits: Sequence[Results], given: Imputations, size: int, seed: int | None) -> Description:
    first, analysis = fits[0].description, fits[0].analysis
    # What one fit says of its own nuisance models and figures is not true of the others.
    helpers = {
        label: text
        if all(fit.description.helpers.get(label) == text for fit in fits)
        else f"{text} (first data set)"
        for label, text in first.helpers.items()
    }
    figures = {
        label: value
        for label, value in first.statistics.items()
        if label != "Imputations" and all(fit.description.statistics.get(label) == value for fit in fits)
    }
    is_plain = size == 1 and isinstance(fits[0], PooledResults)
    notes = [note for fit in fits for note in fit.description.notes if not note.startswith("Nothing needed")]
    if len(counts := {fit.nobs or 0 for fit in fits}) > 1:
        notes.append(f"The fits used from {min(counts)} to {max(counts)} rows.")
    title = given.provenance.title
    text = f"{given.m} completed data sets were supplied ({title[:1].lower()}{title[1:]})"
    if size > 1:
        text += f". Values still missing were imputed {size} times in each, with Rubin's (2003) nested rules"
    complete = first.nobs_complete
    if analysis is not None:
        cells, is_complete = given.cells(0), np.zeros(len(given.data), dtype=bool)
        is_complete[analysis.source.rows[analysis.complete]] = True
        for label in cells:
            is_complete[cells[label].index] &= str(label) not in analysis.variables
        complete = int(is_complete.sum())
    return replace(
        first,
        nobs=min(counts) or None,
        nobs_complete=complete,
        helpers={"Imputed data": text, **helpers},
        statistics=figures,
        seed=None if is_plain or first.seed is None else seed,
        notes=list(dict.fromkeys(notes)),
        assumption=" ".join(filter(None, [POOLING_ASSUMPTION, first.assumption])),
    )
