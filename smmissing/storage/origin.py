"""What a loaded result does in place of the samplers and nuisance fits that were not stored."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from smmissing import __version__
from smmissing.errors import DataError, SmmissingError
from smmissing.margins.estimate import get_margeff
from smmissing.margins.population import find_population
from smmissing.methods.options import FrequentistOptions
from smmissing.models.base import Model
from smmissing.results.base import FittedModel, MarginsRequest, Results
from smmissing.results.records import Description, Estimates, FitRequest
from smmissing.results.weighted import WeightedResults
from smmissing.storage.models import with_names

#: In standard errors. Another platform stays far within this, and another seed does not.
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Origin:
    """The fit that gave a stored result. It is run again only when something needs its inner state."""

    model: Model
    request: FitRequest | None
    estimates: Estimates
    description: Description

    @cached_property
    def _again(self) -> Results:
        if self.request is None:
            self._refuse("cannot be repeated from what was stored")
        method, options = self.request.method, dict(self.request.options)
        if options.get("cov_type") == "bootstrap" and method != "mi":
            options = {k: v for k, v in options.items() if k not in FrequentistOptions.__annotations__}
        if "rng" not in self.model.method(method).allowed(options):
            options.pop("rng", None)
        options.pop("n_jobs", None)
        return with_names(self.model.source.namespace.remembered, partial(self.model.run, method, options))

    @cached_property
    def _is_reproduced(self) -> bool:
        again, errors = self._again, np.sqrt(np.diag(self.estimates.cov))
        if list(again.estimates.names) != list(self.estimates.names):
            return False
        gaps = [again.estimates.params - self.estimates.params]
        if "bootstrap" not in (self.description.cov_type or ""):
            gaps.append(again.bse.to_numpy() - errors)
        return bool((np.abs(gaps) <= _TOLERANCE * errors).all())

    def _has_same_weights(self) -> bool:
        try:
            return self._is_reproduced
        except SmmissingError:
            return False

    def _refuse(self, why: str) -> NoReturn:
        raise DataError(
            f"This needs the inner state of a fit by smmissing {self.description.version}, which in "
            f"{__version__} {why}. The stored numbers stand. For this step, make a new fit: "
            f"result.model.fit({self.description.method!r}, ...)."
        )

    def repeated(self) -> Results:
        """Return the live result, if it has the stored numbers."""
        if not self._is_reproduced:
            self._refuse("gives other numbers")
        return self._again

    def margins(self, result: Results, request: MarginsRequest) -> Results:
        """Return margins at the stored coefficients, even if today's nuisance models differ."""
        analysis, is_joint = result.analysis, getattr(result, "joint", None) is not None
        is_complete = analysis is None or not analysis.source.any_missing(analysis.covariates).any()
        if is_complete or not (is_joint or isinstance(result, WeightedResults)):
            return self.model.margins(result, request)
        result = copy.copy(result)
        if is_joint:
            result.__dict__["joint"] = vars(self._again)["joint"]
            note = f"The covariates' distribution was estimated anew by smmissing {__version__}."
            result.description = result.description.adding(notes=[note] * (not self._is_reproduced))
        elif not self._has_same_weights():
            note = (
                f"smmissing {__version__} fits other nuisance models, so these margins use the stored "
                "weights, and their standard errors take those as known."
            )
            result.description = result.description.adding(notes=[note])
            text = "the complete rows, by their inverse probability weights"
            population = replace(find_population(result), weighted=None, text=text)
            return get_margeff(result, population, replace(request, unconditional=True))
        return self.model.margins(result, request)


class NotStored:
    """Stands for an attribute of a result. Beyond its `known` parts, it is that of the repeated fit."""

    def __init__(self, origin: Origin, name: str, known: Mapping[str, Any] | None = None) -> None:
        vars(self).update(known or {})
        self._origin, self._name = origin, name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(getattr(self._origin.repeated(), self._name), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._origin.repeated(), self._name)(*arguments, **keywords)


class Unavailable(FittedModel):
    """Stands for a model that was not made again, and for whatever would have come from it."""

    def __init__(self, endog_names: str, exog_names: list[str], reason: str) -> None:
        super().__init__(endog_names, exog_names)
        self.reason = reason

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DataError(f"This result was loaded without its model. {self.reason}")

    margins = given = repeated = fit = _refuse
