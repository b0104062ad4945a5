"""From a config to a Learner, which may start from an earlier run or an exported file."""

from pathlib import Path
from typing import Any

from fastai.basic_train import Learner
from torch import nn

from fastai_ext.base.files import PathLike
from fastai_ext.checkpoints.format import read_monitor
from fastai_ext.config.build import fit_arguments, learner_for
from fastai_ext.config.data import open_data
from fastai_ext.config.load import config_of, given_values, values_of
from fastai_ext.config.network import choose_device
from fastai_ext.config.plan import Plan
from fastai_ext.config.resolve import resolve
from fastai_ext.config.schema import Config
from fastai_ext.config.statistics import Statistics
from fastai_ext.data.dataset import SegmentationData, with_checked_splits
from fastai_ext.data.seen import without_seen
from fastai_ext.errors import some
from fastai_ext.inference.learner_card import note_seen
from fastai_ext.inference.predictor_file import SAFETENSORS_FILE, read_header
from fastai_ext.loop.history import say
from fastai_ext.models.foreign import Segmenter
from fastai_ext.models.weights import load_for_other_classes, load_model_or_backbone
from fastai_ext.runs.model import (
    classes_and_weights,
    images_seen_by,
    masks_seen_by,
    open_teacher,
    run_of_checkpoint,
)
from fastai_ext.runs.run import Run

__all__ = ["build_learner", "fit_options", "load_starting_weights", "plan_for"]

_NETWORK_KEYS = ("architecture", "backbone", "backbone_options", "width", "detail", "custom")


def build_learner(
    config: Config,
    path: PathLike = ".",
    *,
    dataset: SegmentationData | None = None,
    trust: bool = False,
) -> Learner:
    """Return the Learner that `fastai-ext train` would train.

    It seeds the random generators with `config.seed`.

    Args:
        config: The result of `load_config`.
        path: The Learner's folder. Checkpoints go into its subfolder `checkpoints`.
        dataset: A data set that is already open, to use in place of the config's.
        trust: Allow a run in `model.weights` to bring its own `model.custom`, which is code.

    Raises:
        ConfigError: The device is unavailable, a score is unknown, or the config's own code can't
            be used.
        DataError: The data set has faults.
        CheckpointError: The starting weights can't be read or downloaded.
    """
    dataset = open_data(config) if dataset is None else with_checked_splits(dataset)
    dataset = without_seen(dataset, seen := images_seen_by(config.model.weights))
    dataset = without_seen(dataset, masks_seen_by(config.teacher))
    plan = plan_for(config, dataset, Path(path), trust=trust)
    learn = learner_for(plan.config, dataset, path, load_starting_weights)
    vars(learn)["plan"] = plan
    note_seen(learn.model, seen)
    return learn


def fit_options(config: Config, learn: Learner, *, trust: bool = False) -> dict[str, Any]:
    """Return the keyword arguments with which `fit_and_log(learn, ...)` follows a config.

    Args:
        config: The result of `load_config`.
        learn: The Learner to train. Its last layer group gets `optimizer.lr`, and the others what
            `optimizer.backbone_lr_factor` and `optimizer.layer_decay` make of that. If it is
            from `build_learner`, it also has the values that were chosen for its data.
        trust: Allow a run in `teacher` to bring its own `model.custom`, which is code.
    """
    chosen: dict[str, Any] = {}
    if plan := vars(learn).get("plan"):
        values = values_of(plan.config)
        # `fit_and_log` chooses the precision itself, since a run that goes on keeps its own.
        chosen = {key: values[key] for key in plan.reasons if key != "precision"}
    options = fit_arguments(config_of(chosen | given_values(config)), learn)
    return options | {"teacher": open_teacher(config, trust=trust)}


def plan_for(config: Config, dataset: SegmentationData, path: Path, *, trust: bool = False) -> Plan:
    """Resolve a config for a Learner in `path`, with what earlier runs have settled."""
    inherited = _inherited_network(config, trust)
    if any(read_monitor(file) == config.monitor for file in path.glob("checkpoints/*.pth")):
        inherited["monitor"] = config.monitor  # a fit that has begun keeps its own
    return resolve(config, Statistics(dataset), choose_device(config.device), inherited)


def _inherited_network(config: Config, trust: bool) -> dict[str, Any]:
    """Return the network of the run or the export in `model.weights`, where `config` is silent."""
    source, given = config.model.weights, config.model.model_dump(exclude_unset=True)
    if source is None or given.keys() >= set(_NETWORK_KEYS):
        return {}
    if folder := source if source.is_dir() else run_of_checkpoint(source):
        run = Run.open(folder, trust=trust)
        model = (run.config if "backbone" in given else run.offline_config()).model
        run.check_trust({} if "custom" in given else {"model.custom": model.custom})
        earlier = model.model_dump()
    elif SAFETENSORS_FILE.is_in(source) and (spec := read_header(source).spec):
        earlier = spec.options | {"architecture": spec.architecture}
    else:
        return {}
    network = {key: earlier[key] for key in _NETWORK_KEYS if key in earlier and key not in given}
    is_same = given.get("backbone", earlier["backbone"]) == earlier["backbone"]
    shared = earlier["backbone_options"] if is_same else {}
    network["backbone_options"] = shared | given.get("backbone_options", {})
    return {f"model.{key}": value for key, value in network.items()}


def load_starting_weights(model: nn.Module, source: Path, classes: list[str]) -> None:
    """Load a file of weights, or a run's or an export's with the rows of the shared classes."""
    segmenter = Segmenter(model)
    if source.is_dir() or SAFETENSORS_FILE.is_in(source):
        known, weights = classes_and_weights(source)
        rows, layers = _matching_rows(known, classes), segmenter.classifiers(len(classes))
        load_for_other_classes(model, weights, str(source), layers, rows, len(known))
        new = [name for name, row in zip(classes, rows, strict=True) if row is None]
        say(
            f"Starting from {source}, which knows {len(classes) - len(new)} of the {len(classes)} "
            f"classes.{f' New: {some(new)}.' if new else ''}"
        )
    else:
        load_model_or_backbone(model, segmenter.backbone, source)
    for layer in model.modules():  # a new run needn't keep an old one's shifted masks and edges
        vars(layer).update(dict.fromkeys(vars(layer).keys() & {"pads", "mirrors_edges"}, True))


def _matching_rows(before: list[str], now: list[str]) -> list[int | None]:
    """Return each class's earlier id: by its exact name, or else by that in another case."""
    if before == now:  # also where a name occurs twice
        return list(range(len(now)))
    exact = {name: row for row, name in enumerate(before)}
    folded = {name.casefold(): row for name, row in exact.items()}
    return [exact.get(name, folded.get(name.casefold())) for name in now]
