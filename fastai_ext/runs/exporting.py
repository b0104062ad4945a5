"""Write the model of a run, or the average of several, as one file with its rules."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from fastai_ext.base.files import claim, write_bytes
from fastai_ext.data.dataset import checked_split
from fastai_ext.data.seen import AllSeenError, are_among, unseen
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, NoDataError
from fastai_ext.evaluation.tuning import choose_rule, tuned_threshold
from fastai_ext.evaluation.verdicts import ImageScores, check_miss_rate
from fastai_ext.imaging.card import Decision, ModelCard
from fastai_ext.inference.decision import check_threshold
from fastai_ext.inference.onnx.rule import with_reject
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.predictor import Predictor, onnx_content, onnx_predictor
from fastai_ext.inference.predictor_file import EXPORTED_FILE
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.quantising import Quantised, quantise
from fastai_ext.runs.scoring import DataRequest, OpenedData, TrainedModel

__all__ = ["Export", "export_models"]


class Export(NamedTuple):
    """The written file's card, the scores that chose its verdict rule, and how int8 did."""

    card: ModelCard
    images: ImageScores | None
    quantised: Quantised | None


def export_models(
    paths: Sequence[Path],
    file: Path,
    request: DataRequest,
    *,
    threshold: float | Literal["tuned"] | None = None,
    max_miss_rate: float | None = None,
    int8: bool = False,
    dtype: str | None = None,
    trust: bool = False,
) -> Export:
    """Write an ONNX file if its name says so, and else safetensors.

    Args:
        paths: Runs or safetensors files. Several are averaged.
        file: The file to write. Only an earlier export is replaced.
        request: The data on which rules are chosen: by default, the first run's val.
        threshold: As in `Predictor`, or "tuned" for the one with the best IoU.
        max_miss_rate: As in `with_verdicts`. The rule is chosen on the file's own scores.
        int8: Quantise an ONNX file. A verdict rule that the model has is chosen again.
        dtype: As in `Predictor.export_onnx`.
        trust: Run the code that a run's config names.
    """
    _check_target(file, paths)
    if not (is_onnx := file.suffix.lower() == ".onnx") and int8:
        raise InputError(f"Only an ONNX file can be int8, and not {file}. End its name in .onnx.")
    if max_miss_rate is not None:
        check_miss_rate(max_miss_rate)
    model = _opened(paths, trust)
    predictor = model.predictor
    if int8 and max_miss_rate is None and predictor.card.verdict:
        max_miss_rate = predictor.card.verdict.max_miss_rate
    training = _training(model, request) if int8 else None
    if threshold is not None:
        given = 0.5 if threshold == "tuned" else threshold
        check_threshold(given, predictor.classes, predictor.card.overlapping)
        predictor.card = replace(predictor.card, decision=Decision(given))
    if threshold == "tuned" or max_miss_rate is not None:
        data, pairs = _validation(model, request)
    if threshold == "tuned":
        best = tuned_threshold(model.predictor_for(data, AS_TRAINED), pairs)
        predictor.card = replace(predictor.card, decision=Decision(best, "val"))
    if max_miss_rate is not None:
        predictor.card = replace(predictor.card, verdict=None)

    content = onnx_content(predictor, dtype) if is_onnx else None
    images, quantised = None, quantise(model, training, content) if training and content else None
    content = quantised.content if quantised else content
    if max_miss_rate is not None:
        if content:
            model = replace(model, predictor=onnx_predictor(content, str(file)))
        rule, images = choose_rule(model.predictor_for(data, AS_TRAINED), pairs, max_miss_rate)
        predictor.card = replace(predictor.card, verdict=rule)
        content = content and with_reject(content, rule)
    if content:
        write_bytes(file, content)
    else:
        predictor.save(file)
    return Export(predictor.card, images, quantised)


def _check_target(file: Path, paths: Sequence[Path]) -> None:
    folder = RunFolder(file.resolve().parent)
    if folder.is_run() and file.resolve() == folder.predictor:
        raise InputError(f"{file} is the model of the run in its folder. Name another file.")
    if len(paths) > 1 and file.resolve() in map(Path.resolve, paths):
        raise InputError(f"{file} is one of the models to average. Name another file.")
    claim({file: EXPORTED_FILE})


def _opened(paths: Sequence[Path], trust: bool) -> TrainedModel:
    """Return the one model, or the average of all with the first one's run."""
    models = [TrainedModel.open(path, "cpu", trust=trust) for path in paths]
    if len(models) == 1:
        return models[0]
    average = Predictor.average([it.predictor for it in models], names=[*map(str, paths)])
    return replace(models[0], predictor=average)


def _training(model: TrainedModel, request: DataRequest) -> OpenedData:
    """Open the data that a model was trained on, without a val split that it has seen."""
    if model.run is None and request.root is None:
        raise NoDataError(f"{model.path} has no images to calibrate on. Name its run, or its data.")
    data = model.open_data(DataRequest() if model.run else request._replace(split="val"))
    train, val = (checked_split(data.dataset, name) for name in ("train", "val"))
    if all(are_among(val, model.predictor.card.trained_on)):  # as for an average of folds
        return OpenedData(replace(data.dataset, splits={"train": train}), "train", data.is_own)
    return data


def _validation(model: TrainedModel, request: DataRequest) -> tuple[OpenedData, CheckedSplit]:
    """Open the data, and return with it the validation images that no model was trained on."""
    if model.run is None and request.root is None:
        raise NoDataError(f"{model.path} has no data to tune on. Name its run, or its data.")
    data = model.open_data(request)
    seen = model.predictor_for(data, AS_TRAINED).card.trained_on
    try:
        return data, unseen(checked_split(data.dataset, data.split), seen, data.split)
    except AllSeenError:
        # Each fold's scores on its own val are no stand-in: averaging lowers the peaks.
        raise NoDataError(
            "No image is left to choose a rule on, since the model was trained on every "
            f"{data.split} image, as an average of folds is. Choose it on other labelled images, "
            "or export one run."
        ) from None
