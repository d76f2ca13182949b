"""An epidemiology paper: cholesterol, disease stage and death in primary biliary cholangitis.

Run it to print the tables, and to write pbc_table.tex, pbc_forest.png and pbc_report.html in the current
directory. The outcome ignores the length of follow-up, to keep the example a logistic regression.
"""

from pathlib import Path

import smmissing as smm

data = smm.datasets.load("pbc")

# Three methods side by side as odds ratios, a joint test of the stage, and the table for the paper.
formula = "I(status == 2) ~ age + sex + np.log2(chol) + C(stage)"
model = smm.glm(formula, data, family="binomial", auxiliary=["bili", "albumin"])
table = smm.compare(model, ["cc", "ipw", "mi"], exponentiate=True, rng=0)
print(table, table["mi"].wald_test("C(stage)"), sep="\n")
Path("pbc_table.tex").write_text(table.as_latex(), encoding="utf-8")

# The risk at each stage, standardised to the whole cohort, and the supplement that reviewers ask for.
risks = table["mi"].get_margeff(at={"stage": [1, 2, 3, 4]})
print(risks.summary())
table.plot().savefig("pbc_forest.png", dpi=110)
smm.report(table["mi"], title="Death in primary biliary cholangitis", also=[risks]).save("pbc_report.html")
