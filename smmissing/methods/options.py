"""The options of each method, as types that editors show and that `fit` checks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from smmissing.joint.formula_plan import Models
from smmissing.joint.likelihood.selection_models import ByCoefficient, Formulas
from smmissing.parallel import Seed
from smmissing.results.base import Results


class NoOptions(TypedDict):
    pass


class CovarianceOptions(TypedDict, total=False):
    cov_type: str | None


class RandomOptions(TypedDict, total=False):
    rng: Seed
    n_jobs: int | None
    progress: bool | None


class FrequentistOptions(CovarianceOptions, RandomOptions, total=False):
    """What every frequentist method takes. Some keys go only with ``cov_type="bootstrap"``."""

    resamples: int | None
    cov_kwds: Mapping[str, Any]


class DropoutWeightOptions(FrequentistOptions, total=False):
    response: str | Mapping[str, str] | None
    truncate: float | None


class WeightOptions(DropoutWeightOptions, total=False):
    by_pattern: bool | None
    delta: Mapping[str, Any] | None


class WorkingOptions(TypedDict, total=False):
    working: str | Mapping[str, str] | None


class DoublyRobustOptions(WeightOptions, WorkingOptions):
    pass


class DoublyRobustDropoutOptions(DropoutWeightOptions, WorkingOptions):
    pass


class ImputationOptions(FrequentistOptions, total=False):
    m: int | None
    models: Models
    delta: Mapping[str, Any] | None


class JointOptions(TypedDict, total=False):
    models: Models
    selection: Formulas | None
    fixed: ByCoefficient | None


class LikelihoodOptions(JointOptions, FrequentistOptions):
    pass


class ChainOptions(RandomOptions, total=False):
    draws: int
    chains: int


class BayesOptions(JointOptions, ChainOptions, total=False):
    priors: Mapping[str, Any] | None
    selection_priors: ByCoefficient | None


@dataclass(frozen=True)
class Method:
    """A function that fits, with the TypedDict of the options that a model lets it have."""

    fit: Callable[..., Results]
    options: type = NoOptions

    def is_bootstrap(self, given: Mapping[str, object]) -> bool:
        return given.get("cov_type") == "bootstrap" and "resamples" in self.options.__annotations__

    def allowed(self, given: Mapping[str, object]) -> list[str]:
        """Return the names of the options, with those of the bootstrap if `given` asks for it."""
        own = inspect.signature(self.fit).parameters
        return [
            name
            for name in self.options.__annotations__
            if name in own
            or name not in FrequentistOptions.__annotations__
            or (self.is_bootstrap(given) and name != "cov_kwds")
        ]

    def require_options(self, label: str, given: Mapping[str, object]) -> None:
        """Raise a TypeError that lists the real options, if one of `given` is not among them."""
        allowed = self.allowed(given)
        for name in given:
            if name not in allowed:
                hint = " It goes with cov_type='bootstrap'." * (name in self.options.__annotations__)
                raise TypeError(
                    f"method={label!r} has no option {name!r}.{hint} "
                    + (f"Its options are: {', '.join(allowed)}." if allowed else "It has no options.")
                )
