"""`fastai-ext export`: write a model as one ONNX or safetensors file."""

from argparse import Namespace
from dataclasses import replace

from fastai_ext.base.files import claim
from fastai_ext.commands.output import say
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import Decision
from fastai_ext.inference.decision import check_threshold
from fastai_ext.inference.predictor_file import EXPORTED_FILE
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.scoring import DataRequest, TrainedModel

__all__ = ["run"]


def run(args: Namespace) -> None:
    file, folder = args.file, RunFolder(args.file.resolve().parent)
    if folder.is_run() and file.resolve() == folder.predictor:
        raise InputError(f"{file} is the model of the run in its folder. Name another file.")
    claim({file: EXPORTED_FILE})
    is_onnx = file.suffix.lower() == ".onnx"
    if args.dtype and not is_onnx:
        raise InputError(f"--dtype is for an ONNX file, and not for {file}. Leave it out.")
    model = TrainedModel.open(args.run, "cpu", trust=args.trust)
    predictor = model.predictor
    if args.threshold is not None:
        decision = _tuned(model) if args.threshold == "tuned" else Decision(args.threshold)
        predictor.card = replace(predictor.card, decision=decision)
    written = predictor.export_onnx(file, dtype=args.dtype) if is_onnx else predictor.save(file)
    say(f"Wrote {written}")


def _tuned(model: TrainedModel) -> Decision:
    check_threshold(0.5, model.predictor.classes)  # before the scoring
    if model.run is None:
        raise InputError(f"{model.path} has no data to tune on. Name its run, or a threshold.")
    best = model.evaluate(model.open_data(DataRequest(split="val"))).best_threshold
    if best is None:
        raise InputError(f"No val image of {model.path} has the object. Name a threshold.")
    say(f"The threshold is {best}, tuned on val.")
    return Decision(best, "val")
