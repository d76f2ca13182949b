import numpy as np
import pandas as pd
import pytest

import smmissing as smm
from tests.models.survival_data import cohort, without

FORMULA = "Surv(time, event) ~ arm + z"


def trial(n, log_ratio):
    """Return a trial in which dropout multiplies the hazard in arm 1, with and without the later times."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"arm": np.arange(n) % 2, "z": rng.normal(size=n)})
    own, leaves = rng.exponential(size=n) * np.exp(0.6 * data.arm - data.z / 2), rng.exponential(1.5, n)
    own = np.where(own < leaves, own, leaves + (own - leaves) * np.exp(-log_ratio * data.arm))
    return [data.assign(time=np.minimum(own, end), event=own < end) for end in (np.minimum(leaves, 2), 2)]


def test_the_true_ratio_recovers_the_fit_with_full_follow_up():
    seen, whole = trial(2000, 1.5)
    model = smm.cox(FORMULA, seen)
    table = smm.censoring_tipping_point(model, "arm", by="arm", grid=[0, 1.5], exact=True, m=10, rng=0).table
    at_zero, at_truth = table.iloc[0], table.iloc[1]
    ordinary, truth = model.fit("cc"), smm.cox(FORMULA, whole).fit("cc").params["arm"]
    assert at_zero.estimate == pytest.approx(ordinary.params["arm"], abs=0.025)
    assert at_zero.std_error == pytest.approx(ordinary.bse["arm"], rel=0.2)
    assert at_truth.estimate == pytest.approx(truth, abs=0.04) and truth > at_zero.estimate + 0.25


def test_a_restricted_mean_tips_and_planned_ends_are_left_alone():
    model = smm.kaplan_meier("Surv(time, event) ~ arm", trial(400, 0)[0], horizon=1.5)

    def tipping(**options):
        return smm.censoring_tipping_point(
            model, lambda fit: fit.rmst(contrast="difference"), subgroup="arm == 1", m=6, rng=0, **options
        )

    found = tipping()
    assert 0 < found.significance < found.sign and found.table.estimate.is_monotonic_decreasing
    assert tipping(until=0.2, grid=[0, 3]).table.estimate.iloc[-1] > 0
    with pytest.raises(smm.DataError, match="No row is censored early"):
        tipping(until="time")


def test_imputed_covariates_and_competing_events_are_carried_along():
    fit = smm.cox("Surv(exit, status) ~ x + arm", without(cohort(400), "x"), cause=1).fit(m=8, rng=0)
    table = smm.censoring_tipping_point(fit, "arm", subgroup="arm == 1", grid=[0, 2], m=8, rng=0).table
    assert table.estimate[0] == pytest.approx(fit.params["arm"], abs=0.06)
    assert table.estimate[1] > table.estimate[0] + 0.1
    with pytest.raises(TypeError, match="by mi or cc"):
        smm.censoring_tipping_point(fit.model.fit("ipw"), "arm")
