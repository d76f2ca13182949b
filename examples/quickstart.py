"""Death among 418 patients with primary biliary cholangitis, a third of whom lack a covariate."""

import smmissing as smm

data = smm.datasets.load("pbc").assign(death=lambda d: d.status == 2)
model = smm.glm(
    "death ~ age + np.log(chol) * sex + C(stage)", data, family="binomial", auxiliary=["bili", "albumin"]
)
comparison = smm.compare(model, ["cc", "ipw", "dr", "mi"], rng=0)
print(comparison["mi"].summary())
print()
print(comparison)
