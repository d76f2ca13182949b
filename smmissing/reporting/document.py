"""A report's sections as Markdown, or as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from smmissing.results.formats import escape_markdown, format_cell
from smmissing.results.summary import Summary

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from smmissing.reporting.compare_table import Comparison

_STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 54rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; line-height: 1.25 }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #bbb }
.smmissing { font-size: 0.9rem; margin: 1.2rem 0 }
table { font-variant-numeric: tabular-nums; border-top: 2px solid; border-bottom: 2px solid }
caption { font-weight: 600; padding-bottom: 0.3rem }
figure { margin: 1.5rem 0 }
img { max-width: 100%; height: auto }
figcaption { font-size: 0.9rem; color: #555 }
@media print { table, figure { break-inside: avoid } h2 { break-after: avoid } }
"""


class Plot(NamedTuple):
    """A figure that is drawn only if the report is shown as HTML."""

    draw: Callable[[], Figure]
    caption: str


class Heading(NamedTuple):
    """The title of a part of a section."""

    text: str


#: A paragraph, a bulleted list, some tables, a figure, or a heading.
Block = str | list[str] | Summary | Plot | Heading


class Report:
    """A write-up of one fit. It prints as Markdown, and displays as HTML in a notebook.

    Attributes
    ----------
    methods : str
        The methods paragraph, as plain text.
    comparison : Comparison or None
        The table of results, for ``as_latex()`` and the like.
    dropout : DataFrame or None
        For repeated outcomes, the subjects observed and lost in each arm at each visit.

    Examples
    --------
    >>> import smmissing as smm
    >>> result = smm.ols("Ozone ~ Wind + Temp", smm.datasets.load("airquality")).fit("cc")
    >>> smm.report(result, title="Ozone").as_markdown().splitlines()[0]
    '# Ozone'
    """

    def __init__(
        self,
        title: str,
        sections: Mapping[str, Sequence[Block]],
        methods: str,
        comparison: Comparison | None,
        dropout: pd.DataFrame | None = None,
    ) -> None:
        self.title, self.methods, self.comparison, self.dropout = title, methods, comparison, dropout
        self._sections = {heading: blocks for heading, blocks in sections.items() if blocks}

    def as_markdown(self) -> str:
        """Return the text and tables, without the figures."""
        parts = [f"# {_markdown(self.title)}"]
        for heading, blocks in self._sections.items():
            parts += [f"## {heading}", *(_markdown(block) for block in blocks if not isinstance(block, Plot))]
        return "\n\n".join(parts) + "\n"

    def as_html(self, *, figures: bool = True) -> str:
        """Return a whole page, which needs no other file.

        Parameters
        ----------
        figures : bool
            Embed the figures. They are left out if matplotlib is not installed.
        """
        return (
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{html.escape(self.title)}</title>\n<style>{_STYLE}</style>\n</head>\n"
            f"<body>\n{self._body(figures)}\n</body>\n</html>\n"
        )

    def save(self, path: str | Path) -> None:
        """Write the report to a file that ends in ``.html`` or ``.md``, replacing any that is there.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced.
        """
        render = {".html": self.as_html, ".md": self.as_markdown}.get(Path(path).suffix.lower())
        if render is None:
            raise ValueError(f"A report's file name must end in .html or .md; got {str(path)!r}.")
        Path(path).write_text(render(), encoding="utf-8")

    def _body(self, figures: bool = True) -> str:
        figures = figures and find_spec("matplotlib") is not None
        parts = [f"<h1>{html.escape(self.title)}</h1>"]
        for heading, blocks in self._sections.items():
            shown = (block for block in blocks if figures or not isinstance(block, Plot))
            parts += [f"<h2>{heading}</h2>", *map(_html, shown)]
        return "\n".join(parts)

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._body()}</div>'

    __repr__ = as_markdown


def _markdown(block: str | list[str] | Summary | Heading) -> str:
    if isinstance(block, Heading):
        return f"### {_markdown(block.text)}"
    if isinstance(block, list):
        return "\n".join(f"- {_markdown(item)}" for item in block)
    return escape_markdown(format_cell(block)) if isinstance(block, str) else block.as_markdown()


def _html(block: Block) -> str:
    if isinstance(block, Plot):
        return _figure(block)
    if isinstance(block, Heading):
        return f"<h3>{html.escape(block.text)}</h3>"
    if isinstance(block, list):
        return f"<ul>{''.join(f'<li>{html.escape(item)}</li>' for item in block)}</ul>"
    return f"<p>{html.escape(block)}</p>" if isinstance(block, str) else block.as_html()


def _figure(plot: Plot) -> str:
    from matplotlib import pyplot

    image = io.BytesIO()
    with pyplot.ioff():
        figure = plot.draw()
        figure.savefig(image, format="png", dpi=140)
        pyplot.close(figure)
    caption, data = html.escape(plot.caption), base64.b64encode(image.getvalue()).decode()
    return (
        f'<figure><img alt="{caption}" width="{90 * figure.get_figwidth():.0f}" '
        f'src="data:image/png;base64,{data}"><figcaption>{caption}</figcaption></figure>'
    )
