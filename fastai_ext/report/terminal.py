"""Lay out tables for a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from fastai_ext.errors import printable

__all__ = ["text_table"]


def text_table(rows: Iterable[Sequence[str]], align: Sequence[str]) -> str:
    """Line up rows of text in columns. A cell such as `1e3` or `007` is never read as a number.

    Args:
        rows: The cells, with the header as the first row if there is one.
        align: "left" or "right" for each column.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", colalign=align, disable_numparse=True)
