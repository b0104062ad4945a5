"""What a config key declares about itself, in the `Annotated[...]` type of its field."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

__all__ = ["AddedLater", "Fact"]


class Fact(Enum):
    """A property of a key. Its value explains it on the reference page."""

    PATH = "A path is relative to the config file, or on the command line to the working directory."
    CODE = "It names code to import. A file, or a module beside the config, is located like a path."
    MAY_NAME_FOLDER = "A folder after `transformers:` or `local-dir:` is located like a path."
    TEXT = "On the command line it is taken as typed, and not as YAML, unless it is in quotes."
    FREE_ON_RESUME = "It may change when a run resumes, because it doesn't alter what is learnt."
    FREE_IF_SET = "It may change when a run resumes, if you set it. Left out, it is the run's."
    DECIDES_LABELS = (
        "With another value, [a run's labels](data.md#a-runs-labels) may be decided anew."
    )
    FOR_OPEN_DATASET = "It is passed to [`open_dataset`](data.md#options) under the same name."
    FOR_FIT_AND_LOG = "It is passed to [`fit_and_log`](training.md#options) under the same name."


@dataclass(frozen=True)
class AddedLater:
    """Marks a key that the first release lacked.

    Args:
        earlier_value: The value that behaves as runs did before the key existed. A saved config
            that lacks the key gets this value, and not the default.
    """

    earlier_value: Any
