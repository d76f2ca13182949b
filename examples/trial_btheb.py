"""Beat the Blues: a computer therapy for depression against usual care, with half of the patients lost.

The outcome is the Beck Depression Inventory at 2, 3, 5 and 8 months; lower is better.
"""

import pandas as pd

import smmissing as smm

trial = smm.datasets.load("btheb")
trial["treatment"] = pd.Categorical(trial.treatment, ["TAU", "BtheB"])
print(trial.pivot_table(index="month", columns="treatment", values="bdi", aggfunc="count", observed=True))

model = smm.mmrm("bdi ~ bdi_pre + treatment * C(month)", trial, groups="id", time="month")

# The first two assume that patients who left went on like similar patients who stayed in the same arm.
# The third assumes that they lost any benefit of the therapy on leaving.
fits = {
    "mixed model": model.fit(),
    "imputation": model.fit("mi", rng=0),
    "jump to reference": model.fit("mi", assume="jump_to_reference", reference={"treatment": "TAU"}, rng=0),
}
effects = pd.concat({name: fit.contrasts("treatment") for name, fit in fits.items()}, names=["analysis"])
print(effects[["estimate", "conf_low", "conf_high", "p_value"]].round(2))

# How much worse would the therapy arm's unseen scores have to be to erase its advantage at 3 months?
at_three_months = "treatment[T.BtheB] + treatment[T.BtheB]:C(month)[T.3]"
print(smm.tipping_point(fits["imputation"], at_three_months, "bdi", subgroup="treatment == 'BtheB'"))
