"""Numbers as readable text, and text made safe for LaTeX, Markdown and spreadsheets."""

from __future__ import annotations

import math
import re
import unicodedata
from numbers import Integral, Real
from typing import Any

import pandas as pd

_NUMBER = r"-?(?:\d[\d,]*\.?\d*(?:e[-+]\d+)?|inf)"
_NUMERIC_CELL = re.compile(rf"[(\[<]?{_NUMBER}(?:, {_NUMBER})?[)\]%]?\**")

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # Braces stop a row that starts with one of these from being read as an option of "\\".
    **{character: "{" + character + "}" for character in "[*"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"$\sim$",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "\N{MINUS SIGN}": "$-$",
    "\N{GREEK SMALL LETTER OMICRON}": "o",
    "²": "$^2$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
}
_GREEK_CAPITALS = ("gamma", "delta", "theta", "lambda", "xi", "pi", "sigma", "upsilon", "phi", "psi", "omega")


def format_number(value: float, digits: int = 4, error: float = math.nan) -> str:
    """`value` to `digits` decimals: fewer from a thousand up, more if needed to show it or its `error`."""
    if math.isnan(value):
        return ""
    if value == 0 or math.isinf(value):
        return f"{value + 0.0:.{digits}f}"
    magnitude = math.floor(math.log10(abs(value)))
    figures = max(digits - 1, 2)
    if 0 < error < math.inf:
        figures = min(max(figures, magnitude - math.floor(math.log10(error)) + 2), 15)
    if not -5 < magnitude < 7:
        return f"{value:.{figures - 1}e}"
    decimals = digits - max(magnitude - 2, 0)
    return f"{value:.{max(decimals, figures - 1 - magnitude, 0)}f}"


def format_pvalue(value: float) -> str:
    """A p-value to three decimals, never rounded to zero."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def format_cell(value: Any) -> str:
    """Any value as one line of text."""
    if isinstance(value, tuple):
        return ", ".join(map(format_cell, value))
    if value is None or value is pd.NA:
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return format_number(float(value))
    return re.sub(r"[\x00-\x1f]+", " ", str(value))


def is_numeric(cell: str) -> bool:
    """Whether `cell` is a formatted number or interval, with any brackets and stars."""
    return _NUMERIC_CELL.fullmatch(cell) is not None


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (?:FINAL )?(\w+)", unicodedata.name(character, ""))
    if greek is None:
        return character
    name = greek[2].lower().replace("lamda", "lambda")
    if greek[1] == "SMALL":
        return f"$\\{name}$"
    return (
        f"$\\{name.title()}$"
        if name in _GREEK_CAPITALS
        else {"eta": "H", "rho": "P", "chi": "X"}.get(name, name[0].upper())
    )


def escape_latex(text: str) -> str:
    """`text` as LaTeX that needs no package."""
    if is_numeric(text):
        text = re.sub(r"e([-+]\d+)", lambda match: rf"{{\times}}10^{{{int(match[1])}}}", text)
        text = re.sub(r"\*+", r"{}^{\g<0>}", text)
        for plain, typeset in (("inf", r"\infty"), ("%", r"\%"), (", ", ";"), (",", "{,}"), (";", r",\ ")):
            text = text.replace(plain, typeset)
        return f"${text}$"
    return "".join(map(_latex_character, text))


def overhanging_latex(text: str) -> str:
    """As `escape_latex`, with a number's stars or closing bracket taking no width."""
    number = text.rstrip("*)]")
    if number == text or not is_numeric(text):
        return escape_latex(text)
    tail = text[len(number) :]
    return escape_latex(number) + rf"\rlap{{${'^{' + tail + '}' if '*' in tail else tail}$}}"


def escape_markdown(text: str) -> str:
    """`text` with nothing that Markdown would read as markup or HTML."""
    text = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_csv(text: str) -> str:
    """`text` with a leading apostrophe where a spreadsheet would run it as a formula."""
    return "'" + text if text.lstrip().startswith(tuple("=+-@")) and not is_numeric(text) else text
