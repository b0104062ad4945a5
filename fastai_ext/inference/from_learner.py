"""Make the whole card of any Learner's model, and prove it on the Learner's own batches."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastai_ext.base.ops import resize
from fastai_ext.base.targets import (
    NO_LABEL,
    IgnoreIndex,
    class_scores,
    first_target,
    ignore_index_for,
    whole_labels,
)
from fastai_ext.data.classes import VOID_NAMES
from fastai_ext.data.formats.layout import split_name
from fastai_ext.data.seen import images_of
from fastai_ext.data.splits import CustomSplit
from fastai_ext.errors import InputError
from fastai_ext.imaging.card import ImageSet, ModelCard
from fastai_ext.imaging.palette import default_palette
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import activated, object_of
from fastai_ext.inference.learner_card import (
    UNNORMALISED,
    card_of,
    is_a,
    loss_layers,
    name_of,
    noted_as_seen,
    sizes_in,
    with_submodules,
)
from fastai_ext.inference.scorer import TorchScorer, evaluating, first_weight
from fastai_ext.models.foreign import Segmenter

__all__ = ["all_seen_by", "model_of", "original_pairs", "proven_card"]

_SAMPLES = 16  # from which the range of a data set of tensors is taken
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_SIZES = ("size", "longest", "shape", "multiple")
_CELLS = 6  # along each side: their means survive another way of resampling
_INPUT_TOLERANCE = 0.005  # of the pixels' range: a grey level, or half precision
_OUTPUT_TOLERANCE = 0.01  # in the mean probability, which mixed precision also keeps
_REMEDY = (
    "Leave it out of validation, or prepare the images yourself and say how: "
    "Predictor(learn.model, classes, preprocessing=Preprocessing(...))."
)


def model_of(learn: Any) -> nn.Module:
    """Return a Learner's model, without a wrapper for several GPUs."""
    if not is_a(learn, "Learner"):
        raise InputError(f"Expected a Learner or a Predictor, not a {type(learn).__name__}.")
    is_wrapped = isinstance(learn.model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return learn.model.module if is_wrapped else learn.model


def _tensor(item: Any) -> Tensor:
    return item.data if is_a(item, "ItemBase") else torch.as_tensor(item)


class _Originals(Dataset):
    """A Learner's data set as `(C,H,W)` images and their masks, before its transforms."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.ignored = dataset, NO_LABEL
        self.is_block = is_a(dataset, "LabelList") and "pairs" not in vars(dataset)  # as ours has

    def __len__(self) -> int:
        return len(self.dataset.x.items if self.is_block else self.dataset)  # fastai's is never 0

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        data = self.dataset
        image, target = (data.x[index], data.y[index]) if self.is_block else data[index]
        if isinstance(image, list | tuple | dict):
            raise InputError("The model has several inputs, and a Predictor takes one image.")
        image, mask = _tensor(image), _tensor(first_target(target))
        if image.ndim != 3 or mask.ndim not in (2, 3):
            raise InputError(
                f"Sample {index} has the shapes {tuple(image.shape)} and {tuple(mask.shape)}. "
                "Segmentation needs a (C,H,W) image, and an (H,W) mask of class ids."
            )
        labels = whole_labels(mask.squeeze(0) if mask.ndim == 3 else mask)
        labels = labels.byte() if labels.ndim == 3 and labels.dtype == torch.bool else labels
        # torch's losses leave out their own label, whatever else is stated.
        return image, labels.masked_fill(labels == NO_LABEL, self.ignored)


class _NamedSplit(CustomSplit):
    names: Sequence[Any] = ()

    def pair_name(self, index: int) -> str:
        return str(self.names[index]) if len(self.names) else super().pair_name(index)


def original_pairs(learn: Any, split: str, card: ModelCard) -> Any:
    """Return one of a Learner's splits as whole images with their masks."""
    name, data = split_name(split), vars(learn.data)
    if name in data.get("splits", ()):
        return data["splits"][name]
    loader = data.get({"train": "train_dl", "val": "valid_dl"}.get(name or "", ""))
    if loader is None or not len(originals := _Originals(dataset := loader.dl.dataset)):
        raise InputError(
            f'The Learner has no {split} data. Pass pairs, such as open_dataset(root)["val"].'
        )
    ignored = ignore_index_for(len(card.classes), card.ignore_index)
    originals.ignored = NO_LABEL if ignored is None else ignored
    pairs = _NamedSplit(originals, len(card.classes), originals.ignored, card.overlapping)
    pairs.names = dataset.x.items if originals.is_block else ()
    return pairs


def proven_card(learn: Any, classes: Sequence[str] | None) -> ModelCard:
    """Do the work of `Predictor.from_learner`."""
    model, known, data = model_of(learn), card_of(learn), vars(learn.data)
    if known.obstacle:
        raise InputError(f"A Predictor can't repeat the transform {known.obstacle}. {_REMEDY}")
    loader = data["train_dl"] if data.get("valid_dl") is None else data["valid_dl"]
    image, batch = _first_sample(learn, loader)
    overlapping = _classes_overlap(learn, _Originals(loader.dl.dataset))
    steps = known.preprocessing or replace(UNNORMALISED, **sizes_in(loader))
    steps = steps.for_bands(len(image)) if not steps.rgb_only else steps
    if steps.levels is None and len(loader.dl.dataset) and not is_a(loader.dl.dataset, "LabelList"):
        steps = _with_any_range(steps, _Originals(loader.dl.dataset))
    _prove_input(steps, image, batch[0], loader)
    is_export, noted = not len(_Originals(loader.dl.dataset)), vars(model).get("trained_input")
    if is_export and noted and not steps.resizes:  # `learn.export` drops the collates
        steps = replace(steps, **{key: noted[key] for key in _SIZES if key in noted})

    with evaluating(model):
        output = class_scores(learn.pred_batch(batch=batch, activ=_unchanged))
        if Segmenter(model).spec is None:
            steps = _with_sizes_that_fit(steps, model, batch[0])
    names = list(classes or known.classes or map(str, range(output.shape[1])))
    names = ["background", *names] if len(names) == 1 else names
    labels = ["absent", "present"] if overlapping else names  # the values of a mask
    voids = (label for label, name in enumerate(labels) if name.casefold() in VOID_NAMES)
    ignored: IgnoreIndex = (
        next(voids, "auto") if known.ignore_index == "auto" else known.ignore_index
    )
    card = data.get("card") or ModelCard(
        classes=names,
        ignore_index=None,
        palette=default_palette(len(names)),
        preprocessing=steps,
        pixel_type=None if steps.levels is None else "float32",
    )
    card = replace(
        card,
        classes=names,
        ignore_index=ignore_index_for(len(labels), ignored),
        overlapping=overlapping,
        preprocessing=steps,
        trained_on=noted_as_seen(model),
        unlabelled=noted_as_seen(model, "unlabelled") or ImageSet(),
    )
    _prove_output(model, card, batch[0], output)
    return replace(card, trained_on=all_seen_by(learn, card)) if "splits" in data else card


def all_seen_by(learn: Any, card: ModelCard) -> ImageSet | None:
    """Return the images on a card, and those of the Learner's training split if it has one."""
    if not len(_Originals(learn.data.train_dl.dl.dataset)):
        return card.trained_on
    return images_of(original_pairs(learn, "train", card)) | (card.trained_on or ImageSet())


def _classes_overlap(learn: Any, pairs: _Originals) -> bool:
    """Return whether a Learner trains a sigmoid for each class, and refuse one-hot masks."""
    if card := vars(learn.data).get("card"):
        return card.overlapping
    terms = with_submodules(loss_layers(learn.loss_func))
    is_binary = any(re.match("BCE|binary_cross_entropy", name_of(term)) for term in terms)
    if any(getattr(term, "overlapping", None) is True for term in terms):
        return True
    if not len(pairs):  # an export
        return is_binary and len(card_of(learn).classes or ()) > 2
    if (mask := pairs[0][1]).ndim == 2:
        return False
    masks = (pairs[index][1] for index in range(0, len(pairs), -(-len(pairs) // _SAMPLES)))
    if is_binary or any(((it == 1).sum(0) > 1).any() for it in masks):
        return True
    raise InputError(
        f"Sample 0 has the shapes {tuple(pairs[0][0].shape)} and {tuple(mask.shape)}, and its "
        "classes aren't seen to overlap. Segmentation needs an (H,W) mask of class ids. For a "
        "sigmoid for each class, make Predictor(learn.model, classes, overlapping=True)."
    )


def _unchanged(output: Any) -> Any:
    return output


def _first_sample(learn: Any, loader: Any) -> tuple[Tensor, Any]:
    """Return an image as it is stored, and the batch that the Learner makes of it."""
    if len(originals := _Originals(dataset := loader.dl.dataset)):
        return originals[0][0], loader.proc_batch(loader.dl.collate_fn([dataset[0]]))
    # An exported Learner has no data, but prepares any image as it did in validation.
    steps = card_of(learn).preprocessing or UNNORMALISED
    stem = next((it for it in learn.model.modules() if isinstance(it, nn.Conv2d)), None)
    if stem and stem.in_channels == 1:  # an export forgets its `convert_mode`
        steps = steps.for_bands(1)
    noise = torch.rand(steps.bands, 4, 5, generator=torch.Generator().manual_seed(0))
    image = steps.unstretch(resize(noise, steps.shape or (192, 256)))
    item = learn.data.single_ds.x.reconstruct(image)
    item.px = image  # which `reconstruct` has clipped to 0-1
    return image, learn.data.one_item(item)


def _with_any_range(steps: Preprocessing, pairs: _Originals) -> Preprocessing:
    """Let a data set's values through as they are, if they aren't those of a picture."""
    images = (pairs[index][0] for index in range(0, len(pairs), -(-len(pairs) // _SAMPLES)))
    ranges = [image.aminmax() for image in images if image.is_floating_point()]
    low, high = (
        min((float(it.min) for it in ranges), default=0),
        max((float(it.max) for it in ranges), default=1),
    )
    if low >= -0.001 and high <= 1.001:
        return steps
    warnings.warn(
        f"The data set's own code gives values from {low:.3g} to {high:.3g}, so the Predictor "
        "takes images in those units, and no photo's file. For photos, normalise the DataBunch.",
        stacklevel=4,
    )
    low, high = low - 4 * (high - low), high + 4 * (high - low)  # levels clip what lies beyond
    mean = tuple((mean - low) / (high - low) for mean in steps.mean)
    std = tuple(std / (high - low) for std in steps.std)
    return replace(steps, mean=mean, std=std, levels=((low, high),) * steps.bands)


def _prove_input(steps: Preprocessing, image: Tensor, images: Any, loader: Any) -> None:
    """Refuse unless `steps` make of an image what the Learner's loader does."""
    is_batch = isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] == steps.bands
    if not (is_batch and _are_alike(steps, image, images[0].float().cpu())):
        raise InputError(
            "A Predictor can't repeat what the validation loader does to an image, in its collate "
            f"{name_of(loader.dl.collate_fn)} or in the options of its transforms. {_REMEDY}"
        )


def _are_alike(steps: Preprocessing, image: Tensor, prepared: Tensor) -> bool:
    ours, theirs = map(steps.inverse, (steps.normalize(steps.resize(image)), prepared))
    if ours.shape == theirs.shape == image.shape:
        return bool((ours - theirs).abs().max() <= _INPUT_TOLERANCE)
    # Compare the part that both have, since validation may crop or pad. fastai resamples in its
    # own way, which moves an edge by up to a pixel.
    height, width = shape = [*map(min, ours.shape[1:], theirs.shape[1:])]
    ours, theirs = (F.adaptive_avg_pool2d(_centre(it, shape), _CELLS) for it in (ours, theirs))
    tolerance = _INPUT_TOLERANCE / 2 + 3 * theirs.std() / min(height, width)
    return steps.resizes and bool((ours - theirs).abs().mean() <= tolerance)


def _centre(image: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, length in enumerate(shape, 1):
        image = image.narrow(axis, (image.shape[axis] - length + 1) // 2, length)
    return image


def _with_sizes_that_fit(steps: Preprocessing, model: nn.Module, images: Tensor) -> Preprocessing:
    """Stretch images to sizes that the model takes: a U-Net's skips fit only at some."""
    if steps.shape or steps.multiple > 1:
        return steps
    height, width = images.shape[2:]
    for multiple in (it for it in _MULTIPLES if not (height % it or width % it)):
        sides = [multiple * (side // multiple + 1 | 1) for side in (height, width)]
        try:
            Segmenter(model).logits(resize(images, sides).to(first_weight(model).dtype))
        except RuntimeError:  # its tensors' shapes don't match, so try the next
            continue
        return replace(steps, multiple=multiple)
    return replace(steps, shape=(height, width))


def _prove_output(model: nn.Module, card: ModelCard, images: Tensor, output: Tensor) -> None:
    """Refuse unless a Predictor's probabilities for a batch are those of the Learner's output."""
    steps, size = card.preprocessing, images.shape[2:]
    with evaluating(model):
        logits = TorchScorer(model).logits(steps.unstretch(steps.inverse(images.float())), card)
    logits, output = resize(logits.cpu(), size), resize(output.float().cpu(), size)
    may_end_in_sigmoid = card.overlapping and Segmenter(model).spec is None
    if may_end_in_sigmoid and output.min() >= 0 and 0 < output.max() <= 1:
        raise InputError(
            "The model returns probabilities, and a Predictor of overlapping classes takes logits. "
            "Move its sigmoid into the loss, as BCEWithLogitsLoss has it."
        )
    ours, readings = activated(logits, card.overlapping), [activated(output, card.overlapping)]
    if object_of(card) is not None:  # a model of one channel may end in its sigmoid
        readings.append(torch.stack([1 - output[:, 1], output[:, 1]], 1))
    error = min(float((ours - theirs).abs().sum(1).mean()) / 2 for theirs in readings)
    if not error <= _OUTPUT_TOLERANCE:
        raise InputError(
            f"A Predictor's probabilities differ from the Learner's by {error:.2f} on average. One "
            "of learn.callbacks may change the input or the output, or the model may be random in "
            "eval mode. Move that step into the model."
        )
