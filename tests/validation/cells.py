"""The cells of the study: a design, a sample size, a way to fit it, and what theory expects."""

from collections.abc import Callable
from dataclasses import dataclass

from . import regressions, studies
from .design import Design
from .fitters import ours, r_package, statsmodels_mice

DESIGNS = {design.name: design for design in regressions.DESIGNS + studies.DESIGNS}

FITTERS = {
    "full": ours("cc", full=True),
    **{method: ours(method) for method in ("cc", "ipw", "dr", "mi", "ml", "reml", "twostep")},
    **{method: ours(method) for method in ("mean", "regression", "hotdeck")},
    # One short chain keeps the study affordable. It adds Monte Carlo error, and warns of that.
    "bayes": ours("bayes", draws=400, chains=1),
    "cc-bootstrap": ours("cc", cov_type="bootstrap", resamples=50, seeded=True),
    "cc-HC3": ours("cc", cov_type="HC3"),
    "mi-HC3": ours("mi", cov_type="HC3"),
    "ipw-by-pattern": ours("ipw", by_pattern=True),
    "dr-by-pattern": ours("dr", by_pattern=True),
    "ipw-wrong-response": ours("ipw", response="z"),
    "dr-wrong-response": ours("dr", response="z"),
    "dr-wrong-working": ours("dr", working={"x": "z"}),
    "dr-both-wrong": ours("dr", response="z", working={"x": "z"}),
    "dr-wrong-dropout": ours("dr", response="C(visit)"),
    "dr-wrong-outcome": ours("dr", working="arm"),
    "dr-imputed": ours("dr", seeded=True),
    "ipw-true-tilt": ours("ipw", delta={"y": 0.8}),
    "dr-true-tilt": ours("dr", delta={"y": 0.8}),
    "mi-true-shift": ours("mi", delta={"y": -1}),
    "ml-selection": ours("ml", selection={"y": "y + z"}),
    "statsmodels-MICE": statsmodels_mice,
    "R-mice": r_package("mice"),
    "R-smcfcs": r_package("smcfcs"),
}

#: Design, n, the methods whose assumptions hold, those that must fail, and those run only for comparison.
PLAN = [
    ("gaussian", 200, "ipw dr bayes", "cc mean regression hotdeck", ""),
    ("gaussian", 2000, "dr-wrong-response dr-wrong-working", "ipw-wrong-response dr-both-wrong", ""),
    ("mcar", 200, "cc dr", "", ""),
    ("by-covariate", 200, "cc cc-bootstrap", "", ""),
    ("logistic", 200, "ipw dr mi ml", "", "full"),
    ("poisson", 200, "ipw dr", "", ""),
    ("poisson", 2000, "dr ml", "", ""),
    ("gamma", 200, "ipw dr mi", "", "full"),
    ("gamma", 2000, "ipw ml", "", ""),
    ("outcome", 200, "ipw dr", "", ""),
    ("binary-outcome", 2000, "dr", "", ""),
    ("overdispersed", 200, "mi-HC3", "", "cc-HC3"),
    ("monotone", 200, "ipw dr mi ml", "", ""),
    ("non-monotone", 2000, "ipw ipw-by-pattern mi", "", ""),
    ("product", 200, "dr mi", "", "statsmodels-MICE R-mice R-smcfcs"),
    ("square", 2000, "dr ml", "", ""),
    ("survey", 500, "ipw dr mi ml", "", ""),
    ("clusters", 400, "ipw dr ml", "", ""),
    ("cluster-level", 400, "mi", "", ""),
    ("mnar", 200, "ml-selection", "cc ipw dr mi ml", ""),
    ("mnar", 2000, "ipw-true-tilt dr-true-tilt", "", ""),
    ("shifted", 200, "mi-true-shift", "", ""),
    ("equations", 2000, "ipw dr", "cc", ""),
    ("equations", 200, "mi", "", ""),
    ("cohort", 2394, "ipw dr mi", "cc", ""),
    ("counts", 191, "ipw dr mi ml", "", "full"),
    ("quality-of-life", 277, "mi", "", ""),
    ("pairs", 100, "ipw dr mi", "cc", ""),
    ("pairs-mvn", 100, "ml", "", ""),
    ("gee", 300, "ipw dr-wrong-dropout dr-wrong-outcome", "", "cc"),
    ("gee-binary", 300, "dr", "", ""),
    ("mmrm", 100, "reml ml mi", "", ""),
    ("ate", 200, "ipw dr", "", ""),
    ("ate-outcome", 2000, "dr", "", ""),
    ("ate-treatment", 2000, "dr", "", ""),
    ("ate-confounder", 200, "dr-imputed", "", ""),
    ("mvn", 200, "ml bayes", "", ""),
    ("table", 200, "ml bayes", "", ""),
    ("heckman", 500, "ml twostep", "", ""),
]


@dataclass(frozen=True)
class Cell:
    design: Design
    n: int
    method: str
    expected: str

    @property
    def name(self):
        return f"{self.design.name}/{self.n}/{self.method}"

    @property
    def fit_batch(self) -> Callable:
        return FITTERS[self.method]


CELLS = {
    cell.name: cell
    for design, n, *groups in PLAN
    for expected, methods in zip(("holds", "fails", "comparison"), groups, strict=True)
    for cell in (Cell(DESIGNS[design], n, method, expected) for method in methods.split())
}
