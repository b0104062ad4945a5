"""Load the published UPerNet checkpoints, for Broden+ and for ADE20K, in plain torch."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from fastai_ext.base.files import PathLike
from fastai_ext.errors import CheckpointError, InputError, some
from fastai_ext.imaging.preprocessing import CAFFE, IMAGENET
from fastai_ext.models.catalogue import Kind
from fastai_ext.models.defaults import carried_defaults
from fastai_ext.models.upernet import MultiTaskUPerNet, UPerNet
from fastai_ext.models.weights import load_weights, read_weights

__all__ = ["load_upernet", "upernet_ckpt"]

_SYNC_BUFFERS = ("_tmp_running_mean", "_tmp_running_var", "_running_iter")
_REQUIRED_KEYS = {
    "encoder": ["conv3.weight", "layer4.0.conv1.weight"],
    "decoder": ["ppm_conv.0.0.weight", "ppm_last_conv.0.weight", "fpn_in.0.0.weight"],
}
_ENCODER_NAMES = {
    r"conv1\.": "conv1.0.",
    r"bn1\.": "conv1.1.",
    r"conv2\.": "conv1.3.",
    r"bn2\.": "conv1.4.",
    r"conv3\.": "conv1.6.",
    r"bn3\.": "bn1.",
}
_DECODER_NAMES = {
    r"ppm_conv\.": "decoder.pyramid.branches.",
    r"ppm_last_conv\.": "decoder.pyramid.merge.",
    r"fpn_in\.": "decoder.lateral.",
    r"fpn_out\.(\d)\.0\.": r"decoder.smooth.\1.",
    r"(conv_fusion|conv_last\.0)\.0\.": "decoder.fusion.conv.",
    r"(conv_fusion|conv_last\.0)\.1\.": "decoder.fusion.norm.",
    r"conv_last\.1\.": "classifier.",
    r"(scene|object|part|material)_head\.": r"heads.\1.",
}
_NORMALISATIONS = {"caffe": CAFFE, "imagenet": IMAGENET}
_LAST_LAYER = {"scene": 2, "object": 1, "part": 1, "material": 1}


def upernet_ckpt(root: PathLike) -> tuple[str, str]:
    """Return the usual paths of the published Broden+ checkpoints. They needn't exist.

    Args:
        root: The Broden+ data folder. The files are in `ckpt/trained` beside it.

    Returns:
        The encoder's path and the decoder's, as `load_upernet` takes them.
    """
    folder = Path(os.path.normpath(Path(root, os.pardir, "ckpt", "trained")))
    return str(folder / "encoder_epoch_40.pth"), str(folder / "decoder_epoch_40.pth")


def _require_keys(state: dict[str, Tensor], keys: Iterable[str], path: PathLike, part: str) -> None:
    if missing := [key for key in keys if key not in state]:
        raise CheckpointError(
            f"{path} is not a published UPerNet {part}: it lacks {some(missing)}, and has "
            f"{some(state)}. Pass the encoder's file first, and the decoder's second."
        )


def _read_part(path: PathLike, part: str) -> dict[str, Tensor]:
    """Read the "encoder" or the "decoder", without the buffers of the authors' synced norms."""
    state = {key.removeprefix("module."): value for key, value in read_weights(path).items()}
    _require_keys(state, _REQUIRED_KEYS[part], path, part)
    return {key: value for key, value in state.items() if not key.endswith(_SYNC_BUFFERS)}


def _renamed(key: str, names: dict[str, str]) -> str:
    for pattern, replacement in names.items():
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key, count=1)
    return key


def _model_options(encoder: dict[str, Tensor], decoder: dict[str, Tensor]) -> dict[str, Any]:
    depths = [
        len({key.split(".")[1] for key in encoder if key.startswith(f"layer{stage}.")})
        for stage in (1, 2, 3, 4)
    ]
    return {
        "backbone": "resnet50" if "layer1.0.conv3.weight" in encoder else "resnet18",
        "backbone_options": {"layers": depths, "stem_type": "deep", "stem_width": 64},
        "width": len(decoder["ppm_last_conv.0.weight"]),
        "pyramid_width": len(decoder["ppm_conv.0.0.weight"]),
        "precise_pooling": "conv_last.1.weight" not in decoder,
    }


def load_upernet(
    encoder_path: PathLike,
    decoder_path: PathLike,
    *,
    n_classes: int | Mapping[str, int] | None = None,
    normalisation: Literal["auto", "caffe", "imagenet"] = "auto",
) -> UPerNet | MultiTaskUPerNet:
    """Build the network of a published pair of checkpoints, in eval mode on the CPU.

    Args:
        encoder_path, decoder_path: The two files of a Broden+ or an ADE20K network.
        n_classes: New classes, for fine-tuning. A number gives a `UPerNet` with a new classifier.
            A dict such as `{"object": 5, "part": 9}` keeps those Broden+ heads, with new last
            layers.
        normalisation: The input that the weights expect, which the files don't record. "auto" is
            Caffe's for Broden+ and ImageNet's for ADE20K. ADE20K files from before August 2019
            need "caffe".

    Returns:
        Without `n_classes`, a `MultiTaskUPerNet` for Broden+ and a `UPerNet` for ADE20K. Its
        `.preprocessing` normalises its input.

    Raises:
        CheckpointError: A file is missing or unreadable, or the two aren't a published pair.
        InputError: `normalisation` is unknown, or `n_classes` is a dict for an ADE20K network.
    """
    if normalisation not in ("auto", *_NORMALISATIONS):
        raise InputError(
            f"normalisation must be 'auto', 'caffe' or 'imagenet', not {normalisation!r}."
        )
    encoder, decoder = _read_part(encoder_path, "encoder"), _read_part(decoder_path, "decoder")
    options = _model_options(encoder, decoder)
    is_broden = options["precise_pooling"]
    state = {
        f"backbone.body.{_renamed(key, _ENCODER_NAMES)}": value
        for key, value in encoder.items()
        if not key.startswith("fc.")  # ImageNet's classifier
    } | {_renamed(key, _DECODER_NAMES): value for key, value in decoder.items()}

    model: UPerNet | MultiTaskUPerNet
    if n_classes is None and is_broden:
        last = {task: f"{task}_head.{layer}.weight" for task, layer in _LAST_LAYER.items()}
        _require_keys(decoder, last.values(), decoder_path, "decoder")
        model = MultiTaskUPerNet({task: len(decoder[key]) for task, key in last.items()}, **options)
    elif n_classes is None:
        model = UPerNet(len(state["classifier.weight"]), **options)
    else:
        if isinstance(n_classes, Mapping) and not is_broden:
            raise InputError(f"{decoder_path} has one head, so n_classes must be a number.")
        kind: Any = MultiTaskUPerNet if isinstance(n_classes, Mapping) else UPerNet
        model = kind(n_classes, **options)
        state = _with_new_classes(state, model)
    try:
        load_weights(model, state)
    except CheckpointError as error:
        raise CheckpointError(f"{encoder_path} and {decoder_path} aren't a pair. {error}") from None
    model.preprocessing = _NORMALISATIONS.get(normalisation, CAFFE if is_broden else IMAGENET)
    model.sets_normalisation = True
    model.training_defaults = carried_defaults(Kind.CONVOLUTIONAL, pretrained=True)
    return model.eval()


def _with_new_classes(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Drop the heads that `model` lacks, and take the last layers from `model` itself."""
    own = model.state_dict()
    last_layers = ("classifier.", *(f"heads.{task}.{i}." for task, i in _LAST_LAYER.items()))
    kept = {key: value for key, value in state.items() if key in own or "heads." not in key}
    return kept | {key: value for key, value in own.items() if key.startswith(last_layers)}
