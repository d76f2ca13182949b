"""Hazard ratios and adjusted survival curves for the Mayo Clinic's patients with primary biliary cholangitis.

Copper and an enlarged liver (hepato) are missing for a quarter of them. Run it to write survival_pbc.png.
"""

import smmissing as smm

pbc = smm.datasets.load("pbc")
formula = "Surv(time / 365.25, status == 2) ~ age + np.log(bili) + albumin + np.log(copper) + hepato"
result = smm.cox(formula, pbc, auxiliary=["edema", "stage"]).fit(rng=0)
print(result.summary(exponentiate=True))
print(result.test_proportional_hazards())
print(result.survival([5, 10], at={"hepato": [0, 1]}))
figure = result.plot_survival(at={"hepato": [0, 1]})
figure.axes[0].set_xlabel("Years")
figure.savefig("survival_pbc.png", dpi=120)
