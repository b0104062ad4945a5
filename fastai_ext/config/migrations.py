"""Bring a saved config from any earlier version to this one."""

from copy import deepcopy
from typing import Any

from fastai_ext.config.schema import KEYS

__all__ = ["VERSION", "is_complete", "upgraded"]

# The keys that each version added, with the values that behave as runs did before.
_ADDED: dict[int, dict[str, Any]] = {
    2: {
        "data.images": None,
        "data.masks": None,
        "data.fold": None,
        "data.group": None,
        "data.overlapping": False,
        "data.coverage": "images",
        "data.window": None,
        "data.levels": None,
        "data.min_batches": 0,
        "model.architecture": "upernet",
        "model.backbone_options": {},
        "model.detail": False,
        "model.in_channels": "rgb",
        "optimizer.layer_decay": 1.0,
        "metrics": [],
        "boundary_tolerance": 2.0,
        "ema": None,
        "time": None,
        "unlabelled": None,
        "teacher": None,
        "checkpoint_every": "10min",  # saving changes nothing that is learnt
        "predict_precision": "fp32",
        "trackers": [],
        "upload_pictures": False,
    },
}
VERSION = max(_ADDED)


def _place(raw: dict[str, Any], key: str) -> tuple[Any, str]:
    section, _, name = key.rpartition(".")
    return raw.get(section) if section else raw, name


def is_complete(raw: Any) -> bool:
    """Return whether a file has every key of version 1, as only a saved config does."""
    if not isinstance(raw, dict):
        return False
    places = (_place(raw, key) for key in KEYS.keys() - set().union(*_ADDED.values()))
    return all(isinstance(section, dict) and name in section for section, name in places)


def upgraded(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a file's keys without `version`, and with those that its version lacked.

    The first two releases wrote no `version`. Any other file without one is a user's own, whose
    missing keys get today's defaults.

    Raises:
        ValueError: The version is newer than this one, or is no version.
    """
    raw = dict(raw)
    version = raw.pop("version", 1 if is_complete(raw) else VERSION)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"version must be from 1 to {VERSION}. If a later fastai_ext saved this config, "
            "upgrade. Otherwise remove that key."
        )
    if raw.pop("tensorboard", False):  # which `trackers` replaced
        raw.setdefault("trackers", ["tensorboard"])
    for later in range(version + 1, VERSION + 1):
        for key, value in _ADDED[later].items():
            section, name = _place(raw, key)
            if isinstance(section, dict):
                section.setdefault(name, deepcopy(value))
    return raw
