"""Small pieces of HTML, with which objects show themselves in Jupyter."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

__all__ = ["paragraph", "swatch", "table"]


def _html(content: object) -> str:
    """Escape anything but a `swatch`, and show floats with four decimals."""
    text = "" if content is None else f"{content:.4f}" if isinstance(content, float) else content
    # In a span of its own, a dollar sign can't open a formula.
    return str(escape(text)).replace("$", "<span>$</span>")


def paragraph(*parts: object) -> str:
    """Return a paragraph of `parts`, with spaces between them."""
    return f"<p>{' '.join(map(_html, parts))}</p>"


def swatch(colour: Sequence[int], name: str) -> Markup:
    """Return `name` after a square of its RGB `colour`, for use in a paragraph or a table."""
    square = f'<span style="color:rgb{tuple(map(int, colour))}">&#9632;</span>'
    return Markup(f'<span style="white-space:nowrap">{square} {escape(name)}</span>')


def table(
    header: Iterable[object], rows: Iterable[Iterable[object]], bold: int | None = None
) -> str:
    """Return a table, with the row at the index `bold` in bold."""
    lines = ["<tr>" + "".join(f"<th>{_html(name)}</th>" for name in header) + "</tr>"]
    for index, row in enumerate(rows):
        start = '<tr style="font-weight:bold">' if index == bold else "<tr>"
        lines.append(start + "".join(f"<td>{_html(cell)}</td>" for cell in row) + "</tr>")
    return f"<table>{''.join(lines)}</table>"
