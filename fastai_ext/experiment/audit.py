"""Audit the labels of a run's data with its model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastai_ext.base.limits import MOST_SUSPECTS
from fastai_ext.data.dataset import checked_split
from fastai_ext.errors import InputError, printable
from fastai_ext.evaluation.audit import rank_pairs
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.scoring import allow_scenes, check_classes, open_split
from fastai_ext.report.audit_files import write_audit_page, write_audit_rows

__all__ = ["audit_run"]


def audit_run(
    run: Path,
    out: Path,
    *,
    top: int = 40,
    data: Path | None = None,
    settings: Sequence[str] = (),
    split: str | None = None,
    device: str = "auto",
    trust: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write `AUDIT_FILES` into `out`, and return the rows. `options` are `Predictor.predict`'s."""
    if not 1 <= top <= MOST_SUSPECTS:
        raise InputError(f"--top must be from 1 to {MOST_SUSPECTS:,}, not {top}.")
    folder = RunFolder(run, trust=trust)
    predictor = folder.predictor(device)
    dataset, usual = open_split(folder, predictor, data, settings, split)
    split = split or ("train" if "train" in dataset.splits else usual)
    for note in dataset.notes:
        print(printable(note))
    check_classes(folder, predictor, dataset)
    pairs = checked_split(dataset, split)
    allow_scenes(predictor, pairs, options.get("size"))
    suspects = rank_pairs(predictor, pairs, dataset.ignore_index, **options)
    rows = write_audit_rows(out, suspects, pairs, predictor.classes)
    write_audit_page(out, run.resolve().name, suspects[:top], predictor, dataset, split, **options)
    return {"run": str(run), "split": split, "pairs": rows}
