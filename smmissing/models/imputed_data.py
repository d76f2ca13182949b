"""A model of data that are imputed already: implicates, plausible values, or a file from mice or Stata."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from smmissing.data.completion import complete_frame
from smmissing.data.splines import shared_knots
from smmissing.errors import SmmissingError, silenced
from smmissing.methods.single_imputation import NAMES
from smmissing.models.base import Model, Subject
from smmissing.parallel import resolve_seed
from smmissing.results.base import MarginsRequest, Results
from smmissing.results.combined import CombinedResults
from smmissing.results.imputations import Imputations
from smmissing.results.pooled import require_several
from smmissing.results.records import Extra, FitRequest

# The default number of nested imputations in all, and the fewest within each data set.
_NESTED_IN_ALL, _FEWEST_WITHIN = 40, 2


class ImputedModel(Model):
    """One model on each completed data set. Their splines have the same knots, so that they can be pooled.

    Parameters
    ----------
    make : callable
        Makes the model of a frame.
    imputations : Imputations
    """

    def __init__(self, make: Callable[[pd.DataFrame], Model], imputations: Imputations) -> None:
        require_several(imputations.m)
        self.imputations, self._original = imputations, None
        with shared_knots():
            self.models = [make(_sharing_columns(imputations, k)) for k in range(imputations.m)]
            # Plausible values, for one, have no observed value. A report then has no complete cases.
            with suppress(SmmissingError), silenced():
                self._original = make(imputations.data)
        first = self.models[0]
        super().__init__(first.endog_names, first.exog_names)
        self.source = first.source
        self.methods = {name: each for name, each in first.methods.items() if name not in ("bayes", *NAMES)}

    def __repr__(self) -> str:
        return f"{repr(self.models[0])[:-1]}; in each of {len(self.models)} completed data sets>"

    def fit(self, method: str | None = None, **options: Any) -> CombinedResults:
        """Fit each completed data set, and pool the fits by Rubin's rules.

        Parameters
        ----------
        method : str, optional
            How to deal with values that are still missing, within each data set; by default as the model
            would on a frame. Under ``"mi"``, ``m`` counts the imputations within each.
        **options
            Those of the method.

        Returns
        -------
        CombinedResults

        Examples
        --------
        >>> import smmissing as smm
        >>> imputations = smm.impute(smm.datasets.load("airquality"), m=5, rng=0)
        >>> smm.ols("Ozone ~ Solar_R + Wind", imputations).fit().m
        5
        """
        fit = self.models[0].fit  # type: ignore[attr-defined]
        usual = inspect.signature(fit).parameters["method"].default
        # A model whose default depends on its data shows it only by fitting.
        return self.run(method or usual or fit().request.method, options)

    def run(self, name: str, options: Mapping[str, Any]) -> CombinedResults:
        method = self.method(name)
        method.require_options(name, options)
        allowed, own, count = method.allowed(options), dict(options), len(self.models)
        if "m" in allowed and own.get("m") is None and not method.is_bootstrap(options):
            own["m"] = max(-(-_NESTED_IN_ALL // count), _FEWEST_WITHIN)
        seeds, seed = resolve_seed(options.get("rng"))
        fits = []
        for number, (model, child) in enumerate(zip(self.models, seeds.generate_state(count), strict=True)):
            try:
                fits.append(model.run(name, own | ({"rng": int(child)} if "rng" in allowed else {})))
            except SmmissingError as error:
                raise type(error)(f"In completed data set {number + 1} of {count}: {error}") from error
        result = CombinedResults(fits, self.imputations, self, seed)
        result.extras = _on_first_levels(result)
        result.request = FitRequest(name, {**options, **({"rng": seed} if "rng" in allowed else {})})
        return result

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        assert isinstance(result, CombinedResults)
        return result.margins(request)

    def subject(self, result: Results) -> Subject | None:
        assert isinstance(result, CombinedResults)
        first = result.fits[0]
        subject = (self._original or self.models[0]).subject(first)
        if subject is None or self._original is None:
            return subject and replace(subject, naive=None)
        is_cc = subject.naive is None and "cc" in self.methods
        return replace(subject, naive=partial(self._original.run, "cc", {})) if is_cc else subject


def _on_first_levels(result: CombinedResults) -> list[Mapping[str, Extra]]:
    """Line up the effects of clusters, which differ between data sets if membership was imputed."""
    levels = [{} if fit.analysis is None else fit.analysis.extra_levels for fit in result.fits]
    aligned: list[Mapping[str, Extra]] = []
    for number, extras in enumerate(result.extras):
        own, moved = levels[number * len(levels) // len(result.extras)], {}
        for key in own.keys() & extras.keys():
            positions = own[key].get_indexer(levels[0][key])
            moved[key] = np.where(positions < 0, np.nan, np.asarray(extras[key])[..., positions])
        aligned.append({**extras, **moved})
    return aligned


def _sharing_columns(imputations: Imputations, number: int) -> pd.DataFrame:
    """Return a completed frame that copies only the imputed columns."""
    cells, frame = imputations.cells(number), imputations.data.copy(deep=False)
    for label, column in complete_frame(frame[list(cells)], cells).items():
        frame.isetitem(frame.columns.get_loc(label), column.array)
    return frame
