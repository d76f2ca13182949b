"""Does quitting smoking raise weight, if those not weighed again differ from the rest? (NHEFS.)

Run it to print the analyses and to write tipping_nhefs.png in the current directory.
"""

import matplotlib.pyplot as plt

import smmissing as smm

data = smm.datasets.load("nhefs")
formula = (
    "wt82_71 ~ qsmk + sex + race + age + I(age ** 2) + C(education) + smokeintensity + smokeyrs"
    " + C(exercise) + C(active) + wt71"
)
result = smm.glm(formula, data).fit(method="mi", rng=0)

# How many kilograms less than predicted must the unweighed quitters have gained?
curve = smm.tipping_point(result, "qsmk", "wt82_71", subgroup="qsmk == 1")
print(curve.summary())
print(f"The observed gains have a standard deviation of {data.wt82_71.std():.1f} kg.")

# And if those who went on smoking differ too?
surface = smm.tipping_point(result, "qsmk", "wt82_71", by="qsmk")
print(surface.tipping)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.8), layout="constrained")
curve.plot(ax=left)
surface.plot(ax=right)
left.set(xlabel="Shift for unweighed quitters (kg)", ylabel="Effect of quitting on weight gain (kg)")
right.set(xlabel="Shift for unweighed smokers (kg)", ylabel="Shift for unweighed quitters (kg)")
figure.savefig("tipping_nhefs.png", dpi=130)
