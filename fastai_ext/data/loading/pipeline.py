"""From decoded pairs to training crops, which stay uint8 until they are on their device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from fastai_ext.base.rng import draw_seed, seeded
from fastai_ext.data.loading.augment import Augmentation
from fastai_ext.data.loading.sampling import Draw
from fastai_ext.data.loading.workers import single_thread_in_worker
from fastai_ext.errors import InputError
from fastai_ext.imaging.preprocessing import Preprocessing, as_array, as_tensor, resize_labels

__all__ = ["TrainingPairs"]

Transform = Callable[..., Any]


@dataclass
class TrainingPairs:
    """The augmented view of a data set of `(image, mask)`.

    An index from `EpochSampler` brings the seed of its sample. `transform` runs first, on the
    whole pair at the model's size: an albumentations pipeline, or a function of `(image, mask)`.
    """

    pairs: Any
    augmentation: Augmentation
    preprocessing: Preprocessing
    shape: tuple[int, int]
    ignore_index: int
    transform: Transform | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        single_thread_in_worker()
        # Any sampler but ours gives plain indices.
        draw = index if isinstance(index, Draw) else Draw(index, draw_seed())
        image, mask = self.pairs[int(index)]
        base_scale = self.preprocessing.scale_for(*mask.shape[-2:])
        stretch = self.preprocessing.stretch
        is_ready = image.dtype == torch.uint8 and len(image) == 3 and not self.preprocessing.levels
        if self.transform is not None:  # scaled first, so that its own sizes are the model's pixels
            image, base_scale, is_ready = stretch(self.preprocessing.resize(image)), 1.0, True
            mask = torch.from_numpy(resize_labels(mask.numpy(), image.shape[1:]))
            image, mask = _transformed(self.transform, image.clone(), mask, draw.seed)
        labels = mask.numpy()
        limits = np.iinfo(labels.dtype)
        if labels.dtype == np.int64 or not limits.min <= self.ignore_index <= limits.max:
            labels = labels.astype(np.int32)
        pixels, labels = self.augmentation.apply(
            as_array(image),
            labels,
            np.random.default_rng(draw.seed),
            shape=self.shape[::-1] if draw.portrait else self.shape,
            base_scale=base_scale,
            ignore_index=self.ignore_index,
            prepare=None if is_ready else lambda part: as_array(stretch(as_tensor(part))),
        )
        # Back in the file's units, which is what `normalize` takes from every source.
        return self.preprocessing.unstretch(as_tensor(pixels)), torch.from_numpy(labels)


def _transformed(
    transform: Transform, image: Tensor, mask: Tensor, seed: int
) -> tuple[Tensor, Tensor]:
    with seeded(seed):
        if hasattr(transform, "set_random_seed"):  # albumentations has generators of its own
            transform.set_random_seed(seed % 2**32)
            labels = np.ascontiguousarray(as_array(mask)) if mask.ndim == 3 else mask.numpy()
            result = transform(image=np.ascontiguousarray(as_array(image)), mask=labels)
            image, mask = result["image"], result["mask"]
            if isinstance(image, np.ndarray):
                image, mask = as_tensor(np.ascontiguousarray(image)), torch.tensor(np.array(mask))
            if labels.ndim == 3 and mask.shape[:2] == image.shape[1:]:  # the planes are still last
                mask = mask.permute(2, 0, 1)
        elif type(transform).__module__ == "torchvision.transforms.transforms":
            raise InputError(
                f"{type(transform).__name__} from torchvision.transforms takes no mask. Use the "
                "one in torchvision.transforms.v2."
            )
        else:
            image, mask = transform(tv_tensors.Image(image), tv_tensors.Mask(mask))
    out_of_range = image.is_floating_point() and not (image.min() >= -1e-3 and image.max() <= 1.001)
    if image.shape[-2:] != mask.shape[-2:] or out_of_range:
        raise InputError(
            f"The transform returned a {image.dtype} image of {tuple(image.shape)} and a mask of "
            f"{tuple(mask.shape)}. It must keep both the same size, and the image uint8 or in 0-1: "
            "normalisation comes later."
        )
    return image.as_subclass(Tensor), mask.as_subclass(Tensor)
