"""Beat the Blues: a computer therapy for depression against usual care, with half of the patients lost.

The outcome is the Beck Depression Inventory at 2, 3, 5 and 8 months; lower is better. The script goes from
the raw data to one report, ``btheb.html``, with the primary analysis and its sensitivity analyses.
"""

import pandas as pd

import smmissing as smm

trial = smm.datasets.load("btheb")
trial["treatment"] = pd.Categorical(trial.treatment, ["TAU", "BtheB"])

# The analysis plan names the covariance structures to fall back on, should the first not converge.
model = smm.mmrm(
    "bdi ~ (bdi_pre + treatment) * C(month) + drug",
    trial,
    groups="id",
    time="month",
    cov_struct=["unstructured", "heterogeneous_toeplitz", "heterogeneous_ar1", "exchangeable"],
)

# The primary analysis assumes that patients who left went on like similar patients in their own arm.
primary = model.fit(df="kenward_roger")
print(primary.means("treatment", weights="observed").round(2))

# These assume instead that they lost the therapy's benefit at once, or kept what they had gained.
usual_care = {"treatment": "TAU"}
jump = model.fit("conditional_mean", assume="jump_to_reference", reference=usual_care)
increments = model.fit("mi", assume="copy_increments", reference=usual_care, rng=0)

# How far would each arm's unseen scores have to move to change the verdict at the last visit?
tipping = smm.tipping_point(
    model,
    lambda fit: fit.contrasts("treatment").loc[8],
    "bdi",
    by="treatment",
    method="conditional_mean",
    label="BtheB - TAU at month 8",
)
print(tipping.tipping.round(1))

further = {"Jump to reference": jump, "Copy increments": increments, "Tipping points": tipping}
report = smm.report(primary, title="Beat the Blues", also=further)
report.save("btheb.html")
print(report.dropout.round(1), report.methods, sep="\n")
