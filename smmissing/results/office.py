"""Summaries as Word and Excel files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from os import PathLike, fspath
from typing import IO, TYPE_CHECKING, Any

from smmissing.results.formats import format_cell

if TYPE_CHECKING:
    from smmissing.results.summary import TextGrid

Target = str | PathLike[str] | IO[bytes]
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(\.\d+)?")


def write_docx(path: Target, title: str | None, grids: Iterable[TextGrid], notes: Iterable[str]) -> None:
    from docx import Document
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Pt

    document = Document()
    if title:
        document.add_paragraph(format_cell(title), "Caption")
    for grid in grids:
        if grid.title:
            document.add_paragraph(format_cell(grid.title))
        table = document.add_table(0, len(grid.right_aligned))
        for number, line in enumerate(grid.lines):
            edges = ["top"] * (number == 0 or number in grid.rules) + ["bottom"] * (line is grid.lines[-1])
            for cell, text, is_right in zip(table.add_row().cells, line, grid.right_aligned, strict=True):
                paragraph = cell.paragraphs[0]
                paragraph.add_run(text).font.size = Pt(9)
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if is_right else WD_ALIGN_PARAGRAPH.LEFT
                _add_rules(cell, edges)
        document.add_paragraph()
    for note in notes:
        document.add_paragraph().add_run(format_cell(note)).font.size = Pt(8)
    document.save(fspath(path) if isinstance(path, PathLike) else path)


def _add_rules(cell: Any, edges: Iterable[str]) -> None:
    """python-docx offers cell borders only as XML."""
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn

    borders = OxmlElement("w:tcBorders")
    borders.extend(OxmlElement(f"w:{edge}", {qn("w:val"): "single", qn("w:sz"): "4"}) for edge in edges)
    cell._tc.get_or_add_tcPr().append(borders)


def write_xlsx(path: Target, title: str | None, grids: Iterable[TextGrid], notes: Iterable[str]) -> None:
    """Plain numbers are stored as numbers. Everything else is text, and never a formula."""
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Border, Side

    book = Workbook()
    sheet, row = book.worksheets[0], 0

    def write(line: Iterable[str]) -> list[Any]:
        nonlocal row
        row += 1
        cells = [sheet.cell(row, column, text or None) for column, text in enumerate(line, start=1)]
        for cell in cells:
            cell.data_type = "s" if cell.value else cell.data_type
        return cells

    if title:
        write([format_cell(title)])
    for grid in grids:
        if grid.title:
            write([format_cell(grid.title)])
        for number, line in enumerate(grid.lines):
            top = Side("thin" if number == 0 or number in grid.rules else None)
            border = Border(top=top, bottom=Side("thin" if line is grid.lines[-1] else None))
            for cell, text, is_right in zip(write(line), line, grid.right_aligned, strict=True):
                if is_right and number >= grid.header and (match := _PLAIN_NUMBER.fullmatch(text)):
                    cell.value, cell.number_format = float(text), "0" + re.sub(r"\d", "0", match[1] or "")
                cell.border, cell.alignment = border, Alignment("right" if is_right else "left")
                column = sheet.column_dimensions[cell.column_letter]
                column.width = max(column.width, len(text) + 2)
        write([])
    for note in notes:
        write([format_cell(note)])
    book.save(path)
