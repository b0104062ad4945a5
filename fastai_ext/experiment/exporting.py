"""Write a run's best model as one file, with a threshold if one is asked for."""

from pathlib import Path
from typing import Literal

from fastai_ext.errors import InputError, printable
from fastai_ext.experiment.carried_labels import labels_to_carry
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.scoring import evaluate_split, open_split
from fastai_ext.inference.decision import check_threshold
from fastai_ext.inference.predictor import Predictor

__all__ = ["export_run"]


def export_run(
    run: Path,
    file: Path,
    *,
    threshold: float | Literal["tuned"] | None = None,
    dtype: str | None = None,
    trust: bool = False,
) -> Path:
    """Write `file` as ONNX if that is its suffix, and else as safetensors."""
    folder, is_onnx = RunFolder(run, trust=trust), file.suffix.lower() == ".onnx"
    if dtype and not is_onnx:
        raise InputError(f"--dtype is for an ONNX file, and not for {file}. Leave it out.")
    predictor = folder.predictor("cpu")
    if predictor.label_options is None and not run.is_file():  # an earlier release's run
        predictor.label_options = labels_to_carry(folder.config(), folder.record().get("labels"))
    if threshold == "tuned":
        predictor.threshold, predictor.threshold_tuned_on = _tuned(folder, predictor), "val"
    elif threshold is not None:
        predictor.threshold, predictor.threshold_tuned_on = threshold, None
    return predictor.export_onnx(file, dtype=dtype) if is_onnx else predictor.save(file)


def _tuned(folder: RunFolder, predictor: Predictor) -> float:
    check_threshold(0.5, predictor.classes)  # before the scoring
    if folder.path.is_file():
        raise InputError(f"{folder.path} has no data to tune on. Name its run, or a threshold.")
    dataset, split = open_split(folder, predictor, None, (), "val")
    best = evaluate_split(folder, dataset, split, predictor, {}).best_threshold
    if best is None:
        raise InputError(f"No val image of {folder.path} has the object. Name a threshold.")
    print(printable(f"The threshold is {best}, tuned on val."))
    return best
