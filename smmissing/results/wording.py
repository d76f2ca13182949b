"""A fit's stored facts in a paper's words. The exact labels and terms stay in its ``description``."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

_PHRASES = {
    "flexible errors": "non-normal errors",
    " of varying spread": " with non-constant variance",
    "shrunk": "with a shrinkage penalty",
}
#: These name their terms second, with no "given" before them.
_TERMS_SECOND = (
    "Response model",
    "Working model for",
    "First-visit model",
    "Dropout model",
    "Treatment model",
)
_CURVE = re.compile(r"curve\((.+)\)|I\(standardize\((.+)\) \*\* 2\)")
_WRAPPED = re.compile(r"(?:C|center|rank)\(([^,]+)\)|\((\w+) == .+\)")
_QUOTED = re.compile(r"""Q\((['"])([^'"]+)\1\)""")
_MOST_PRODUCTS = 3
_LABELS = {"Sweeps between imputations": "MCMC thinning interval"}
_WHOLE_LINES = {
    "to the analysis's estimating equations, by inverse odds of response": "the imputations are adjusted to "
    "reproduce the analysis's estimating equations in the observed rows, weighted by their odds of being "
    "missing"
}


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def printed_label(label: str) -> str:
    return _LABELS.get(label, label)


def standard_errors(cov_type: str | None) -> str | None:
    """Return the kind of standard error that `cov_type` names."""
    if cov_type is None:
        return None
    for pattern, words in (
        ("nonrobust", "model-based"),
        ("cluster", "cluster-robust"),
        (r"(HC\d)", r"robust (\1)"),
        (r"cluster (HC\d)", r"cluster-robust (\1)"),
    ):
        if found := re.fullmatch(pattern, cov_type):
            return found.expand(words)
    return cov_type


def _split(text: str, separator: str) -> list[str]:
    """Split `text` outside its brackets."""
    parts: list[str] = []
    for piece in text.split(separator):
        if parts and sum(map(parts[-1].count, "([")) > sum(map(parts[-1].count, ")]")):
            parts[-1] += separator + piece
        else:
            parts.append(piece)
    return parts


def _variable(code: str) -> str:
    if quoted := _QUOTED.fullmatch(code):
        return quoted[2]
    if wrapped := _WRAPPED.fullmatch(code):
        return _variable(wrapped[1] or wrapped[2])
    return f"previous {_variable(code[9:-1])}" if code.startswith("previous(") else code


def _terms(right_hand_side: str) -> str:
    is_curved: dict[str, bool] = {}
    products: dict[frozenset[str], str] = {}
    for term in _split(right_hand_side, " + "):
        is_product = term.startswith(("I(center(", "I((")) and len(_split(term[2:-1], " * ")) == 2
        sides = [_variable(side) for side in (_split(term[2:-1], " * ") if is_product else _split(term, ":"))]
        if curve := _CURVE.fullmatch(term):
            is_curved[_variable(curve[1] or curve[2])] = True
        elif len(sides) > 1:
            products.setdefault(frozenset(sides), " by ".join(sides))
        else:
            is_curved.setdefault("a constant" if term == "1" else sides[0], False)
    words = [name + " (nonlinear)" * curved for name, curved in is_curved.items()]
    if len(products) > _MOST_PRODUCTS:
        return listed([*words, f"{len(products)} interactions among them"])
    named = [f"the interaction{'s' * (len(products) > 1)} of {listed(list(products.values()))}"]
    return listed(words + named * bool(products))


def in_words(label: str, text: str) -> str:
    """Return a summary's line on a nuisance model, with its terms as a list of variables."""
    if "model" not in label.lower():
        return _WHOLE_LINES.get(text, text)
    head, *clauses = _split(text, "; ")
    pieces = _split(head, ", ")
    for place, piece in enumerate(pieces):
        if piece.startswith("given the "):
            break
        if piece.startswith("given ") or (place == 1 and label.startswith(_TERMS_SECOND)):
            pieces[place] = f"given {_terms(piece.removeprefix('given '))}"
        elif piece.startswith("density ratio in "):
            pieces[place] = "density-ratio model"
        else:
            for ours, usual in _PHRASES.items():
                pieces[place] = pieces[place].replace(ours, usual)
    return "; ".join([", ".join(pieces), *clauses])


def labelled(lines: Mapping[str, str | None]) -> list[str]:
    """Return a summary's paragraph for each line that has any text."""
    return [f"{label}: {in_words(label, text)}" for label, text in lines.items() if text]
