"""The distributions that users can name, and the one that each kind of variable starts with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from smmissing.distributions.base import Law
from smmissing.distributions.bins import Bins, cell_edges, with_tails
from smmissing.distributions.censored import censored_laws
from smmissing.distributions.counts import LognormalCount, NegativeBinomialCount, PoissonCount
from smmissing.distributions.discrete import Discrete
from smmissing.distributions.family import Logistic
from smmissing.distributions.location import Location
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.scales import Scale
from smmissing.distributions.ties import commonest, is_count, is_lumpy
from smmissing.distributions.two_part import PointMass, TwoPart
from smmissing.errors import DataError
from smmissing.numerics.families import Family

#: The summaries of a value on which the predictors of a density-ratio model may act.
STATISTICS = ("value", "commonest value", "rank", "squared rank")
_WINSORISED = 2.5  # in standard deviations


@dataclass(frozen=True, eq=False)
class ObservedVariable:
    """What is known of a variable before any model is fitted.

    Attributes
    ----------
    observed : ndarray
        Its observed values, without NaN.
    labels : tuple of str or None
        The name of each distinct value, if it is used as categories.
    domain : tuple of float
        Where the formula's terms are defined.
    reach : PossibleValues or None
        The values that the tails of a density-ratio model may take. Without it, only observed ones.
    """

    name: str
    observed: np.ndarray
    labels: tuple[str, ...] | None = None
    is_ordered: bool = True
    domain: tuple[float, float] = (-np.inf, np.inf)
    reach: PossibleValues | None = None
    is_outcome: bool = False

    @cached_property
    def cells(self) -> Bins:
        """The support of a density-ratio model."""
        edges = None if self.labels else cell_edges(self.observed)
        return (
            Bins(self.observed, edges) if self.reach is None else with_tails(self.observed, edges, self.reach)
        )


def normal(target: ObservedVariable) -> Location:
    """Normal errors, on the log scale if the formula needs the variable to be positive."""
    lower, upper = target.domain
    inside = Scale(
        lower if lower < target.observed.min() else -np.inf,
        upper if upper > target.observed.max() else np.inf,
    )
    return Location(inside.standardised(target.observed))


def lognormal(target: ObservedVariable) -> Location:
    count = int((target.observed <= 0).sum())
    if count:
        raise DataError(
            f"{target.name!r} is zero or negative in {count} rows, so not lognormal. Use law='auto'."
        )
    return Location(Scale(lower=0.0).standardised(target.observed))


def multinomial(target: ObservedVariable) -> Law:
    distinct = np.unique(target.observed)
    return Logistic(distinct) if len(distinct) == 2 else Discrete.multinomial(target.observed, target.labels)


def density_ratio(target: ObservedVariable, statistics: Sequence[str] = ("value",)) -> Discrete:
    """The observed distribution, times a log-linear function of some `STATISTICS` (Rathouz and Gao 2009).

    Those that add nothing to the earlier ones are left out.
    """
    observed, cells = target.observed, target.cells
    share = cells.counts / cells.counts.sum()
    scores = ndtri(np.cumsum(share) - share / 2)
    is_commonest = (np.arange(len(cells)) == cells.locate(commonest(observed))) * 1.0
    # An outlying outcome must not drag its imputed covariates out to their extremes.
    limit = _WINSORISED * observed.std() if target.is_outcome else np.inf
    value = (cells.means - observed.mean()).clip(-limit, limit)
    offered = dict(zip(STATISTICS, (value, is_commonest, scores, scores**2), strict=True))
    # Orthonormal statistics nest each model in the next, and suit one prior.
    basis, names = np.ones((len(cells), 1)), list[str]()
    for name in statistics:
        centred = offered[name] - offered[name] @ share
        own = centred - basis @ (centred * share @ basis)
        if own**2 @ share > 1e-6 * (centred**2 @ share):
            basis, names = np.column_stack([basis, own / np.sqrt(own**2 @ share)]), [*names, name]
    kind = "ordinal" if target.labels else "density ratio"
    return Discrete(cells, basis[:, 1:], tuple(names), f"{kind} in the {' and '.join(names)}")


def _richer_density_ratio(target: ObservedVariable) -> Discrete:
    counts = target.cells.counts
    has_point_mass = counts.max() > counts.sum() / 4 or (target.cells.is_binned and is_lumpy(target.observed))
    return density_ratio(target, ("value", "commonest value" if has_point_mass else "rank"))


def two_part(target: ObservedVariable) -> TwoPart:
    """A point mass at the least or the greatest value, and a lognormal distance from it."""
    observed, mass = target.observed, float(commonest(target.observed)) + 0.0  # never -0 in a name
    rest = observed[observed != mass]
    if len(np.unique(rest)) < 2 or rest.min() < mass < rest.max():
        raise DataError(
            f"A two-part distribution needs a commonest value at one end and several others, but that of "
            f"{target.name!r} is {mass:g}, in a range of {observed.min():g} to {observed.max():g}. "
            "Use law='auto'."
        )
    # A draw must not be rounded on to the point mass.
    margin = PossibleValues.learn(observed).step / 2
    scale = Scale(lower=mass + margin) if mass < rest.min() else Scale(upper=mass - margin)
    return TwoPart(mass, scale.standardised(rest))


def censored(target: ObservedVariable, on_log_scale: bool) -> Law:
    for law in censored_laws(target.observed):
        if law.scale.is_linear != on_log_scale:
            return law
    raise DataError(
        f"A censored distribution needs a point mass at an end of {target.name!r}, and over ten other "
        f"{'positive ' * on_log_scale}values without one. Use law='auto'."
    )


def poisson(target: ObservedVariable) -> Law:
    return PoissonCount(_counts(target))


def negative_binomial(target: ObservedVariable) -> Law:
    return NegativeBinomialCount(_counts(target))


def lognormal_count(target: ObservedVariable) -> Law:
    return LognormalCount(_counts(target))


def _counts(target: ObservedVariable) -> np.ndarray:
    if not is_count(target.observed):
        raise DataError(
            f"{target.name!r} has negative or fractional values, so no distribution for counts suits it."
        )
    return target.observed


def hurdle(target: ObservedVariable) -> Law:
    """A point mass at the least count, and a negative binomial distribution for the others."""
    least = float(_counts(target).min())
    rest = target.observed[target.observed > least]
    if rest.min() != least + 1 or np.ptp(rest) == 0:
        raise DataError(
            f"A hurdle distribution needs counts of {least + 1:g} and above, but {target.name!r} runs from "
            f"{rest.min():g} to {rest.max():g} beside its point mass at {least:g}. Use law='auto'."
        )
    return PointMass(least, NegativeBinomialCount(rest), least + 1)


def plain(target: ObservedVariable) -> Law:
    """Logistic for two values, multinomial for categories, else normal."""
    return multinomial(target) if target.labels or len(np.unique(target.observed)) == 2 else normal(target)


def automatic(target: ObservedVariable) -> Law:
    """The simplest distribution that suits the kind of values. The data may then call for a richer one."""
    if len(np.unique(target.observed)) == 2 or not target.is_ordered:
        return multinomial(target)
    observed = target.observed
    if target.labels or is_lumpy(observed):
        return density_ratio(target)
    # Values imputed with too short a tail would hide from later comparisons that it is long.
    is_likelier = (
        observed.min() > 0 and np.log(observed).std() * np.exp(np.log(observed).mean()) < 0.9 * observed.std()
    )
    return lognormal(target) if is_likelier and target.domain[1] == np.inf else normal(target)


def outside_family(target: ObservedVariable, family: Family, has_offset: bool) -> Law | None:
    """Return a better distribution for an outcome whose values its family cannot have produced.

    Such are a binary outcome in a linear model, and an amount in a Poisson one. The analysis needs only
    their mean, but imputing a covariate needs their distribution.
    """
    observed = target.observed
    is_amount = family.discrete and (observed % 1 != 0).any()
    if is_amount and family.link.name == "log" and observed.min() > 0 and not is_lumpy(observed):
        return lognormal(target)
    if (is_amount or family.linear) and not has_offset and is_lumpy(observed):
        return automatic(target)
    return None


#: Each name that ``smmissing.covariate(law=...)`` takes.
LAWS: dict[str, Callable[[ObservedVariable], Law]] = {
    "auto": automatic,
    "plain": plain,
    "normal": normal,
    "lognormal": lognormal,
    "flexible": normal,
    "ordinal": density_ratio,
    "tilted": _richer_density_ratio,
    "multinomial": multinomial,
    "two_part": two_part,
    "censored": lambda target: censored(target, on_log_scale=False),
    "censored_lognormal": lambda target: censored(target, on_log_scale=True),
    "hurdle": hurdle,
    "poisson": poisson,
    "negative_binomial": negative_binomial,
    "lognormal_count": lognormal_count,
}
#: The distributions that make sense for categories.
FOR_CATEGORIES = ("auto", "plain", "ordinal", "tilted", "multinomial")
