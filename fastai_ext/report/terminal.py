"""Lay out tables for a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

__all__ = ["text_table"]


def text_table(rows: Iterable[Sequence[str]], align: Sequence[str]) -> str:
    """Line up rows of text in columns. A cell such as `1e3` or `007` is never read as a number.

    Args:
        rows: The cells, with the header as the first row if there is one.
        align: "left" or "right" for each column.
    """
    return tabulate(rows, tablefmt="plain", colalign=align, disable_numparse=True)
