"""An economics paper: the return to schooling, with a missing test score and with missing wages.

Run it to print the tables, and to write card_table.tex in the current directory.
"""

from pathlib import Path

import smmissing as smm

# Card (1995): IQ is missing for a third of the men, and those are poorer and less schooled.
card = smm.datasets.load("card")
formula = "lwage ~ educ + exper + I(exper ** 2) + IQ + black + south + smsa"
model = smm.glm(formula, card, auxiliary=["KWW"])
table = smm.compare(model, ["cc", "ipw", "dr", "mi"], cov_type="HC3", stars=True, rng=0)
print(table)
Path("card_table.tex").write_text(table.as_latex(label="tab:wages"), encoding="utf-8")

# Experience and its square move together, and each method averages over the men that it speaks for.
effects = {name: result.get_margeff(variables=["educ", "exper"]) for name, result in table.results.items()}
print(smm.compare(effects, digits=4, title="Average marginal effects"))

# Mroz (1987): a wage is seen only if the woman works, which may depend on the wage itself.
mroz = smm.datasets.load("mroz")
wages = "lwage ~ educ + exper + I(exper ** 2)"
heckman = smm.heckman(wages, "educ + exper + I(exper ** 2) + nwifeinc + age + kidslt6 + kidsge6", mroz)
fits = {
    "Workers only": smm.glm(wages, mroz).fit(method="cc"),
    "Two-step": heckman.fit(method="twostep"),
    "Heckman ML": heckman.fit(method="ml"),
}
print(smm.compare(fits, stars=True))
print(fits["Heckman ML"].get_margeff().summary())
