"""Start from the model of an earlier run, which `model.weights` names."""

from pathlib import Path

from torch import nn

from fastai_ext.errors import some
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.schema import Config
from fastai_ext.models.foreign import as_segmenter
from fastai_ext.models.weights import load_for_other_classes, load_model_or_backbone

__all__ = ["load_starting_weights", "with_model_of_run"]

_NETWORK_KEYS = ("architecture", "backbone", "backbone_options", "width", "detail", "custom")


def with_model_of_run(config: Config) -> Config:
    """Return `config`, with the earlier run's network where `config` is silent about its own."""
    source, given = config.model.weights, config.model_dump(exclude_unset=True)
    open_keys = set(_NETWORK_KEYS) - config.model.model_fields_set
    if source is None or not open_keys or not source.is_dir():
        return config
    run, own = RunFolder(source), given["model"]
    earlier = (run.offline_config() if "backbone" in open_keys else run.config()).model
    model = earlier.model_dump(include=open_keys) | own
    shared = earlier.backbone_options if model["backbone"] == earlier.backbone else {}
    model["backbone_options"] = shared | own.get("backbone_options", {})
    return Config.model_validate({**given, "model": model})


def load_starting_weights(model: nn.Module, source: Path, classes: list[str]) -> None:
    """Load a file of weights, or a run's best model with the rows of the classes that it shares."""
    if not source.is_dir():
        load_model_or_backbone(model, as_segmenter(model).backbone, source)
        return
    earlier = RunFolder(source).predictor("cpu")
    rows = _matching_rows(earlier.classes, classes)
    layers = as_segmenter(model).classifiers(len(classes))
    load_for_other_classes(
        model, earlier.model.state_dict(), str(source), layers, rows, len(earlier.classes)
    )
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
