"""Twelve real analyses that played no part in developing the methods, each with its own way of losing values.

They were written down before calibration was built, and are run only to report on a release:

    python -m tests.validation.real_data --held-out
"""

# ruff: noqa: E501

from tests.validation.real_data import Study

STUDIES = {
    "house prices": Study("modeldata/ames", "np.log(Sale_Price) ~ np.log(Gr_Liv_Area) + Year_Built + Lot_Area + Garage_Cars + Central_Air", "gaussian", ("Gr_Liv_Area", "Lot_Area", "Garage_Cars"), "Year_Built", "random"),
    "doctor visits": Study("AER/DoctorVisits", "visits ~ gender + age + income + illness + reduced + health", "poisson", ("income", "illness", "reduced"), "age", "threshold"),
    "birth weight": Study("wooldridge/bwght2", "bwght ~ mage + I(mage**2) + npvis + cigs + male", "gaussian", ("mage", "npvis", "cigs"), "male", "chained"),
    "card holders": Study("AER/CreditCard", "has ~ reports + income + age + active + owner", "binomial", ("reports", "income", "active"), "age", "logistic", "has = (card == 'yes') * 1"),
    "computers": Study("Ecdat/Computers", "np.log(price) ~ speed + hd * trend + ram + screen + premium", "gaussian", ("speed", "hd", "ram"), "trend", "chained"),
    "fertility": Study("wooldridge/fertil2", "children ~ educ + age + I(age**2) + urban + electric", "poisson", ("educ", "age", "electric"), "urban", "threshold"),
    "wells": Study("carData/Wells", "moved ~ arsenic * distance + education + association", "binomial", ("arsenic", "distance", "education"), "association", "logistic", "moved = (switch == 'yes') * 1"),
    "medical costs": Study("Ecdat/MedExp", "np.log1p(med) ~ lc + ndisease + linc + age + sex + physlim", "gaussian", ("ndisease", "linc", "physlim"), "age", "random"),
    "arrests": Study("wooldridge/crime1", "narr86 ~ pcnv + tottime + qemp86 + inc86 + black", "poisson", ("pcnv", "qemp86", "inc86"), "black", "logistic"),
    "college": Study("AER/CollegeDistance", "education ~ score * income + distance + tuition + unemp", "gaussian", ("score", "income", "distance"), "tuition", "threshold"),
    "mortgages": Study("AER/HMDA", "denied ~ pirat + lvrat + phist + unemp + afam", "binomial", ("pirat", "lvrat", "phist"), "unemp", "chained", "denied = (deny == 'yes') * 1"),
    "canadian wages": Study("carData/SLID", "wages ~ education * sex + np.log(age) + language", "gaussian", ("wages", "education", "language"), "age", "covariate"),
}  # fmt: skip
