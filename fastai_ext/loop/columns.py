"""Add columns to the header that fastai's Recorder keeps."""

from collections.abc import Mapping, Sequence

from fastai.basic_train import Recorder

__all__ = ["add_columns", "added_columns", "state_directions"]


def added_columns(recorder: Recorder) -> list[str]:
    """Return the columns that callbacks have added, which follow those of `metrics=`."""
    return vars(recorder).get("_added_met_names", [])


def add_columns(recorder: Recorder, names: Sequence[str]) -> None:
    """Add columns. fastai's own method would change a list that belongs to another callback."""
    recorder._added_met_names = [*added_columns(recorder), *names]


def state_directions(recorder: Recorder, higher_is_better: Mapping[str, bool]) -> None:
    """Note which way columns improve, on the Recorder, where fastai's trackers can find it too."""
    vars(recorder).setdefault("higher_is_better", {}).update(higher_is_better)
