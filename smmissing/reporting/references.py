"""The works that a methods paragraph cites."""

from __future__ import annotations

import re

_WORKS = {
    "Aalen and Johansen 1978": (
        "Aalen OO, Johansen S. An empirical transition matrix for non-homogeneous Markov chains based on "
        "censored observations. Scandinavian Journal of Statistics 1978;5:141-150."
    ),
    "Barnard and Rubin 1999": (
        "Barnard J, Rubin DB. Small-sample degrees of freedom with multiple imputation. Biometrika "
        "1999;86:948-955."
    ),
    "Bartlett et al. 2015": (
        "Bartlett JW, Seaman SR, White IR, Carpenter JR. Multiple imputation of covariates by fully "
        "conditional specification: accommodating the substantive model. Statistical Methods in Medical "
        "Research 2015;24:462-487."
    ),
    "Binder 1983": (
        "Binder DA. On the variances of asymptotically normal estimators from complex surveys. "
        "International Statistical Review 1983;51:279-292."
    ),
    "Cameron et al. 2011": (
        "Cameron AC, Gelbach JB, Miller DL. Robust inference with multiway clustering. Journal of Business "
        "& Economic Statistics 2011;29:238-249."
    ),
    "Carpenter et al. 2013": (
        "Carpenter JR, Roger JH, Kenward MG. Analysis of longitudinal trials with protocol deviation: a "
        "framework for relevant, accessible assumptions, and inference via multiple imputation. Journal of "
        "Biopharmaceutical Statistics 2013;23:1352-1371."
    ),
    "Chernozhukov et al. 2018": (
        "Chernozhukov V, Chetverikov D, Demirer M, et al. Double/debiased machine learning for treatment "
        "and structural parameters. The Econometrics Journal 2018;21:C1-C68."
    ),
    "Cox 1972": (
        "Cox DR. Regression models and life-tables. Journal of the Royal Statistical Society B "
        "1972;34:187-220."
    ),
    "Fine and Gray 1999": (
        "Fine JP, Gray RJ. A proportional hazards model for the subdistribution of a competing risk. "
        "Journal of the American Statistical Association 1999;94:496-509."
    ),
    "Heckman 1979": (
        "Heckman JJ. Sample selection bias as a specification error. Econometrica 1979;47:153-161."
    ),
    "Kaplan and Meier 1958": (
        "Kaplan EL, Meier P. Nonparametric estimation from incomplete observations. Journal of the American "
        "Statistical Association 1958;53:457-481."
    ),
    "Kenward and Roger 1997": (
        "Kenward MG, Roger JH. Small sample inference for fixed effects from restricted maximum likelihood. "
        "Biometrics 1997;53:983-997."
    ),
    "Koenker and Bassett 1978": "Koenker R, Bassett G. Regression quantiles. Econometrica 1978;46:33-50.",
    "Lee 2009": (
        "Lee DS. Training, wages, and sample selection: estimating sharp bounds on treatment effects. "
        "Review of Economic Studies 2009;76:1071-1102."
    ),
    "Li et al. 2018": (
        "Li F, Morgan KL, Zaslavsky AM. Balancing covariates via propensity score weighting. Journal of the "
        "American Statistical Association 2018;113:390-400."
    ),
    "Liang and Zeger 1986": (
        "Liang KY, Zeger SL. Longitudinal data analysis using generalized linear models. Biometrika "
        "1986;73:13-22."
    ),
    "Little and Rubin 2019": (
        "Little RJA, Rubin DB. Statistical Analysis with Missing Data, 3rd edition. Wiley, 2019."
    ),
    "MacKinnon and White 1985": (
        "MacKinnon JG, White H. Some heteroskedasticity-consistent covariance matrix estimators with "
        "improved finite sample properties. Journal of Econometrics 1985;29:305-325."
    ),
    "McCullagh 1980": (
        "McCullagh P. Regression models for ordinal data. Journal of the Royal Statistical Society B "
        "1980;42:109-142."
    ),
    "Qu and Dai 2022": (
        "Qu Y, Dai B. Return-to-baseline multiple imputation for missing values in clinical trials. "
        "Pharmaceutical Statistics 2022;21:641-653."
    ),
    "Robins et al. 1994": (
        "Robins JM, Rotnitzky A, Zhao LP. Estimation of regression coefficients when some regressors are "
        "not always observed. Journal of the American Statistical Association 1994;89:846-866."
    ),
    "Rubin 1987": "Rubin DB. Multiple Imputation for Nonresponse in Surveys. Wiley, 1987.",
    "Seaman and White 2013": (
        "Seaman SR, White IR. Review of inverse probability weighting for dealing with missing data. "
        "Statistical Methods in Medical Research 2013;22:278-295."
    ),
    "Tobin 1958": (
        "Tobin J. Estimation of relationships for limited dependent variables. Econometrica 1958;26:24-36."
    ),
    "van der Laan and Rubin 2006": (
        "van der Laan MJ, Rubin D. Targeted maximum likelihood learning. International Journal of "
        "Biostatistics 2006;2(1):11."
    ),
    "von Hippel and Bartlett 2021": (
        "von Hippel PT, Bartlett JW. Maximum likelihood multiple imputation: faster imputations and "
        "consistent standard errors without posterior draws. Statistical Science 2021;36:400-420."
    ),
    "White 1980": (
        "White H. A heteroskedasticity-consistent covariance matrix estimator and a direct test for "
        "heteroskedasticity. Econometrica 1980;48:817-838."
    ),
    "Wolbers et al. 2022": (
        "Wolbers M, Noci A, Delmar P, Gower-Page C, Yiu S, Bartlett JW. Standard and reference-based "
        "conditional mean imputation. Pharmaceutical Statistics 2022;21:1246-1257."
    ),
}


def cited_in(text: str) -> list[str]:
    """Return the full reference of each work that `text` cites in brackets."""
    return [work for key, work in _WORKS.items() if re.search(rf"(\(|\(after |; ){re.escape(key)}[;)]", text)]
