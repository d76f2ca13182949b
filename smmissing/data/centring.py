"""``center()`` and ``standardize()`` of incomplete values, at the mean and sd of the whole sample."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping

import patsy.builtins

from smmissing.data.expression import Expression
from smmissing.data.source import Source

#: The mean and sd of each centred quantity, by its code.
Moments = Mapping[str, tuple[float, float]]


def _calls(tree: ast.AST, source: Source) -> Iterator[ast.Call]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args:
            function = source.namespace.find([node.func.id]).get(node.func.id)
            if function is patsy.builtins.center or function is patsy.builtins.standardize:
                yield node


def centred_quantities(expressions: Iterable[Expression], source: Source) -> dict[str, Expression]:
    """Return each incomplete number that `expressions` centre, by its code."""
    trees = (ast.parse(e.name.strip(), mode="eval") for e in expressions if not e.is_raw)
    codes = dict.fromkeys(ast.unparse(call.args[0]) for tree in trees for call in _calls(tree, source))
    quantities = {code: Expression(f"I({code})", source) for code in codes}
    return {
        code: quantity
        for code, quantity in quantities.items()
        if quantity.levels is None
        and len(quantity.observed) == 1
        and source.any_missing(quantity.variables).any()
    }


class Recentred(Expression):
    """A factor under its own name, with given `moments` in place of those of the observed values."""

    def __init__(self, code: str, source: Source, moments: Moments) -> None:
        tree = ast.parse(code.strip(), mode="eval")
        for call, own in [(call, moments.get(ast.unparse(call.args[0]))) for call in _calls(tree, source)]:
            if own is None:
                continue
            settings = {"center": True, "rescale": ast.unparse(call.func) != "center", "ddof": 0}
            settings |= zip(settings, map(ast.literal_eval, call.args[1:]), strict=False)
            settings |= {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            sd = own[1] * (len(source) / (len(source) - settings["ddof"])) ** 0.5
            centred = ast.BinOp(call.args[0], ast.Sub(), ast.Constant(own[0] if settings["center"] else 0.0))
            scaled = ast.BinOp(centred, ast.Div(), ast.Constant(sd if settings["rescale"] else 1.0))
            call.func, call.args, call.keywords = ast.Name("I", ast.Load()), [scaled], []
        super().__init__(ast.unparse(tree), source)
        self.name = code


def recentred(expression: Expression, source: Source, moments: Moments) -> Expression:
    """Return the factor at `moments`, or as it is if it centres none of them."""
    tree = ast.parse(expression.name.strip(), mode="eval")
    is_centred = any(ast.unparse(call.args[0]) in moments for call in _calls(tree, source))
    return Recentred(expression.name, source, moments) if is_centred else expression
