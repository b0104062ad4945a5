"""Start from the model of an earlier run or an exported file, which `model.weights` names."""

from pathlib import Path
from typing import Any

from torch import nn

from fastai_ext.errors import some
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.schema import Config
from fastai_ext.inference.predictor_file import is_predictor, read_predictor
from fastai_ext.models.foreign import as_segmenter
from fastai_ext.models.weights import load_for_other_classes, load_model_or_backbone

__all__ = ["load_starting_weights", "with_model_of_run"]

_NETWORK_KEYS = ("architecture", "backbone", "backbone_options", "width", "detail", "custom")


def _network_of(source: Path, open_keys: set[str], trust: bool) -> dict[str, Any] | None:
    """Return the keys of `model` that built a run's or an export's network."""
    if source.is_dir():
        run = RunFolder(source, trust=trust)
        earlier = (run.offline_config() if "backbone" in open_keys else run.config()).model
        run.check_trust({"model.custom": earlier.custom} if "custom" in open_keys else {})
        return earlier.model_dump(include=set(_NETWORK_KEYS))
    if not is_predictor(source) or (spec := read_predictor(source)[0].spec) is None:
        return None
    return {key: value for key, value in spec.options.items() if key in _NETWORK_KEYS} | {
        "architecture": spec.architecture
    }


def with_model_of_run(config: Config, *, trust: bool = False) -> Config:
    """Return `config`, with the earlier network where `config` is silent about its own."""
    source, given = config.model.weights, config.model_dump(exclude_unset=True)
    open_keys = set(_NETWORK_KEYS) - config.model.model_fields_set
    if source is None or not open_keys or not (earlier := _network_of(source, open_keys, trust)):
        return config
    own = given["model"]
    model = {key: earlier[key] for key in open_keys & earlier.keys()} | own
    shared = earlier["backbone_options"] if model["backbone"] == earlier["backbone"] else {}
    model["backbone_options"] = shared | own.get("backbone_options", {})
    return Config.model_validate({**given, "model": model})


def load_starting_weights(model: nn.Module, source: Path, classes: list[str]) -> None:
    """Load a file of weights, or a run's or an export's with the rows of the shared classes."""
    if source.is_dir() or is_predictor(source):
        _load_by_class(model, source, classes)
    else:
        load_model_or_backbone(model, as_segmenter(model).backbone, source)
    if vars(model).get("pads") is False:  # a new run needn't keep an old one's shifted masks
        vars(model)["pads"] = True


def _load_by_class(model: nn.Module, source: Path, classes: list[str]) -> None:
    known, weights = RunFolder(source).weights()
    rows = _matching_rows(known, classes)
    layers = as_segmenter(model).classifiers(len(classes))
    load_for_other_classes(model, weights, str(source), layers, rows, len(known))
    new = [name for name, row in zip(classes, rows, strict=True) if row is None]
    print(
        f"Starting from {source}, which knows {len(classes) - len(new)} of the {len(classes)} "
        f"classes.{f' New: {some(new)}.' if new else ''}"
    )


def _matching_rows(before: list[str], now: list[str]) -> list[int | None]:
    """Return each class's earlier id: by its exact name, or else by that in another case."""
    if before == now:  # also where a name occurs twice
        return list(range(len(now)))
    exact = {name: row for row, name in enumerate(before)}
    folded = {name.casefold(): row for name, row in exact.items()}
    return [exact.get(name, folded.get(name.casefold())) for name in now]
