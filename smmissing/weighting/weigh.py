"""Fitting the weights that suit an analysis: for incomplete rows, or for dropout over visits."""

from __future__ import annotations

from functools import singledispatch

from smmissing.analysis.base import Analysis
from smmissing.analysis.identification import require_complete_rows, sound_advice
from smmissing.analysis.longitudinal import Longitudinal
from smmissing.data.checks import require_exact_values
from smmissing.data.subset import columns_of
from smmissing.data.visits.previous import read_terms
from smmissing.results.weighted import WeightingOptions
from smmissing.weighting.base import InverseWeights
from smmissing.weighting.dropout import fit_dropout, require_dropout_only
from smmissing.weighting.dropout_regressions import read_working
from smmissing.weighting.response import fit_response


@singledispatch
def weigh(analysis: Analysis, options: WeightingOptions) -> InverseWeights:
    """Return the fitted weights, whose own ``analysis`` is the form to which they apply."""
    require_exact_values(analysis.source, analysis.incomplete)
    with sound_advice(analysis):
        require_complete_rows(analysis)
        return fit_response(
            analysis,
            options.response,
            by_pattern=options.by_pattern,
            truncate=options.truncate,
            delta=options.delta,
        )


@weigh.register
def _weigh_visits(analysis: Longitudinal, options: WeightingOptions) -> InverseWeights:
    if not (options.response is None or isinstance(options.response, str)):
        raise TypeError("response must be one right-hand side, such as 'arm + previous(y)'.")
    terms = None if options.response is None else read_terms(options.response, "response")
    working = read_working(options.working, analysis.data.outcome_columns)
    further = columns_of([*(terms or ()), *(working or ())], analysis.data.source)
    panel, analysis = analysis.on_grid(
        [*further, *(v for v in options.delta or () if v in analysis.data.source)]
    )
    seen = require_dropout_only(panel, analysis, options.method)
    require_complete_rows(analysis)
    return fit_dropout(panel, analysis, seen, terms, options.truncate, options.delta)
