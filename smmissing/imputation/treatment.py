"""The imputation model of a treatment effect, which contains its outcome and treatment models."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.treatment import TreatmentRegression
from smmissing.imputation.setup import Setup, regression_setup
from smmissing.joint.formula_plan import AnalysisPlan, Models, plan_imputation
from smmissing.joint.plan import Node


def _plan(analysis: TreatmentRegression, models: Models) -> AnalysisPlan:
    """Model the confounders, then the treatment, then the outcome given both and their product."""
    source, treatment = analysis.source, analysis.treatment
    terms = [term.factors for term in analysis.design.terms]
    crossed = analysis.crossed(terms)
    arms = treatment.observed[~np.isnan(analysis.outcome.observed)]
    if min((arms == arm).sum() for arm in range(len(treatment.levels))) < 3 * len(analysis.design.names):
        incomplete = [term.factors for term in analysis.design.terms_of(analysis.incomplete)]
        crossed = analysis.crossed(incomplete)
    planned = plan_imputation(replace(analysis, design=analysis.nuisance_design(terms + crossed)), models)
    plan, name = planned.plan, treatment.variables[0]
    covariates = [node for node in plan.nodes[:-1] if node.name != name]
    is_column = treatment.expression.is_raw and planned.outcome is not None
    if (
        not is_column
        or plan.groups is not None
        or any(
            not node.has_default_terms and (node.name == name or name in plan.reads(node.terms))
            for node in plan.nodes[:-1]
        )
    ):
        return planned
    # With the treatment after the confounders, the sequential model contains the treatment model too.
    nodes = [replace(n, terms=tuple(t for t in n.terms if name not in plan.reads([t]))) for n in covariates]
    own = [term.factors for term in analysis.treatment_model.terms]
    covered = (name, *analysis.treatment_model.variables)
    others = [v for v in analysis.design.variables + analysis.auxiliary if v not in covered]
    others = [v for v in others if np.ptp(source.variable(v).examples) > 0]
    nodes.append(Node(name, tuple(dict.fromkeys([*own, *plan.main_effects(others)])), "plain"))
    return replace(planned, plan=replace(plan, nodes=(*nodes, plan.nodes[-1])))


def set_up_treatment(analysis: TreatmentRegression, models: Models) -> Setup:
    setup = regression_setup(analysis, _plan(analysis, models))
    reason = "With response=, outcomes are weighted for and cannot be shifted. Use method='mi'."
    return setup if analysis.response_model is None else replace(setup, no_shift=reason)
