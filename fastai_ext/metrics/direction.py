"""Whether a column improves upwards or downwards: as its metric states, or else by its name."""

import re
from typing import Any

__all__ = ["guess_higher_is_better", "is_loss", "stated_direction"]

_OWN_COLUMNS = {"train_loss": False, "valid_loss": False, "time": False}
_COSTS = {
    *("err", "mse", "rmse", "mae", "msle", "rmsle", "rmspe", "mape"),
    *("nll", "perplexity", "ppl", "wer", "cer", "hausdorff"),
}
_COSTLY_NAMES = ("mean_rank", "data_time", "data_time_s")


def _words(name: str) -> list[str]:
    """Split at punctuation, digits and the humps of CamelCase."""
    return re.findall(
        r"[^\W\d_]+",
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).casefold(),
    )


def is_loss(name: str) -> bool:
    """Recognise `part_loss`, `DiceLoss` and `segloss`, and not `blossom` or `gloss`."""
    return any(re.fullmatch(r"(?![fg]loss).*loss(es)?", word) for word in _words(name))


def guess_higher_is_better(name: str) -> bool:
    """Take a column for a score, unless a word of its name is a loss or an error."""
    words = _words(name)
    is_error = any(re.fullmatch(r"(?!terror).*errors?", word) for word in words)
    return not (is_loss(name) or is_error or _COSTS.intersection(words) or name in _COSTLY_NAMES)


def stated_direction(column: str, recorder: Any, metrics: Any) -> bool | None:
    """Return the `higher_is_better` of whatever makes `column` in a fit, if it has one.

    `metrics` are the fit's `metrics=`. Columns from callbacks have told the fit's `recorder`.
    """
    stated = _OWN_COLUMNS | vars(recorder).get("higher_is_better", {})
    if column in stated:
        return stated[column]
    for name, metric in zip(vars(recorder).get("metrics_names", ()), metrics or (), strict=False):
        for owner in (metric, getattr(metric, "func", None)):  # the latter is a partial's
            if name == column and isinstance(
                found := getattr(owner, "higher_is_better", None), bool
            ):
                return found
    return None
