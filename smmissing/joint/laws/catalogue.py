"""The laws that users can name, and the one that each kind of variable starts with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from smmissing.errors import DataError
from smmissing.joint.laws.base import Law
from smmissing.joint.laws.cells import MOST_CELLS, Cells, cell_edges, with_tails
from smmissing.joint.laws.censored import Censored
from smmissing.joint.laws.counts import LognormalCount, NegativeBinomial, Poisson
from smmissing.joint.laws.discrete import Discrete
from smmissing.joint.laws.family import Logistic
from smmissing.joint.laws.location import Location
from smmissing.joint.laws.scales import Scale
from smmissing.joint.laws.two_part import Heaped, TwoPart
from smmissing.joint.possible import Possible
from smmissing.numerics.families import Family

_FEWEST_FOR_TAIL = 5


@dataclass(frozen=True, eq=False)
class Target:
    """What is known of a variable before any model is fitted.

    Attributes
    ----------
    observed : ndarray
        Its observed values, without NaN.
    labels : tuple of str or None
        The name of each distinct value, if it is used as categories.
    domain : tuple of float
        Where the formula's terms are defined.
    reach : Possible or None
        The values that the tails of a tilted law may take. Without it, only observed ones.
    """

    name: str
    observed: np.ndarray
    labels: tuple[str, ...] | None = None
    is_ordered: bool = True
    domain: tuple[float, float] = (-np.inf, np.inf)
    reach: Possible | None = None


def normal(target: Target) -> Location:
    """Normal errors, on the log scale if the formula needs the variable to be positive."""
    lower, upper = target.domain
    inside = Scale(
        lower if lower < target.observed.min() else -np.inf,
        upper if upper > target.observed.max() else np.inf,
    )
    return Location(inside.standardised(target.observed))


def lognormal(target: Target) -> Location:
    count = int((target.observed <= 0).sum())
    if count:
        raise DataError(
            f"{target.name!r} is zero or negative in {count} rows, so not lognormal. Use law='auto'."
        )
    return Location(Scale(lower=0.0).standardised(target.observed))


def multinomial(target: Target) -> Law:
    distinct = np.unique(target.observed)
    return Logistic(distinct) if len(distinct) == 2 else Discrete.multinomial(target.observed, target.labels)


def tilted(target: Target, richness: int = 1) -> Discrete:
    """The observed distribution, tilted by the value and, when richer, by further summaries of it."""
    observed, edges = target.observed, None if target.labels else cell_edges(target.observed)
    cells = Cells(observed, edges) if target.reach is None else with_tails(observed, edges, target.reach)
    share = cells.counts / cells.counts.sum()
    scores = ndtri(np.cumsum(share) - share / 2)
    offered = {"value": cells.means}
    if share.max() > 0.25 or (edges is not None and is_lumpy(observed)):
        offered["commonest value"] = np.arange(len(cells)) == cells.locate(_commonest(observed))
    offered |= {"rank": scores, "squared rank": scores**2}
    names = tuple(offered)[: min(richness, len(cells) - 1)]
    # Orthonormal statistics nest each model in the next, and suit one prior.
    weighted = np.sqrt(share)[:, None] * np.column_stack(
        [np.ones(len(cells)), *(offered[name] for name in names)]
    )
    weighted[:, 1:] -= np.outer(weighted[:, 0], weighted[:, 0] @ weighted[:, 1:])
    basis, triangle = np.linalg.qr(weighted)
    statistics = (basis * np.where(np.diag(triangle) < 0, -1, 1))[:, 1:] / np.sqrt(share)[:, None]
    kind = (
        "ordinal" if target.labels else "observed values" + " with smooth tails" * (cells.basis is not None)
    )
    return Discrete(cells, statistics, names, f"{kind}, tilted by {' and '.join(names)}")


def _commonest(observed: np.ndarray) -> Any:
    distinct, counts = np.unique(observed, return_counts=True)
    return distinct[counts.argmax()]


def two_part(target: Target) -> TwoPart:
    """A heap at the least or the greatest value, and a lognormal distance from it."""
    observed, heap = target.observed, float(_commonest(target.observed)) + 0.0  # never -0 in a name
    rest = observed[observed != heap]
    if len(np.unique(rest)) < 2 or rest.min() < heap < rest.max():
        raise DataError(
            f"A two-part law needs a commonest value at one end and several others, but that of "
            f"{target.name!r} is {heap:g}, in a range of {observed.min():g} to {observed.max():g}. "
            "Use law='auto'."
        )
    # A draw must not be rounded on to the heap.
    margin = Possible.learn(observed).step / 2
    scale = Scale(lower=heap + margin) if heap < rest.min() else Scale(upper=heap - margin)
    return TwoPart(heap, scale.standardised(rest))


def _censored_laws(observed: np.ndarray) -> list[Law]:
    """Normal laws, on the variable's own scale and the log scale, censored at each well filled end."""
    distinct, counts = np.unique(observed, return_counts=True)
    is_filled = _is_well_filled(counts[[0, -1]], len(observed))
    codes = np.where(is_filled, distinct[[0, -1]], [-np.inf, np.inf])
    rest = observed[~np.isin(observed, codes)]
    inner, is_heap = np.unique(rest), is_filled & (counts[[0, -1]] > 1.5 * np.quantile(counts, 0.85))
    if not is_heap.any() or len(inner) <= 10 or (len(inner) > MOST_CELLS and is_lumpy(rest)):
        return []
    # The code may lie well past the limit, as half a detection limit does. No draw is rounded on to it.
    gaps = Possible.learn(rest).step or np.abs(inner[[2, -3]] - inner[[0, -1]])
    low, high = np.where(is_filled, np.clip(inner[[0, -1]] + gaps * np.array([-0.5, 0.5]), *codes), codes)
    scales = [Scale(), Scale(lower=0.0)] if (low if is_filled[0] else inner[0]) > 0 else [Scale()]
    return [Censored(scale.standardised(rest), (low, high), (codes[0], codes[1])) for scale in scales]


def _is_well_filled(count: Any, size: int) -> Any:
    """Whether so many rows share an extreme value that it ends the scale, which nothing may pass."""
    return count > max(0.03 * size, 2)


def poisson(target: Target) -> Law:
    return Poisson(_counts(target))


def negative_binomial(target: Target) -> Law:
    return NegativeBinomial(_counts(target))


def lognormal_count(target: Target) -> Law:
    return LognormalCount(_counts(target))


def _counts(target: Target) -> np.ndarray:
    if not _is_count(target.observed):
        raise DataError(f"{target.name!r} has negative or fractional values, so no law for counts suits it.")
    return target.observed


def _is_count(observed: np.ndarray) -> bool:
    return bool(observed.min() >= 0 and not (observed % 1).any())


def hurdle(target: Target) -> Law:
    """A heap at the least count, and a negative binomial law for the others."""
    least = float(_counts(target).min())
    rest = target.observed[target.observed > least]
    if rest.min() != least + 1 or np.ptp(rest) == 0:
        raise DataError(
            f"A hurdle law needs counts of {least + 1:g} and above, but {target.name!r} runs from "
            f"{rest.min():g} to {rest.max():g} beside its heap at {least:g}. Use law='auto'."
        )
    return Heaped(least, NegativeBinomial(rest), least + 1)


def _count_laws(counts: np.ndarray, origin: float) -> list[Law]:
    """Return the laws that could give counts of this dispersion. A Poisson law starts at `origin`."""
    dispersion = counts.var() / (counts.mean() - counts.min())
    suits = {
        Poisson(counts, origin): dispersion < 3,
        NegativeBinomial(counts): dispersion > 1.3,
        LognormalCount(counts): dispersion > 2,
    }
    return [law for law in suits if suits[law]]


def smooth_rivals(target: Target) -> list[Law]:
    """Laws for counts and heaps that, unlike a tilt of the observed values, reach beyond them."""
    observed, laws = target.observed, []
    if target.labels or len(np.unique(observed)) < _FEWEST_FOR_TAIL:
        return []
    if _is_count(observed) and not _is_well_filled((observed == observed.max()).sum(), len(observed)):
        laws += _count_laws(observed, 0.0)
        least = float(observed.min())
        if (observed == least).sum() > 1.5 * (observed == least + 1).sum() > 0:
            laws += [
                Heaped(least, law, least + 1) for law in _count_laws(observed[observed > least], least + 1)
            ]
    heap = _commonest(observed)
    is_at_end = heap in (observed.min(), observed.max())
    rest = observed[observed != heap]
    if is_at_end and is_lumpy(observed) and len(np.unique(rest)) > 10 and not is_lumpy(rest):
        laws.append(two_part(target))
    return laws + _censored_laws(observed) if is_lumpy(observed) else laws


def is_lumpy(observed: np.ndarray) -> bool:
    """Whether a numeric variable has few values, or ties that no density could give."""
    counts = np.sort(np.unique(observed, return_counts=True)[1])
    if len(counts) <= min(MOST_CELLS, len(observed) / 4):
        return True
    typical = counts[int(0.85 * (len(counts) - 1))]
    return bool(counts[-1] >= max(6, 0.03 * len(observed), min(4 * typical, 0.15 * len(observed))))


def is_crowded(values: np.ndarray) -> bool:
    """Whether many rows share the few values at one end, on each of which a spline density could spike."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(max(counts[:3].sum(), counts[-3:].sum()) >= max(12, 0.075 * len(values)))


def plain(target: Target) -> Law:
    """Logistic for two values, multinomial for categories, else normal."""
    return multinomial(target) if target.labels or len(np.unique(target.observed)) == 2 else normal(target)


def automatic(target: Target) -> Law:
    """The simplest law that suits the kind of values. The data may then call for a richer one."""
    if len(np.unique(target.observed)) == 2 or not target.is_ordered:
        return multinomial(target)
    return tilted(target) if target.labels or is_lumpy(target.observed) else normal(target)


def outside_family(target: Target, family: Family, has_offset: bool) -> Law | None:
    """Return a law for an outcome whose values its family cannot have produced, if there is a better one.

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
LAWS: dict[str, Callable[[Target], Law]] = {
    "auto": automatic,
    "plain": plain,
    "normal": normal,
    "lognormal": lognormal,
    "flexible": normal,
    "ordinal": tilted,
    "tilted": lambda target: tilted(target, richness=2),
    "multinomial": multinomial,
    "two_part": two_part,
    "hurdle": hurdle,
    "poisson": poisson,
    "negative_binomial": negative_binomial,
    "lognormal_count": lognormal_count,
}
#: The laws that make sense for categories.
FOR_CATEGORIES = ("auto", "plain", "ordinal", "tilted", "multinomial")
