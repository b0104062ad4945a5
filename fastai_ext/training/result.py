"""What `fit_and_log` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fastai_ext.base.notebooks import paragraph, table

__all__ = ["FitResult"]

_LAST_ROWS = 10


@dataclass(frozen=True, repr=False)
class FitResult:
    """What `fit_and_log` returns: the whole run so far, earlier starts included.

    Args:
        history: A dict for each epoch, with the CSV's columns as its keys.
        best_epoch: The epoch with the best `monitor`, or None if that never had a value.
        best_score: Its value of `monitor`.
        best_path: The checkpoint with that epoch's weights.
        csv_path: The table, with a row for each epoch.
        log_path: The plain-text log.
        checkpoint_paths: The epochs' checkpoints that are kept, oldest first.
        monitor: The column that chose the best epoch.
        mode: Whether its lowest or its highest value is best.
        rate_factors: The schedule's fraction of the peak rate at each optimizer step so far.
    """

    history: list[dict[str, Any]]
    best_epoch: int | None
    best_score: float | None
    best_path: Path
    csv_path: Path
    log_path: Path
    checkpoint_paths: list[Path]
    monitor: str = field(default="score", kw_only=True)
    mode: Literal["min", "max"] | None = field(default=None, kw_only=True)
    rate_factors: list[float] = field(default_factory=list, kw_only=True)

    def _summary(self) -> list[str]:
        if self.best_epoch is None:
            best = f"no {self.monitor}, and so no best model"
        else:
            extreme = {"min": "lowest", "max": "highest", None: "best"}[self.mode]
            best = (
                f"the {extreme} {self.monitor} is {self.best_score:.4f}, in epoch {self.best_epoch}"
            )
        model = [] if self.best_epoch is None else [f"Best model: {self.best_path}"]
        return [f"{len(self.history)} epoch(s); {best}.", *model, f"Table: {self.csv_path}"]

    def __repr__(self) -> str:
        return "\n".join(self._summary())

    def _repr_html_(self) -> str:
        """Show the best epoch and the last few."""
        headline, *files = map(paragraph, self._summary())
        earlier = [row for row in self.history[:-_LAST_ROWS] if row["epoch"] == self.best_epoch]
        rows = [*earlier, *self.history[-_LAST_ROWS:]]
        best = next((i for i, row in enumerate(rows) if row["epoch"] == self.best_epoch), None)
        scores = table(rows[0], (row.values() for row in rows), best) if rows else ""
        return headline + scores + "".join(files)
