"""The plan of a run: every key's value, and where that came from."""

from dataclasses import dataclass
from typing import Any

from fastai_ext.config.load import as_json, values_of
from fastai_ext.config.schema import Config

__all__ = ["Plan"]


@dataclass(frozen=True)
class Plan:
    """A config that leaves nothing to choose. `resolve` makes it once, and a run stores it.

    Args:
        config: Every key's value. Only the class weights, and the keys that belong to the machine
            (`device`, `data.workers`, `data.cache_mb` and `predict_precision`), can be `auto`.
        given: The keys that the user set, with their values as JSON.
        reasons: The keys that were chosen, each with its reason, or "" where that goes without
            saying. A key that was neither given nor chosen has its default.
    """

    config: Config
    given: dict[str, Any]
    reasons: dict[str, str]

    def is_open(self, key: str) -> bool:
        """Return whether the user left a key to be chosen."""
        if key == "loss.class_weights":  # its `auto` is a way to weigh, and no gap
            return key not in self.given
        gap = None if key == "augmentation.crop" else "auto"
        return self.given.get(key, gap) == gap

    def explanations(self) -> list[str]:
        """Return `key=value: reason.` for each choice that has a reason."""
        values = as_json(values_of(self.config))
        return [
            f"{key}={str(values[key]).replace(' ', '')}: {reason}."
            for key, reason in self.reasons.items()
            if reason
        ]
