"""Turn a vision transformer of the transformers library into the same network in timm.

transformers renames its layers between versions. Under timm's names, a checkpoint outlives such an
upgrade, and an exported model opens without transformers.
"""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from timm.models import adapt_input_conv
from torch import Tensor

from fastai_ext.errors import CheckpointError, InputError, some
from fastai_ext.models.extras import import_extra

__all__ = ["PREFIX", "pretrained_weights", "timm_arguments"]

PREFIX = "transformers:"

_RENAMES = {  # applied in order, to the names of transformers 4 and 5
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


def _fetch(name: str, loader: str, **options: Any) -> Any:
    transformers = import_extra("transformers", "transformers", f"The backbone {name}")
    try:
        return getattr(transformers, loader).from_pretrained(
            name.removeprefix(PREFIX), trust_remote_code=False, **options
        )
    except Exception as error:  # the hub's client raises many kinds
        raise CheckpointError(
            f"{name} can't be loaded: {str(error).partition(chr(10))[0]} Check the name and the "
            "connection to huggingface.co, or name a folder that holds the model."
        ) from error


def _normalisation(name: str) -> dict[str, list[float]]:
    from transformers import ImageProcessingMixin

    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name.removeprefix(PREFIX))
        return {"mean": list(settings["image_mean"]), "std": list(settings["image_std"])}
    except (OSError, KeyError):
        warnings.warn(
            f"{name} has no image_mean and image_std in a preprocessor_config.json, so it gets "
            "the normalisation that is usual for its family.",
            stacklevel=2,
        )
        return {}


def timm_arguments(name: str) -> tuple[str, dict[str, Any]]:
    """Return the timm model and its options, as JSON values, that equal `transformers:NAME`."""
    config = _fetch(name, "AutoConfig")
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
    model, report = _fetch(name, "AutoModel", dtype=torch.float32, output_loading_info=True)
    if missing := [key for key in report["missing_keys"] if not re.search("pooler|mask_", key)]:
        raise CheckpointError(f"{name} lacks the weights {some(missing)}. Choose another backbone.")
    return _converted(name, model.state_dict(), own)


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
            f"{name} has no weight for {error} in this version of transformers. Upgrade "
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
