"""The one summary builder: a title, tables and notes as text, HTML, LaTeX, Markdown, CSV, Word or Excel."""

from __future__ import annotations

import csv
import html
import io
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import IO

from statsmodels.iolib import summary2

from smmissing.results.formats import (
    escape_csv,
    escape_latex,
    escape_markdown,
    format_cell,
    is_numeric,
    overhanging_latex,
)
from smmissing.results.records import Table

_LINES_PER_PAGE = 40
# With the characters that fit in a line. Scaling a box exactly would need the graphicx package.
_TYPE_SIZES = (("", 78), (r"\footnotesize", 85), (r"\scriptsize\setlength{\tabcolsep}{3pt}", 96))


@dataclass(frozen=True)
class TextGrid:
    """A table as lines of text cells. With `header`, the first line holds the column labels."""

    title: str | None
    lines: list[list[str]]
    header: bool
    right_aligned: list[bool]
    rules: set[int]

    @classmethod
    def of(cls, table: Table) -> TextGrid:
        frame = table.frame
        lines = [[format_cell(cell) for cell in row] for row in frame.itertuples(table.index, name=None)]
        labels = [format_cell(label) for label in frame.columns]
        if table.index:
            labels.insert(0, ", ".join(str(name) for name in frame.index.names if name is not None))
        right = [any(is_numeric(line[column]) for line in lines) for column in range(len(labels))]
        right[0] &= not table.index
        if not table.header:
            return cls(table.title, lines, False, right, set(table.rules))
        return cls(table.title, [labels, *lines], True, right, {1, *(row + 1 for row in table.rules)})

    def type_size(self) -> str:
        """The LaTeX size at which the table fits the text of a standard article, or else the least."""
        width = sum(max(map(len, column)) + 2 for column in zip(*self.lines, strict=True))
        return next(
            (size for size, most in _TYPE_SIZES if width <= most), r"\tiny\setlength{\tabcolsep}{2pt}"
        )

    def padded(self) -> list[str]:
        widths = [max(map(len, column)) for column in zip(*self.lines, strict=True)]
        return [
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width)
                for cell, width, right in zip(line, widths, self.right_aligned, strict=True)
            ).rstrip()
            for line in self.lines
        ]


class Summary(summary2.Summary):
    """A statsmodels summary in which every name and note stays text, in every format.

    Parameters
    ----------
    title : str
    tables : iterable of Table
    notes : iterable of str
        Paragraphs shown below the tables.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> result.summary().as_markdown().splitlines()[0]
    '**Linear model: complete cases**'
    """

    def __init__(self, title: str | None, tables: Iterable[Table] = (), notes: Iterable[str] = ()) -> None:
        super().__init__()
        self.title = title
        self.extra_txt = list(notes)
        for table in tables:
            self.add_df(table.frame, index=table.index, header=table.header)
            self.settings[-1].update(title=table.title, rules=table.rules)

    def _grids(self) -> Iterator[TextGrid]:
        for frame, given in zip(self.tables, self.settings, strict=True):
            if len(frame):
                yield TextGrid.of(
                    Table(frame, given.get("title"), given["header"], given["index"], given.get("rules", ()))
                )

    def as_text(self) -> str:
        """Plain text in aligned columns."""
        grids = [(grid, grid.padded()) for grid in self._grids()]
        width = max([60, len(self.title or ""), *(len(line) for _, lines in grids for line in lines)])
        out = [self.title.center(width).rstrip()] if self.title else []
        for grid, lines in grids:
            out += ["=" * width, grid.title] if grid.title else ["=" * width]
            for number, line in enumerate(lines):
                out += ["-" * width, line] if number in grid.rules else [line]
        out.append("=" * width)
        for note in self.extra_txt:
            out += textwrap.wrap(
                note, max(width, 78), subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
        return "\n".join(out)

    def as_html(self) -> str:
        """An HTML fragment."""
        out = ['<div class="smmissing tex2jax_ignore mathjax_ignore" style="overflow-x:auto">']
        if self.title:
            out.append(f"<p><strong>{html.escape(self.title)}</strong></p>")
        for grid in self._grids():
            style = "border-collapse:collapse;margin-bottom:1em;white-space:nowrap"
            out.append(f'<table class="simpletable" style="{style}">')
            if grid.title:
                out.append(f'<caption style="text-align:left">{html.escape(grid.title)}</caption>')
            for number, line in enumerate(grid.lines):
                tag = "th" if grid.header and number == 0 else "td"
                cells = "".join(
                    f'<{tag} style="padding:0.15em 0.6em;text-align:{"right" if right else "left"}">'
                    f"{html.escape(cell)}</{tag}>"
                    for cell, right in zip(line, grid.right_aligned, strict=True)
                )
                rule = ' style="border-top:1px solid"' if number in grid.rules else ""
                out.append(f"<tr{rule}>{cells}</tr>")
            out.append("</table>")
        out += [f'<p style="margin:0.2em 0">{html.escape(note)}</p>' for note in self.extra_txt]
        return "\n".join([*out, "</div>"])

    def as_latex(self, label: str = "", *, caption: str | None = None, booktabs: bool = False) -> str:
        """A LaTeX table environment.

        Parameters
        ----------
        label : str
            Its cross-reference key.
        caption : str, optional
            Plain text, in place of the title.
        booktabs : bool
            Use that package's rules, and let stars and brackets overhang so that digits line up. Otherwise no
            package is needed.
        """
        top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
        cell, numeric = (overhanging_latex, r"r@{\hspace{2em}}") if booktabs else (escape_latex, "r")
        opening = [r"\begin{table}[htbp]", r"\centering\small\setlength{\tabcolsep}{4pt}"]
        out, height = [*opening], 0
        if caption := caption or self.title:
            out.append(rf"\caption{{{escape_latex(format_cell(caption))}}}")
        if label:
            out.append(rf"\label{{{label}}}")
        for grid in self._grids():
            # A float cannot break across pages, so a long summary goes on in another.
            if height and height + len(grid.lines) > _LINES_PER_PAGE:
                out, height = [*out, r"\end{table}", *opening], 0
            height += len(grid.lines) + 2
            if grid.title:
                out.append(rf"{escape_latex(grid.title)}\par\smallskip")
            columns = "".join(numeric if right else "l" for right in grid.right_aligned)
            out += [rf"\makebox[\linewidth]{{{grid.type_size()}\begin{{tabular}}{{{columns}}}", top]
            for number, line in enumerate(grid.lines):
                row = " & ".join(map(cell, line)) + r" \\"
                out += [middle, row] if number in grid.rules else [row]
            out += [bottom, r"\end{tabular}}\par\medskip"]
        if self.extra_txt:
            notes = [escape_latex(format_cell(note)) + r"\par" for note in self.extra_txt]
            out += [r"\begin{minipage}{\linewidth}\footnotesize\raggedright", *notes, r"\end{minipage}"]
        return "\n".join([*out, r"\end{table}"])

    def as_markdown(self) -> str:
        """Markdown with pipe tables."""
        blocks = [f"**{escape_markdown(self.title)}**"] if self.title else []
        for grid in self._grids():
            if grid.title:
                blocks.append(f"*{escape_markdown(grid.title)}*")
            lines = [[escape_markdown(cell) for cell in line] for line in grid.lines]
            if not grid.header:
                lines.insert(0, [""] * len(grid.right_aligned))
            lines.insert(1, ["---:" if right else ":---" for right in grid.right_aligned])
            blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        return "\n\n".join([*blocks, *(escape_markdown(format_cell(note)) for note in self.extra_txt)])

    def as_csv(self) -> str:
        """Comma-separated values in which no cell is a spreadsheet formula."""
        lines = [[self.title]] if self.title else []
        for grid in self._grids():
            lines += [[grid.title], *grid.lines, []] if grid.title else [*grid.lines, []]
        lines += [[note] for note in self.extra_txt]
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(map(escape_csv, line) for line in lines)
        return out.getvalue()

    def to_docx(self, path: str | PathLike[str] | IO[bytes]) -> None:
        """Write a Word document. This needs python-docx: ``pip install smmissing[tables]``.

        Parameters
        ----------
        path : str, path or binary file
            A file that is there is replaced.
        """
        from smmissing.results.office import write_docx

        write_docx(path, self.title, self._grids(), self.extra_txt)

    def to_excel(self, path: str | PathLike[str] | IO[bytes]) -> None:
        """Write an Excel workbook. This needs openpyxl: ``pip install smmissing[tables]``.

        Parameters
        ----------
        path : str, path or binary file
            A file that is there is replaced.
        """
        from smmissing.results.office import write_xlsx

        write_xlsx(path, self.title, self._grids(), self.extra_txt)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_latex_(self) -> None:
        """Notebooks cannot typeset a table environment, so they get the HTML."""
