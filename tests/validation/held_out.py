"""Twelve real analyses that played no part in developing the methods, each with its own way of losing values.

They were written down before any was run, and serve only to report on a release:

    python -m tests.validation.real_data --held-out
"""

# ruff: noqa: E501

from tests.validation.real_data import Study

STUDIES = {
    "spending": Study("Ecdat/VietNamH", "lnmed ~ lntotal + age + educyr + hhsize + urban", "gaussian", ("lntotal", "educyr", "hhsize"), "age", "logistic"),
    "german visits": Study("COUNT/rwm1984", "docvis ~ age + hhninc + educ + female * outwork", "poisson", ("hhninc", "educ", "outwork"), "age", "threshold"),
    "crashes": Study("DAAG/nassCDS", "hurt ~ ageOFocc + seatbelt * airbag + frontal + yearVeh", "binomial", ("ageOFocc", "seatbelt", "yearVeh"), "frontal", "chained", "hurt = (injSeverity >= 3) * 1"),
    "loans": Study("modeldata/lending_club", "int_rate ~ np.log(funded_amnt) + annual_inc + revol_util + inq_last_6mths + term", "gaussian", ("funded_amnt", "annual_inc", "revol_util"), "term", "random"),
    "mathematics": Study("wooldridge/catholic", "math12 ~ lfaminc + motheduc + fatheduc + cathhs * female", "gaussian", ("lfaminc", "motheduc", "fatheduc"), "female", "chained"),
    "injuries": Study("wooldridge/injury", "ldurat ~ afchnge * highearn + age + np.log(prewage) + hosp", "gaussian", ("age", "prewage", "hosp"), "afchnge", "logistic"),
    "benefits": Study("Ecdat/Benefits", "claimed ~ stateur + rr + I(rr**2) + age + tenure + sex", "binomial", ("rr", "tenure", "age"), "stateur", "threshold", "claimed = (ui == 'yes') * 1"),
    "fares": Study("wooldridge/airfare", "np.log(fare) ~ np.log(dist) + bmktshr + passen + C(year)", "gaussian", ("dist", "bmktshr", "passen"), "year", "logistic"),
    "children": Study("AER/GSS7402", "kids ~ education + age + I(age**2) + siblings + ethnicity", "poisson", ("education", "siblings", "age"), "ethnicity", "covariate"),
    "smokers": Study("AER/SmokeBan", "smokes ~ ban + age * gender + education", "binomial", ("ban", "age", "education"), "gender", "logistic", "smokes = (smoker == 'yes') * 1"),
    "wives' hours": Study("Ecdat/Workinghours", "hours ~ income + age + education + child5 + unemp", "gaussian", ("hours", "income", "education"), "age", "covariate"),
    "race times": Study("mosaicData/TenMileRace", "net ~ age * sex + I(age**2)", "gaussian", ("net", "age", "sex"), "age", "random"),
}  # fmt: skip
