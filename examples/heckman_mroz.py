"""Wages of married women, which are seen only for those who work (Mroz 1987).

Run it to print the fits and to write heckman_mroz.png in the current directory.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import smmissing as smm

data = smm.datasets.load("mroz")
formula = "lwage ~ educ + exper + I(exper ** 2)"
# Other income, age and children are taken to affect whether a woman works, but not her wage.
selection = "educ + exper + I(exper ** 2) + nwifeinc + age + kidslt6 + kidsge6"
model = smm.heckman(formula, selection, data)
result = model.fit(method="ml")
print(result.summary())
print(model.fit(method="twostep").summary())

typical = pd.DataFrame({"educ": np.arange(5, 18)}).assign(**data.drop(columns="educ").median())
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

works = result.get_prediction(typical, which="probability").summary_frame()
left.fill_between(typical.educ, works.mean_ci_lower, works.mean_ci_upper, alpha=0.2)
left.plot(typical.educ, works["mean"])
left.set(xlabel="Years of education", ylabel="Probability of working", ylim=(0, 1))

for which, label, style in [("selected", "If she works", "-"), ("unselected", "If she does not", "--")]:
    wage = result.get_prediction(typical, which=which).summary_frame()
    right.fill_between(typical.educ, wage.mean_ci_lower, wage.mean_ci_upper, alpha=0.2)
    right.plot(typical.educ, wage["mean"], style, label=label)
right.set(xlabel="Years of education", ylabel="Log hourly wage on offer")
right.legend(frameon=False)
figure.suptitle(f"A woman with median covariates, with 95% intervals (rho = {result.rho:.2f})")
figure.savefig("heckman_mroz.png", dpi=120)
