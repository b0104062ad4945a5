"""The best model of a run, or an exported file, as a `Predictor` or as weights."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fastai_ext.base.targets import ignore_index_for
from fastai_ext.checkpoints.format import DamagedError, read_checkpoint, read_origin
from fastai_ext.checkpoints.state import Weights
from fastai_ext.config.data import data_options
from fastai_ext.config.load import as_json, config_of, values_of
from fastai_ext.config.network import build_model, choose_device, preprocessing_of
from fastai_ext.config.schema import KEYS, Config, KeyTag, keys_with
from fastai_ext.data.dataset import labels_under
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.errors import CheckpointError, ConfigError, MissingFileError
from fastai_ext.imaging.card import ImageSet, ModelCard
from fastai_ext.inference.onnx.file import is_onnx
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.predictor_file import (
    EXPORTED_FILE,
    read_header,
    read_weights,
)
from fastai_ext.models.weights import load_weights
from fastai_ext.runs.folder import RunFolder
from fastai_ext.runs.run import Problem, Run

__all__ = [
    "best_predictor",
    "classes_and_weights",
    "images_seen_by",
    "masks_seen_by",
    "open_model",
    "open_teacher",
    "read_embedded_labels",
    "run_of_checkpoint",
]

# No key that names a file or code is embedded: the file may be a stranger's.
_EMBEDDED = [key for key in keys_with(KeyTag.FOR_OPEN_DATASET) if key not in keys_with(KeyTag.PATH)]


def open_model(path: Path, device: str, *, trust: bool = False) -> tuple[Predictor, Run | None]:
    """Return the predictor of a run's folder or of an exported file, and the run if it is one."""
    if path.is_file():
        chosen = None if device == "auto" and is_onnx(path) else choose_device(device)
        return Predictor.load(path, device=chosen), None
    run = Run.open(path, trust=trust)
    if not _has_predictor(run):
        return best_predictor(run, device), run
    header, model = read_header(run.folder.predictor), None
    if header.spec is None and run.config.model.custom is not None:
        model = _built(run, len(header.card.classes))
    predictor = Predictor.load(run.folder.predictor, model=model, device=choose_device(device))
    if predictor.card.trained_on is None:  # an earlier format, beside which the run knows more
        known = {
            key: it
            for key, it in _known_of(run).items()
            if key != "label_options" or not predictor.label_options
        }
        predictor.card = replace(predictor.card, **known)
    return predictor, run


def images_seen_by(weights: Path | None) -> ImageSet:
    """Return the images that a run, its checkpoint or an export is known to have seen."""
    if weights is None:
        return ImageSet()
    if weights.is_dir():
        return Run.open(weights).trained_on
    if EXPORTED_FILE.is_in(weights):
        return read_header(weights).card.trained_on or ImageSet()
    return Run.open(run).trained_on if (run := run_of_checkpoint(weights)) else ImageSet()


def run_of_checkpoint(path: Path) -> Path | None:
    """Return the folder of the run among whose checkpoints a file lies, if it does."""
    folder = RunFolder(path.absolute().parent.parent)
    is_within = folder.is_run() and path.absolute().parent == folder.fit.best.parent
    return folder.path if is_within else None


def masks_seen_by(model: Path | None) -> ImageSet:
    """Return those of `images_seen_by` that had their masks, which a student would learn of."""
    unlabelled = ImageSet()
    if model is not None and model.is_dir() and (pairs := Run.open(model).pairs):
        unlabelled = pairs.unlabelled
    elif model is not None and EXPORTED_FILE.is_in(model):
        unlabelled = read_header(model).card.unlabelled
    return images_seen_by(model) - unlabelled


def open_teacher(config: Config, *, trust: bool) -> Predictor | None:
    """Return the config's teacher, if it has one."""
    if config.teacher is None:
        return None
    if not config.teacher.exists():
        raise MissingFileError(f"There is no teacher at {config.teacher}. Check the path.")
    return open_model(config.teacher, config.device, trust=trust)[0]


def classes_and_weights(path: Path) -> tuple[list[str], Weights]:
    """Return what `open_model` would load, without building the model."""
    if not path.is_file():
        if not _has_predictor(run := Run.open(path)):
            return run.classes, _best_weights(run)
        path = run.folder.predictor
    if (header := read_header(path)).members:
        raise CheckpointError(f"{path} averages several models. Start from one of their runs.")
    return header.card.classes, read_weights(path)


def best_predictor(run: Run, device: str) -> Predictor:
    """Return a predictor with the weights of the run's best checkpoint."""
    weights, record = _best_weights(run), run.record
    load_weights(model := _built(run, len(run.classes)), weights)
    manifest, steps = record.manifest, preprocessing_of(run.config, model)
    steps = replace(
        steps,
        source_size=record.source_size,
        byte_white=manifest.byte_white if manifest else 1.0,
        early_tiffs=manifest.is_early if manifest else not run.config.data.custom,
    )
    card = ModelCard(
        classes=run.classes,
        ignore_index=ignore_index_for(len(run.classes), record.ignore_index),
        palette=record.palette,
        preprocessing=steps,
        overlapping=record.overlapping,
        pixel_type=record.pixel_type,
        channel_files=record.channel_files,
        **_known_of(run),
    )
    model.to(choose_device(device)).eval()
    return Predictor.from_card(model, card, precision=run.config.predict_precision)


def _has_predictor(run: Run) -> bool:
    """Return whether the run's predictor can be used, and warn if not."""
    if run.is_intact(run.folder.predictor):
        return True
    if run.record.results is not None:
        Problem.of(run.folder.predictor, "the best checkpoint is used").warn()
    elif run.has_begun:
        warnings.warn(f"{run.path} is unfinished, so this is its best model so far.", stacklevel=3)
    return False


def _built(run: Run, n_classes: int) -> nn.Module:
    run.check_trust({"model.custom": run.config.model.custom})
    return build_model(run.offline_config(), n_classes, download=False)


def _best_weights(run: Run) -> Weights:
    """Return the best model's weights, or else their copy in the newest whole checkpoint."""
    best = run.folder.fit.best
    epochs = {path: it.epoch for path in run.folder.checkpoints() if (it := read_origin(path))}
    for path in sorted(epochs, key=lambda path: (path != best, -epochs[path])):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedError as error:
            warnings.warn(f"{error}.", stacklevel=2)
            continue
        if path == best:
            return checkpoint.weights
        if checkpoint.best_weights is not None:
            Problem.of(best, f"the copy in {path.name} is used").warn()
            return checkpoint.best_weights
    if run.record.results is None:
        raise MissingFileError(f"{run.path} has no whole model yet. Resume its training.")
    raise CheckpointError(
        f"{run.folder.predictor} is missing or has changed, and {best.parent} has no whole "
        "checkpoint to replace it. Restore one of them, or train again into another folder."
    )


def _known_of(run: Run) -> dict[str, Any]:
    """Return the fields of a card that say how a run read its masks, and what it has seen."""
    known: dict[str, Any] = {"label_options": _embedded_labels(run)} if run.plan else {}
    if run.pairs and run.pairs.trained_on.digests:  # a release hashed only files
        known |= {key: getattr(run.pairs, key) for key in ("trained_on", "unlabelled", "chosen_on")}
    return known


def _embedded_labels(run: Run) -> dict[str, Any]:
    """Return what an exported file keeps of how its run read the masks, to read others alike."""
    values, record = as_json(values_of(run.config)), run.record
    kept = {"settings": {key: values[key] for key in _EMBEDDED if values[key] != KEYS[key].default}}
    labels = record.manifest and record.manifest.labels
    if labels and labels.class_file and labels.threshold is None:
        kept["labels"] = replace(labels, class_file=None, notes=[]).to_json()
    return kept


def read_embedded_labels(
    embedded: dict[str, Any] | None, overrides: Sequence[str], name: str
) -> tuple[Config, LabelScheme | None]:
    """Return the config in the file `name` under the user's overrides, and any labels it kept."""
    embedded = embedded or {"settings": {}}
    try:
        if foreign := embedded["settings"].keys() - _EMBEDDED:
            raise ValueError(f"{min(foreign)[:80]!r} is none of them")
        own, labels = config_of(embedded["settings"]), embedded.get("labels")
        scheme = labels and LabelScheme.from_json(labels | {"class_file": None})
    except (ConfigError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"The label options in {name} are damaged ({error}). Export it again."
        ) from None
    config = config_of(embedded["settings"], overrides)
    return config, labels_under(scheme, data_options(own), data_options(config)) if scheme else None
