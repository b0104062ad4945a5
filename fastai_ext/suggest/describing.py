"""Describe an image by a backbone's features, and by how unsure a model is of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fastai_ext.imaging.palette import as_picture
from fastai_ext.imaging.preprocessing import Preprocessing, as_array, as_tensor
from fastai_ext.inference.averaging import members_of
from fastai_ext.inference.decision import RowScores
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.predictor import Predictor, read_scores
from fastai_ext.inference.scorer import evaluating
from fastai_ext.models.backbone import Backbone
from fastai_ext.models.catalogue import Kind, look_up
from fastai_ext.models.transformer import TransformerBackbone

__all__ = ["Describer", "doubt_of"]

_SIZE, _LONGEST = 224, 448


@dataclass(frozen=True)
class Describer:
    """A backbone and its input. One that `takes_pictures` sees any image as 8-bit RGB."""

    backbone: nn.Module
    preprocessing: Preprocessing
    takes_pictures: bool

    @classmethod
    def pretrained(cls, name: str, device: torch.device) -> Self:
        """Download a backbone, by a name that `model.backbone` takes."""
        entry = look_up(name)
        kind = TransformerBackbone if entry.kind is Kind.PLAIN_TRANSFORMER else Backbone
        backbone = kind(entry, pretrained=True).to(device)
        return cls(backbone, backbone.preprocessing, True)

    @classmethod
    def of(cls, predictor: Predictor) -> Self | None:
        """Take a model's own backbone, if it has one of ours."""
        for model, card in members_of(predictor.model, predictor.card):
            for layer in model.modules():
                if isinstance(layer, Backbone | TransformerBackbone):
                    return cls(layer, card.preprocessing, False)
        return None

    def features(self, image: Tensor) -> np.ndarray:
        """Return the means of the two deepest maps of a `(C,H,W)` image."""
        steps = replace(self.preprocessing, size=_SIZE, longest=_LONGEST, shape=None)
        image = steps.resize(_picture(image) if self.takes_pictures else image)
        device = next(self.backbone.parameters()).device
        with torch.inference_mode(), evaluating(self.backbone):
            maps = self.backbone(steps.normalize(image[None].to(device)))[-2:]
            means = [nn.functional.normalize(level.float().mean((2, 3)))[0] for level in maps]
        # Each small tensor that is kept would pin about 100 kB of the heap.
        return torch.cat(means).cpu().numpy().copy()


def _picture(image: Tensor) -> Tensor:
    """Return an image as RGB bytes. Of many bands, each third makes one colour."""
    pixels = as_array(image)
    if pixels.shape[2] > 3:
        with np.errstate(all="ignore"):  # fillers for no data overflow, and aren't shown
            thirds = [third.mean(2, np.float32) for third in np.array_split(pixels, 3, 2)]
        pixels = np.dstack(thirds).astype(pixels.dtype)
    return as_tensor(np.ascontiguousarray(as_picture(pixels)))


def doubt_of(predictor: Predictor, image: Tensor) -> float:
    """Return the share of an image's pixels that a model itself expects to get wrong."""
    sums = []

    def add(chunk: RowScores) -> list[Tensor]:
        scores = chunk.probabilities()
        sure = torch.maximum(scores, 1 - scores) if chunk.overlapping else scores.amax(1)
        sums.append(float((1 - sure).sum()))
        return []

    read_scores(predictor, [image], AS_TRAINED, add)
    return sum(sums) / image[0].numel()
