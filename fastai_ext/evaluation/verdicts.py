"""Count the faulty images that a rule misses and the sound ones that it rejects, and choose one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from fastai_ext.errors import InputError
from fastai_ext.imaging.card import VerdictRule
from fastai_ext.inference.verdict import is_rejected

__all__ = ["ImageScores", "check_miss_rate", "rate_interval"]

_DOUBT = 0.05


def check_miss_rate(rate: float) -> None:
    """Raise an `InputError` unless a rule can be asked for this rate."""
    if not 0 <= rate < 1:
        raise InputError(f"The miss rate {rate} must be at least 0 and below 1. For 5%, give 0.05.")


def rate_interval(is_wrong: np.ndarray, groups: np.ndarray) -> list[float]:
    """Return Clopper and Pearson's 95% interval of a rate, where a group's images count as one.

    A bootstrap would call a rate certain to be 0 whenever no image is wrong.
    """
    sizes = np.unique(groups, return_counts=True)[1]
    count = sizes.sum() ** 2 / (sizes**2).sum()  # Kish's: unequal groups are worth fewer
    wrong, right = count * is_wrong.mean(), count * (~is_wrong).mean()
    low = betaincinv(wrong, right + 1, _DOUBT / 2) if wrong else 0
    high = betaincinv(wrong + 1, right, 1 - _DOUBT / 2) if right else 1
    return [float(low), float(high)]


@dataclass(frozen=True)
class ImageScores:
    """Each image's score, what its mask says, and its group of relatives.

    An image without a labelled pixel is neither faulty nor sound.
    """

    scores: np.ndarray
    is_faulty: np.ndarray
    is_sound: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls, rows: Sequence[tuple[float, bool, bool]], groups: list[str] | None
    ) -> "ImageScores":
        """Gather each image's first three fields. Without `groups`, none has a relative."""
        scores, is_faulty, is_sound = map(np.array, zip(*rows, strict=True))
        return cls(scores, is_faulty, is_sound, np.array(groups or range(len(rows))))

    def threshold_for(self, max_miss_rate: float) -> float:
        """Return the score that rejects the fewest sound images, and misses at most that share.

        Of the scores that reject as few, it misses the fewest. It lies halfway between two images,
        so that another runtime's rounding changes no verdict on these.
        """
        faulty, sound = np.sort(self.scores[self.is_faulty]), self.scores[self.is_sound]
        allowed = min(math.floor(max_miss_rate * len(faulty) + 1e-9), len(faulty) - 1)
        accepted = sound[sound < faulty[allowed]]
        below = accepted.max() if len(accepted) else 0
        above = faulty[faulty > below][0] if len(accepted) else faulty[0]
        middle = np.float32((below + above) / 2)
        return float(middle if middle > below else above)

    def missed(self, threshold: float) -> np.ndarray:
        """Return the places of the faulty images that are accepted, from the lowest score."""
        places = np.flatnonzero(self.is_faulty & ~is_rejected(self.scores, threshold))
        return places[np.argsort(self.scores[places], kind="stable")]

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the miss rate and the false-reject rate at every threshold, from the lowest."""
        thresholds = np.append(np.unique(self.scores), np.inf)
        missed, accepted = (
            np.searchsorted(np.sort(self.scores[kind]), thresholds) / kind.sum()
            for kind in (self.is_faulty, self.is_sound)
        )
        return missed, 1 - accepted

    def as_dict(self, rule: VerdictRule) -> dict[str, Any]:
        """Return the counts, and both rates with their intervals. A rate of no image is None."""
        rejected = is_rejected(self.scores, rule.threshold)
        found: dict[str, Any] = {"threshold": rule.threshold, "max_miss_rate": rule.max_miss_rate}
        for kind, errors, rate, is_kind, is_wrong in (
            ("faulty", "missed", "miss_rate", self.is_faulty, ~rejected),
            ("sound", "false_rejects", "false_reject_rate", self.is_sound, rejected),
        ):
            wrong, groups = is_wrong[is_kind], self.groups[is_kind]
            found |= {
                kind: len(wrong),
                f"{kind}_groups": len(set(groups)),
                errors: int(wrong.sum()),
                rate: float(wrong.mean()) if len(wrong) else None,
                f"{rate}_interval": rate_interval(wrong, groups) if len(wrong) else None,
            }
        return found

    def shortfall(self, rule: VerdictRule) -> str | None:
        """Say how many faulty images it would take to support a rule's rate, if these are fewer."""
        rate, groups = rule.max_miss_rate, self.groups[self.is_faulty]
        if not rate:
            return "No number of faulty images can show that none will be missed."
        if len(set(groups)) >= (needed := math.ceil(math.log(_DOUBT) / math.log1p(-rate))):
            return None
        related = f", in {len(set(groups))} group(s) of relatives" * (
            len(set(groups)) < len(groups)
        )
        return (
            f"There are too few faulty images to support a miss rate of {100 * rate:g}%: "
            f"{len(groups)}{related}. To be 95% sure of it would take {needed} unrelated ones, "
            "with none missed."
        )
