"""Small pieces of HTML, with which objects show themselves in Jupyter."""

from collections.abc import Iterable, Sequence
from html import escape

__all__ = ["Markup", "paragraph", "swatch", "table"]


class Markup(str):
    """HTML of our own. Any other text is escaped."""


def _html(content: object) -> str:
    if isinstance(content, Markup):
        return content
    text = "" if content is None else f"{content:.4f}" if isinstance(content, float) else content
    # In a span of its own, a dollar sign can't open a formula.
    return escape(str(text)).replace("$", "<span>$</span>")


def paragraph(*parts: object) -> str:
    """Return a paragraph of `parts`, with spaces between them."""
    return f"<p>{' '.join(map(_html, parts))}</p>"


def swatch(colour: Sequence[int], name: str) -> Markup:
    """Return `name` after a square of its RGB `colour`."""
    square = f'<span style="color:rgb{tuple(map(int, colour))}">&#9632;</span>'
    return Markup(f'<span style="white-space:nowrap">{square} {_html(name)}</span>')


def table(
    header: Iterable[object], rows: Iterable[Iterable[object]], bold: int | None = None
) -> str:
    """Return a table, with the row at the index `bold` in bold."""
    lines = ["<tr>" + "".join(f"<th>{_html(name)}</th>" for name in header) + "</tr>"]
    for index, row in enumerate(rows):
        start = '<tr style="font-weight:bold">' if index == bold else "<tr>"
        lines.append(start + "".join(f"<td>{_html(cell)}</td>" for cell in row) + "</tr>")
    return f"<table>{''.join(lines)}</table>"
