"""What a backbone's name stands for, and the timm model that it creates."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import timm
from timm.models import is_model_in_modules, load_model_config_from_hf, parse_model_name

from fastai_ext.errors import CheckpointError, InputError, cause_of, suggestion
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.models import from_transformers

__all__ = [
    "Entry",
    "Kind",
    "forget_sources",
    "kind_of",
    "look_up",
    "normalisation_of",
    "without_sources",
]


class Kind(Enum):
    """A family of backbones, as far as building and training them differs."""

    CONVOLUTIONAL = auto()
    STAGED_TRANSFORMER = auto()  # with maps at four strides, like a convolutional network
    PLAIN_TRANSFORMER = auto()  # with one grid of patches throughout


_MODULES = {  # of timm.models
    Kind.PLAIN_TRANSFORMER: """beit cait convit deit eva naflexvit vision_transformer
        vision_transformer_hybrid vision_transformer_relpos vision_transformer_sam vitamin xcit""",
    Kind.STAGED_TRANSFORMER: """davit gcvit hiera hieradet_sam2 maxxvit mvitv2 nest pvt_v2
        swin_transformer swin_transformer_v2 swin_transformer_v2_cr tiny_vit twins""",
}
_SOURCES = {
    *("file", "url", "hf_hub_id", "hf_hub_filename", "source", "state_dict"),
    *("cache_dir", "checkpoint_path"),
}


@dataclass(frozen=True)
class Entry:
    """A backbone.

    Args:
        name: What the user called it.
        timm_name: The timm model that, with `options`, rebuilds it without the network.
        options: Arguments of `timm.create_model`, as JSON values.
    """

    name: str
    timm_name: str
    options: dict[str, Any]

    def is_in(self, modules: str) -> bool:
        """Return whether timm defines the model in one of these space-separated modules."""
        return is_model_in_modules(self.timm_name, modules.split())

    @property
    def kind(self) -> Kind:
        kinds = (kind for kind, modules in _MODULES.items() if self.is_in(modules))
        return next(kinds, Kind.CONVOLUTIONAL)

    @property
    def has_plain_positions(self) -> bool:
        """Whether its source resamples positions without antialiasing, unlike timm."""
        is_converted = self.name.startswith(from_transformers.PREFIX)
        return is_converted and self.is_in("vision_transformer") and "reg4" not in self.timm_name

    def arguments(self) -> dict[str, Any]:
        """Return the backbone's part of a `ModelSpec`'s options."""
        return {"backbone": self.timm_name, "backbone_options": without_sources(self.options)}

    def create(self, pretrained: bool, **options: Any) -> Any:
        """Return the timm model. Weights from transformers are left to `load_converted`."""
        downloads = pretrained and not self.name.startswith(from_transformers.PREFIX)
        try:
            name = self.name if downloads else self.timm_name
            model = timm.create_model(name, pretrained=downloads, **(options | self.options))
        except Exception as error:  # the hub's client raises many kinds
            if not downloads:
                reason = str(error).partition("\n")[0]
                hint = f" Check its backbone_options: {self.options}." if self.options else ""
                raise InputError(
                    f"timm can't build {self.name!r} as a backbone: {reason.rstrip('.')}.{hint}"
                ) from error
            self.create(False, **options)  # tells a bad backbone from a failed download
            raise self.failed_download(error) from error
        return forget_sources(model)

    def failed_download(self, error: Exception) -> CheckpointError:
        """Explain why the weights couldn't be fetched, or didn't fit."""
        is_unpublished = "No pretrained weights exist" in str(error)
        remedy = (
            "Choose a name from timm.list_pretrained()"
            if is_unpublished
            else "Check backbone_options, and the access to huggingface.co"
        )
        return CheckpointError(
            f"The pretrained weights of {self.name!r} can't be downloaded or loaded "
            f"({type(error).__name__}: {cause_of(error).partition('. ')[0]}). {remedy}, or train "
            "from scratch with pretrained=False (in a config, model.pretrained=false)."
        )

    def load_converted(self, model: Any) -> None:
        """Give `model` its pretrained weights, if they come from transformers."""
        if self.name.startswith(from_transformers.PREFIX):
            weights = from_transformers.pretrained_weights(self.name, model.state_dict())
            model.load_state_dict(weights)


def without_sources(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return timm's options without those that say where the starting weights were."""
    return {
        key: without_sources(value) if isinstance(value, Mapping) else value
        for key, value in options.items()
        if key not in _SOURCES
    }


def forget_sources(model: Any) -> Any:
    """Clear the paths and addresses that timm keeps on a model, since an export pickles them."""
    for layer in model.modules():
        for name in vars(layer).keys() & {"pretrained_cfg", "default_cfg"}:
            setattr(layer, name, without_sources(getattr(layer, name)))
    return model


def _from_timms_hub(name: str) -> tuple[str, dict[str, Any]]:
    from timm.models._hub import load_model_config_from_path  # private, so only where it is needed

    try:
        source, place = parse_model_name(name)
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        config, timm_name, options = read(place)
    except Exception as error:  # the hub's client raises many kinds
        raise InputError(
            f"timm can't build {name!r} as a backbone: {error} A name is one of timm's, or "
            "begins with transformers:, hf-hub: or local-dir:."
        ) from error
    normalisation = {key: list(config[key]) for key in ("mean", "std") if key in config}
    return timm_name, {**options, "pretrained_cfg_overlay": normalisation}


def look_up(name: str, options: Mapping[str, Any] | None = None) -> Entry:
    """Return the backbone `name`, with more `options` for timm. A hub's name is looked up there."""
    own: dict[str, Any] = {}
    if name.startswith(from_transformers.PREFIX):
        timm_name, own = from_transformers.timm_arguments(name)
    elif ":" in name:
        timm_name, own = _from_timms_hub(name)
    elif timm.is_model(name):
        timm_name = name
    else:
        raise InputError(f"timm has no backbone {name!r}. {suggestion(name, timm.list_models())}")
    return Entry(name, timm_name, {**own, **(options or {})})


def kind_of(name: str) -> Kind:
    """Return a backbone's kind. Only timm's hub names are looked up; unknown ones fail later."""
    if name.startswith(from_transformers.PREFIX):
        return Kind.PLAIN_TRANSFORMER
    return (look_up(name) if ":" in name else Entry(name, name, {})).kind


def normalisation_of(model: Any, bands: int) -> Preprocessing:
    """Return what the timm `model` was pretrained with, for images of so many bands."""
    config = model.pretrained_cfg
    return Preprocessing(mean=tuple(config["mean"]), std=tuple(config["std"])).for_bands(bands)
