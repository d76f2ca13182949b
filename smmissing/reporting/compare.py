"""Several fits side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from smmissing.errors import SmmissingError
from smmissing.models.base import Model
from smmissing.reporting.compare_footer import Footer, RowSource, with_statistics
from smmissing.reporting.compare_table import Comparison, Style
from smmissing.results.base import Results

_USUAL_METHODS = ("cc", "ipw", "dr", "mi")
_USUAL_STARS = (0.1, 0.05, 0.01)


def _labelled(results: Any) -> dict[str, Results]:
    if isinstance(results, Mapping):
        return {str(label): with_statistics(result) for label, result in results.items()}
    fits = [with_statistics(result) for result in (results if isinstance(results, Sequence) else [results])]
    counts = Counter(fit.method for fit in fits)
    return {
        fit.method if counts[fit.method] == 1 else f"{fit.method} ({number})": fit
        for number, fit in enumerate(fits, start=1)
    }


def _calls(model: Model, methods: Any, shared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of ``model.fit`` for each column, all checked before anything is fitted."""
    if methods is None:
        usual = [name for name in _USUAL_METHODS if name in model.methods]
        methods = usual if len(usual) > 1 else list(model.methods)
    if not isinstance(methods, Mapping):
        methods = {name: {} for name in ([methods] if isinstance(methods, str) else methods)}
    calls, unused = {}, set(shared)
    for label, given in methods.items():
        own = dict(given)
        method = own.pop("method", label)
        fit = model.method(method)
        taken = set(shared) & set(fit.allowed({**shared, **own}))
        unused -= taken
        options = {**{name: shared[name] for name in taken}, **own}
        fit.require_options(method, options)
        calls[str(label)] = {"method": method, **options}
    if unused:
        raise TypeError(f"Neither compare nor any of {list(calls)} has the option {sorted(unused)[0]!r}.")
    return calls


def _fit_each(model: Model, calls: Mapping[str, Mapping[str, Any]]) -> dict[str, Results | str]:
    """Each column's result, or the reason why there is none."""
    columns: dict[str, Results | str] = {}
    failures = []
    for label, call in calls.items():
        try:
            columns[label] = model.run(call["method"], {k: v for k, v in call.items() if k != "method"})
        except SmmissingError as error:
            columns[label] = str(error)
            failures.append(error)
    if failures and len(failures) == len(calls):
        raise failures[0]
    return columns


def compare(
    model: Any,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    *,
    exponentiate: bool = False,
    show: Literal["se", "ci", "p"] | Sequence[str] | None = None,
    stars: bool | Sequence[float] = False,
    alpha: float = 0.05,
    digits: int = 3,
    terms: Sequence[str] | Mapping[str, str] | None = None,
    title: str | None = None,
    decimals: int | None = None,
    indicate: Mapping[str, str | Sequence[str]] | None = None,
    statistics: Sequence[str] | Mapping[str, str] | None = None,
    rows: Mapping[str, RowSource] | None = None,
    **options: Any,
) -> Comparison:
    """Put one model under several methods, or any results, side by side.

    Parameters
    ----------
    model : model, or list or dict of results
        A model to fit by each of `methods`; or results of smmissing, statsmodels or linearmodels. A
        dict's keys head the columns.
    methods : list of str, or dict, optional
        The default is those of cc, ipw, dr and mi that the model has. A dict gives each column its own
        options: ``{"cc": {}, "shifted": {"method": "mi", "delta": {"y": -2}}}``.
    exponentiate : bool
        Show odds ratios, rate ratios or the like.
    show : {"se", "ci", "p"} or a list of them, optional
        What goes below each estimate. The default is "ci" for ratios, else "se".
    stars : bool or list of float
        Mark p-values below 0.1, 0.05 and 0.01, or below the given levels.
    alpha : float
        The intervals have level 1 - alpha.
    digits : int
        Decimals; small numbers get more.
    terms : list or dict, optional
        The terms or coefficients to show, in order. A dict renames coefficients.
    title : str, optional
        The caption.
    decimals : int, optional
        Exactly this many decimals in every estimate, in place of `digits`.
    indicate : dict, optional
        ``{"Controls": ["age", "C(region)"]}`` replaces those terms' coefficients by one row of Yes and No.
    statistics : list or dict, optional
        The rows below the estimates, in order, by their usual labels; a dict renames them. By default there
        are fixed effects, counts of rows, R² and the kind of standard error.
    rows : dict, optional
        Rows of your own: ``{label: values}``, with one value for each column, a dict by column, or a function
        of a result.
    **options
        Options of ``fit``, such as ``rng``; each goes to the methods that have it.

    Returns
    -------
    Comparison
        When a method cannot be fitted its column says why; when none can, the error is raised.

    Examples
    --------
    >>> import smmissing as smm
    >>> model = smm.glm("Ozone ~ Solar_R + Wind", smm.datasets.load("airquality"))
    >>> list(smm.compare(model, ["cc", "mi"], rng=0).params)
    ['cc', 'mi']
    """
    show = ("ci" if exponentiate else "se") if show is None else show
    style = Style(
        exponentiate=exponentiate,
        show=(show,) if isinstance(show, str) else tuple(show),
        stars=_USUAL_STARS if stars is True else tuple(sorted(stars or (), reverse=True)),
        alpha=alpha,
        digits=digits,
        decimals=decimals,
    )
    columns: Mapping[str, Results | str]
    if isinstance(model, Model):
        columns = _fit_each(model, _calls(model, methods, options))
    elif methods is None and not options:
        columns = _labelled(model)
    else:
        raise TypeError(
            f"compare got {', '.join(options) or 'methods'}, which needs a model to fit. "
            "To compare results, put them in one list or dict: compare([first, second])."
        )
    if not columns:
        raise ValueError("There is nothing to compare: give at least one method or result.")
    return Comparison(columns, style, terms, title, Footer(indicate or {}, statistics, rows or {}))
