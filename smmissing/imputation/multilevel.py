"""Imputation for a mixed model, under the clusters and the random slopes that its formula names."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from smmissing.analysis.identification import require_identified
from smmissing.analysis.mixed import Multilevel
from smmissing.errors import IdentificationError
from smmissing.imputation.setup import Setup, regression_setup, set_up
from smmissing.joint.clusters import cluster_values
from smmissing.joint.formula_plan import Models, plan_imputation


def _main_level(analysis: Multilevel, codes: list[np.ndarray]) -> int:
    """Return the term whose clusters get slopes, and variables of their own. The others get intercepts."""
    homes: dict[str, int] = {}
    for variable in map(analysis.source.variable, analysis.covariates + analysis.auxiliary):
        if variable.missing.any():
            own = [k for k, groups in enumerate(codes) if cluster_values(variable, groups) is not None]
            homes |= {variable.name: own[-1]} if own else {}
    with_slopes = [k for k, term in enumerate(analysis.random) if term.design.expressions]
    main = min([*homes.values(), *with_slopes], default=0)
    for name, home in homes.items():
        values = cluster_values(analysis.source.variable(name), codes[main])
        if codes[home].max() != codes[main].max() and (values is None or np.isnan(values).any()):
            outer, inner = (analysis.random[k].clusters.name for k in (home, main))
            raise IdentificationError(
                f"{name!r} has one value for each {outer!r}, while {inner!r} has random slopes or incomplete "
                f"variables of its own. Only one level can be imputed so. Complete {name!r} first, with "
                f"smm.impute(data, groups={outer!r}), and give those imputations as the data."
            )
    return main


@set_up.register
def set_up_multilevel(analysis: Multilevel, models: Models) -> Setup:
    """The outcome's model has every fixed and random term, and any further slopes that clearly vary."""
    codes = analysis.codes()
    main = _main_level(analysis, codes)
    design = analysis.nuisance_design([(), *analysis.all_terms])
    clustered = replace(analysis.sampling, groups=codes[main])
    require_identified(analysis)
    planned = plan_imputation(replace(analysis, design=design, sampling=clustered), models)
    plan = planned.plan
    if plan.groups is not None:
        others = {own.tobytes(): own for own in codes if own.max() + 5 < len(own)}
        others.pop(plan.groups.tobytes(), None)
        varying = {frozenset(t.factors) for each in analysis.random for t in each.design.terms if t.factors}
        slopes = [n for t in design.terms if frozenset(t.factors) in varying for n in design.names[t.columns]]
        outcomes = [planned.outcome] if planned.outcome else analysis.outcome.variables
        nodes = tuple(
            replace(node, random_slopes=tuple(dict.fromkeys([*slopes, *node.random_slopes])))
            if node.name in outcomes
            else node
            for node in plan.nodes
        )
        plan = replace(plan, nodes=nodes, crossed=(*plan.crossed, *others.values()))
    return regression_setup(analysis, replace(planned, plan=plan))
