"""The model card: all that must be known about a model, besides its weights, to use it rightly."""

from dataclasses import dataclass
from typing import Any

from fastai_ext.imaging.palette import Palette
from fastai_ext.imaging.preprocessing import Preprocessing

__all__ = ["Decision", "ImageSet", "ModelCard", "VerdictRule"]


@dataclass(frozen=True)
class Decision:
    """The rule that turns a model's scores into labels.

    Args:
        threshold: For two classes, the probability from which a pixel is the object. With None,
            the likeliest class wins. Classes that overlap share one, or have one each, and with
            None it is a half.
        tuned_on: The split on which `threshold` was chosen, such as "val".
    """

    threshold: float | tuple[float, ...] | None = None
    tuned_on: str | None = None


@dataclass(frozen=True, repr=False)
class ImageSet:
    """Hashes by which some images are known again. They tell neither a picture nor a name.

    Args:
        digests: Of the exact pixels, in hex.
        fingerprints: Of what stays when an image is resized or saved again, in hex.
    """

    digests: tuple[str, ...] = ()
    fingerprints: tuple[str, ...] = ()

    def __or__(self, other: "ImageSet") -> "ImageSet":
        digests, prints = {*self.digests, *other.digests}, {*self.fingerprints, *other.fingerprints}
        return ImageSet(tuple(sorted(digests)), tuple(sorted(prints)))

    def __sub__(self, other: "ImageSet") -> "ImageSet":
        digests = set(self.digests).difference(other.digests)
        prints = set(self.fingerprints).difference(other.fingerprints)
        return ImageSet(tuple(sorted(digests)), tuple(sorted(prints)))


@dataclass(frozen=True)
class VerdictRule:
    """The rule by which a whole image is rejected as faulty.

    Args:
        threshold: The image's score, in 0-1, from which it is rejected.
        max_miss_rate: The share of faulty images that it was allowed to accept.
        chosen_on: The images on which it was chosen.
    """

    threshold: float
    max_miss_rate: float
    chosen_on: ImageSet = ImageSet()


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What a model's input and output mean.

    Args:
        classes: The name of each output channel.
        ignore_index: The label of pixels that count in no loss or score, or None for no label.
        palette: An RGB colour in 0-255 for each class.
        preprocessing: How an image becomes the model's input.
        decision: How the model's scores become labels.
        overlapping: Whether a pixel may have several classes, or none. Each channel is then a
            sigmoid of its own, no class is the background, and a mask is `(C,H,W)` of 0 and 1.
        min_area: The pixels under which a predicted region isn't listed or counted as an object.
            Masks keep such regions, so they are the same from every kind of file.
        verdict: When an image is rejected, if a rule was chosen.
        pixel_type: How the training images were stored, such as "uint16", if deeper than a byte.
        channel_files: Whether those images had a file for each band, as nnU-Net's do.
        label_options: How its run read the masks, as JSON values, to read others alike.
        trained_on: The images that it, and the models that it started from, were trained on. None
            if they aren't known.
        unlabelled: Those of `trained_on` that it saw only without their masks.
        chosen_on: The images whose score chose its epoch.
    """

    classes: list[str]
    ignore_index: int | None
    palette: Palette
    preprocessing: Preprocessing
    decision: Decision = Decision()
    overlapping: bool = False
    min_area: int = 0
    verdict: VerdictRule | None = None
    pixel_type: str | None = None
    channel_files: bool = False
    label_options: dict[str, Any] | None = None
    trained_on: ImageSet | None = None
    unlabelled: ImageSet = ImageSet()
    chosen_on: ImageSet = ImageSet()
