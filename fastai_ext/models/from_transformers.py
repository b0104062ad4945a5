"""Read a vision transformer that the transformers library saved, as the same network in timm.

Only its files are read, so that library isn't needed. Under timm's names, a checkpoint also
outlives its renaming of layers.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from timm.models import adapt_input_conv, load_state_dict
from torch import Tensor

from fastai_ext.errors import CheckpointError, InputError, cause_of, some

__all__ = ["PREFIX", "pretrained_weights", "timm_arguments"]

PREFIX = "transformers:"

_UNSAID = {"model_type": "unknown", "qkv_bias": True, "num_channels": 3}  # by the oldest configs
_RENAMES = {  # applied in order, to the names of transformers 4 and 5
    r"^(vit|dinov2\w*|dinov3_vit)\.": "",  # under a classifier
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\1",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.(up_proj|weights_in)": "mlp.fc1",
    r"output\.dense|mlp\.(down_proj|weights_out)": "mlp.fc2",
}


def _vit(config: Any) -> tuple[str, dict[str, Any]]:
    return "vit_base_patch16_224", {
        "mlp_ratio": _ratio(config.intermediate_size, config),
        "qkv_bias": config.qkv_bias,
    }


def _dinov2(config: Any) -> tuple[str, dict[str, Any]]:
    hidden = int(config.hidden_size * config.mlp_ratio)
    if config.use_swiglu_ffn:  # timm counts the gate's channels too
        hidden = 2 * 8 * -(-int(hidden * 2 / 3) // 8)
    size = "giant" if config.use_swiglu_ffn else "base"
    options = {"mlp_ratio": _ratio(hidden, config), "qkv_bias": config.qkv_bias}
    if config.model_type == "dinov2":
        return f"vit_{size}_patch14_dinov2", options
    return f"vit_{size}_patch14_reg4_dinov2", options | {"reg_tokens": config.num_register_tokens}


def _dinov3(config: Any) -> tuple[str, dict[str, Any]]:
    return f"vit_small{'_plus' if config.use_gated_mlp else ''}_patch16_dinov3", {
        "mlp_ratio": _ratio(config.intermediate_size, config),
        "qkv_bias": config.query_bias,
        "num_reg_tokens": config.num_register_tokens,
        "rope_temperature": config.rope_theta,
    }


def _ratio(hidden: int, config: Any) -> float:
    return (hidden + 0.5) / config.hidden_size  # timm multiplies, and rounds down


_FAMILIES: dict[str, Callable[[Any], tuple[str, dict[str, Any]]]] = {
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "vit": _vit,
}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises many kinds
        raise CheckpointError(
            f"{name} can't be loaded: {cause_of(error).partition('. ')[0].rstrip('.')}. Check the "
            "name and the connection to huggingface.co, or name a folder that holds the model. In "
            "a config, model.backbone names another one, such as resnet18, and "
            "model.pretrained=false trains from scratch."
        ) from error


def _files(name: str, pattern: str) -> list[Path]:
    """Return the files that match, in a folder or downloaded from the hub."""
    if not (folder := Path(name.removeprefix(PREFIX))).is_dir():
        folder = Path(snapshot_download(name.removeprefix(PREFIX), allow_patterns=pattern))
    return sorted(folder.glob(pattern))


def _settings(name: str, file: str) -> dict[str, Any]:
    place = name.removeprefix(PREFIX)
    path = Path(place, file) if Path(place).is_dir() else Path(hf_hub_download(place, file))
    return json.loads(path.read_bytes())


def _normalisation(name: str) -> dict[str, list[float]]:
    try:
        settings = _settings(name, "preprocessor_config.json")
        return {"mean": list(settings["image_mean"]), "std": list(settings["image_std"])}
    except (FileNotFoundError, EntryNotFoundError, KeyError):
        warnings.warn(
            f"{name} has no image_mean and image_std in a preprocessor_config.json, so it gets "
            "the normalisation that is usual for its family.",
            stacklevel=2,
        )
        return {}


def timm_arguments(name: str) -> tuple[str, dict[str, Any]]:
    """Return the timm model and its options, as JSON values, that equal `transformers:NAME`."""
    with _explained(name):
        config = SimpleNamespace(**_UNSAID | _settings(name, "config.json"))
    if config.model_type not in _FAMILIES:
        raise InputError(
            f"{name} is of the type {config.model_type}, and only {some(_FAMILIES, 4)} are read "
            "from transformers. Use its name in timm, or set model.custom."
        )
    model, options = _FAMILIES[config.model_type](config)
    if config.hidden_act != ("silu" if "plus" in model else "gelu") or config.num_channels != 3:
        raise InputError(
            f"{name} has the activation {config.hidden_act} and {config.num_channels} channels, "
            f"which isn't the standard {config.model_type} on RGB. Set model.custom to use it."
        )
    return model, {
        "img_size": config.image_size,
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        **options,
        "pretrained_cfg_overlay": _normalisation(name),
    }


def pretrained_weights(name: str, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Download the weights of `transformers:NAME`, laid out like the timm state dict `own`."""
    with _explained(name):
        files = _files(name, "model*.safetensors") or _files(name, "pytorch_model*.bin")
        state = {
            key: it.float() for file in files for key, it in load_state_dict(str(file)).items()
        }
    return _converted(name, state, own)


def _converted(name: str, state: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    for key, weight in state.items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        found[key] = weight
    try:
        weights = {key: _weight(key, found) for key in own}
    except KeyError as error:
        raise CheckpointError(
            f"{name} has no weight for {error}. Check that its download is whole, upgrade "
            "fastai_ext, or use the model's name in timm."
        ) from None
    if "pos_embed" in own and own["pos_embed"].shape != found["pos_embed"].shape:
        # With registers, timm has no position for the class token.
        weights["cls_token"] = found["cls_token"] + found["pos_embed"][:, :1]
        weights["pos_embed"] = found["pos_embed"][:, 1:]
    stem = "patch_embed.proj.weight"
    weights[stem] = adapt_input_conv(own[stem].shape[1], weights[stem])
    return weights


def _weight(key: str, found: dict[str, Tensor]) -> Tensor:
    """Return timm's weight `key`, which may join or rename several of those `found`."""
    if ".qkv." in key:
        return torch.cat([found[key.replace("qkv", part)] for part in "qkv"])
    if (gate := key.replace(".fc1.", ".gate_proj.")) != key and gate in found:
        return torch.cat([found[gate], found[key]])
    key = re.sub(r"gamma_(\d)", r"ls\1.gamma", re.sub(r"\.([qv])_bias", r".\1.bias", key))
    return found[key.replace("fc1_g", "gate_proj").replace("fc1_x", "fc1")]
