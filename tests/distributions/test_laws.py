"""Each conditional law: its derivatives, its normalisation, its quantiles and its random walk."""

import numpy as np
import pytest
from scipy import stats

from smmissing.distributions.catalogue import ObservedVariable, density_ratio, hurdle, multinomial, two_part
from smmissing.distributions.censored import Censored
from smmissing.distributions.counts import LognormalCount, NegativeBinomialCount
from smmissing.distributions.family import FamilyLaw, QuasiLaw
from smmissing.distributions.location import Location
from smmissing.distributions.possible_values import PossibleValues
from smmissing.distributions.regression import ConditionalModel, Observations
from smmissing.distributions.scales import Scale
from smmissing.distributions.ties import is_lumpy
from smmissing.joint.choice.flexible import best_scale, spline_errors
from smmissing.numerics.families import resolve_family

RNG = np.random.default_rng(0)
N = 300
POSITIVE = RNG.gamma(4, size=N)
COUNTS = RNG.poisson(POSITIVE) * 1.0
BINARY = (POSITIVE > 4) * 1.0
HEAPED = POSITIVE * BINARY
WIDE = np.round(10 * np.log(POSITIVE), 1)
COLUMNS = np.vstack([np.ones(N), RNG.normal(size=(2, N))])
WEIGHTS = RNG.uniform(0.5, 2, N)


def location(lower=-np.inf, upper=np.inf, flexible=False, varying=False):
    scale = Scale(lower, upper).standardised(POSITIVE)
    errors = spline_errors(scale.forward(POSITIVE)[0], np.ones(N), scale) if flexible else None
    return Location(scale, errors, varying), POSITIVE


CONTINUOUS = {
    "normal": location(),
    "lognormal": location(0.0),
    "reflected": location(upper=30.0),
    "bounded, varying": location(0.0, 30.0, varying=True),
    "flexible": location(flexible=True),
    "flexible, log, varying": location(0.0, flexible=True, varying=True),
}
FINITE = {
    "logistic": (multinomial(ObservedVariable("b", 1 + BINARY)), 1 + BINARY),
    "multinomial": (multinomial(ObservedVariable("g", COUNTS % 4)), COUNTS % 4),
    "tilted": (density_ratio(ObservedVariable("k", COUNTS), ("value", "rank", "squared rank")), COUNTS),
    "tilted cells": (density_ratio(ObservedVariable("h", HEAPED), ("value", "commonest value")), HEAPED),
    "smooth tails": (
        density_ratio(ObservedVariable("s", WIDE, reach=PossibleValues.learn(WIDE)), ("value", "rank")),
        WIDE,
    ),
}
TWO_PART = {
    "floor": (two_part(ObservedVariable("h", HEAPED)), HEAPED),
    "ceiling, varying": (two_part(ObservedVariable("h", -HEAPED)).varied(varying_spread=True), -HEAPED),
}
CENSORED = {
    "detection limit": (Censored(Scale(0.0).standardised(POSITIVE), (4, np.inf), (0, np.inf)), HEAPED),
    "both ends": (Censored(Scale().standardised(POSITIVE), (2, 6), (2, 6)), POSITIVE.clip(2, 6)),
}
FAMILIES = {
    name: (FamilyLaw(resolve_family(name), y), y)
    for name, y in [("gamma", POSITIVE), ("poisson", COUNTS), ("negative_binomial", COUNTS)]
} | {
    "quasi": (QuasiLaw(resolve_family("poisson"), POSITIVE), POSITIVE),
    "shifted": (NegativeBinomialCount(COUNTS + 1), COUNTS + 1),
    "hurdle": (hurdle(ObservedVariable("k", COUNTS)), COUNTS),
    "lognormal count": (LognormalCount(COUNTS + 1), COUNTS + 1),
}
LAWS = CONTINUOUS | FINITE | TWO_PART | CENSORED | FAMILIES


def fitted(law, y):
    cases = Observations(y, COLUMNS, WEIGHTS)
    regression = ConditionalModel.start(law, cases, has_intercept=True)
    noise = np.random.default_rng(1).normal(size=len(regression.initial))
    return regression, cases, regression.fit(cases) + 0.03 * noise


def one_row(law, y, size):
    regression, cases, params = fitted(law, y)
    eta, shape = regression.predictors(params, cases)
    return np.repeat(eta[:, :1], size, axis=1), shape


@pytest.mark.parametrize("name", LAWS)
def test_derivatives_equal_numerical_ones(name):
    regression, cases, params = fitted(*LAWS[name])
    pairs = [
        (regression.evaluate(params + step, cases), regression.evaluate(params - step, cases))
        for step in 1e-6 * np.eye(len(params))
    ]
    gradient = regression.evaluate(params, cases)[1]
    np.testing.assert_allclose(gradient, [(up[0] - down[0]) / 2e-6 for up, down in pairs], atol=1e-4)
    np.testing.assert_allclose(regression.scores(params, cases) @ WEIGHTS, gradient, atol=1e-8)
    hessian = np.array([(up[1] - down[1]) / 2e-6 for up, down in pairs])
    np.testing.assert_allclose(regression.information(params, cases), -hessian, atol=2e-3)
    at, law = (cases.y, *regression.predictors(params, cases)), regression.law
    whole = law.information(*at, np.ones(len(cases.y))).eta
    np.testing.assert_allclose(law.curvature(*at, len(whole) - 1), whole[-1, -1], atol=1e-9)
    if (curvature := law.scores(*at).curvature) is not None:
        np.testing.assert_allclose(curvature, whole[0, 0], atol=1e-9)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_density_integrates_to_its_quantiles(name):
    law, y = CONTINUOUS[name]
    normal = np.linspace(-2.5, 2.5, 4001)
    eta, shape = one_row(law, y, len(normal))
    points = law.quantile(normal, eta, shape)
    density = np.exp(law.log_density(points, eta, shape))
    mass = np.cumsum(np.diff(points) * (density[1:] + density[:-1]) / 2)
    np.testing.assert_allclose(mass, stats.norm.cdf(normal[1:]) - stats.norm.cdf(-2.5), atol=1e-3)


@pytest.mark.parametrize("name", FINITE)
def test_draws_follow_the_probabilities(name):
    law, y = FINITE[name]
    probabilities = np.exp(law.log_density(law.support, *one_row(law, y, len(law.support))))
    assert probabilities.sum() == pytest.approx(1)
    drawn = law.draw(*one_row(law, y, 20_000), np.random.default_rng(2))
    assert (set(drawn) <= set(y)) == (name != "smooth tails")
    assert drawn.mean() == pytest.approx(probabilities @ law.support, abs=4 * drawn.std() / 20_000**0.5)


def test_censored_law_puts_a_lognormal_tail_on_its_code():
    law, y = CENSORED["detection limit"]
    eta, shape = one_row(law, y, 3)
    latent = stats.lognorm(law.unit * np.exp(shape[0]), scale=law.scale.backward(eta[0, 0]))
    density = np.exp(law.log_density(np.array([0.0, 5, 9]), eta, shape))
    np.testing.assert_allclose(density, [latent.cdf(4), *latent.pdf([5, 9])])
    levels = latent.cdf([3.9, 4.1, 9])
    np.testing.assert_allclose(law.quantile(stats.norm.ppf(levels), eta, shape), [0, 4.1, 9])


@pytest.mark.parametrize("name", TWO_PART | CENSORED)
def test_parts_of_a_law_with_heaps_add_up_to_it(name):
    law, y = LAWS[name]
    normal = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    eta, shape = one_row(law, y, len(normal))
    parts = [
        law.quantile_within(np.full(20_000, k), normal, eta, shape) for k in range(len(law.point_masses) + 1)
    ]
    assert sum(np.exp(log_chance[0]) for _, log_chance in parts) == pytest.approx(1)
    by_parts = sum(np.mean(np.exp(log_chance) * values**2) for values, log_chance in parts)
    assert by_parts == pytest.approx(np.mean(law.quantile(normal, eta, shape) ** 2), rel=2e-3)


def test_hurdle_is_a_heap_beside_a_negative_binomial():
    law, y = FAMILIES["hurdle"]
    counts = np.arange(200.0)
    eta, shape = one_row(law, y, len(counts))
    size, on_heap = np.exp(-shape[0]), stats.logistic.cdf(eta[1, 0])
    expected = (1 - on_heap) * stats.nbinom.pmf(counts - 1, size, size / (size + np.exp(eta[0, 0])))
    expected[0] = on_heap
    np.testing.assert_allclose(np.exp(law.log_density(counts, eta, shape)), expected)
    normal = np.linspace(-3, 3, len(counts))
    assert (law.quantile(normal, eta, shape) == expected.cumsum().searchsorted(stats.norm.cdf(normal))).all()


@pytest.mark.parametrize(
    ("values", "passes"),
    [
        (WIDE, [True, True]),
        (np.round(3 * HEAPED), [False, True]),
        (np.minimum(WIDE, 20), [True, False]),
        (np.minimum(COUNTS, 10), [False, False]),
        (np.arange(N) - 99.0, [False, False]),
        (np.r_[HEAPED, 9999], [False, False]),
    ],
)
def test_a_tilt_passes_only_thin_ends_and_keeps_the_precision(values, passes):
    possible = PossibleValues.learn(values)
    cells = density_ratio(ObservedVariable("x", values, reach=possible)).cells
    drawn = cells.donate(np.arange(len(cells)).repeat(200), np.random.default_rng(0))
    assert [drawn.min() < values.min(), drawn.max() > values.max()] == passes
    assert cells.counts.sum() == pytest.approx(len(values))
    np.testing.assert_allclose(possible.snap(drawn), drawn)


def test_a_percentage_stays_within_its_whole():
    shares = np.random.default_rng(0).beta(4, 1.5, N)
    assert [PossibleValues.learn(shares * whole).upper for whole in (1, 100)] == [1, 100]
    assert PossibleValues.learn(POSITIVE / POSITIVE.max() * 99).upper > 100


def test_lognormal_count_is_a_lognormal_rounded_down():
    law, y = FAMILIES["lognormal count"]
    counts = np.arange(400.0)
    eta, shape = one_row(law, y, len(counts))
    latent = stats.lognorm(np.exp(shape[0]), loc=1, scale=np.exp(eta[0, 0]))
    expected = latent.sf(counts) - latent.sf(counts + 1)
    np.testing.assert_allclose(np.exp(law.log_density(counts, eta, shape)), expected, rtol=1e-9)
    normal = np.linspace(-3, 3, len(counts))
    assert (law.quantile(normal, eta, shape) == np.floor(latent.ppf(stats.norm.cdf(normal)))).all()


@pytest.mark.parametrize("name", TWO_PART)
def test_two_part_quantiles_follow_its_heap_and_density(name):
    law, y = TWO_PART[name]
    uniform = (np.arange(20_000) + 0.5) / 20_000
    eta, shape = one_row(law, y, len(uniform))
    points = law.quantile(stats.norm.ppf(uniform), eta, shape)
    density, is_rest = np.exp(law.log_density(points, eta, shape)), points != 0
    assert (np.diff(points) >= 0).all()
    assert density[~is_rest][0] == pytest.approx(1 - is_rest.mean(), abs=1e-4)
    assert np.median(np.gradient(uniform[is_rest], points[is_rest]) / density[is_rest]) == pytest.approx(1)


@pytest.mark.parametrize(
    "name",
    [
        "normal",
        "lognormal",
        "flexible, log, varying",
        "tilted cells",
        "floor",
        "smooth tails",
        "hurdle",
        "detection limit",
        "both ends",
        "shifted",
        "lognormal count",
    ],
)
def test_walk_leaves_the_law_unchanged(name):
    law, y = LAWS[name]
    rng, (eta, shape) = np.random.default_rng(3), one_row(law, y, 10_000)
    values = law.draw(eta, shape, rng)
    for _ in range(15):
        proposal, hastings = law.walk(values, 0.7, rng)
        gain = law.log_density(proposal, eta, shape) - law.log_density(values, eta, shape) + hastings
        values = np.where(gain > -rng.standard_exponential(len(gain)), proposal, values)
    assert stats.ks_2samp(values, law.draw(eta, shape, rng), method="asymp").pvalue > 0.001


def test_spline_tail_that_keeps_rising_is_impossible():
    errors = location(flexible=True)[0].errors
    weights = errors.start()
    weights[-1] = 200
    assert errors.log_density(np.array([0.0, 50.0]), weights).max() == -np.inf


def test_best_scale_finds_a_shifted_logarithm():
    y = 5 + np.exp(0.5 * COLUMNS[1] + 0.8 * np.random.default_rng(4).normal(size=N))
    scale = best_scale(Observations(y, COLUMNS, np.ones(N)), np.unique(y))
    assert scale.lower == pytest.approx(5, abs=0.1)
    assert scale.upper == np.inf


def test_a_thinned_long_tail_is_given_no_bound():
    y = np.exp(0.7 * np.clip(np.random.default_rng(5).normal(size=N), -9, 2.4))
    assert best_scale(Observations(y, COLUMNS, np.ones(N)), np.unique(y)).upper == np.inf


def test_lumpy_variables_are_told_from_rounded_ones():
    assert is_lumpy(COUNTS)
    assert is_lumpy(np.minimum(POSITIVE, 7))
    assert not is_lumpy(POSITIVE.round(1))


@pytest.mark.parametrize("step", [1, 0.1, 0.25, 5, 1e-6])
def test_recording_precision_is_learned(step):
    possible = PossibleValues.learn(COUNTS * step)
    assert possible.step == pytest.approx(step)
    assert possible.snap(np.array([2.7 * step]))[0] == pytest.approx(3 * step)
    assert PossibleValues.learn(POSITIVE).step == 0
