"""A model with everything it needs to turn images into masks."""

import copy
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fastai_ext.devices import default_device, explained_out_of_memory
from fastai_ext.errors import CheckpointError, InputError, MissingFileError
from fastai_ext.files import PathLike, atomic_write
from fastai_ext.images import read_image, rgb_pixels
from fastai_ext.inference.windows import blended_rows, fill_mask
from fastai_ext.models.upernet import UPerNet
from fastai_ext.models.weights import load_weights
from fastai_ext.ops import resize
from fastai_ext.palette import Palette, default_palette
from fastai_ext.preprocessing import IMAGENET, Preprocessing, as_tensor

__all__ = ["Predictor"]

FORMAT = 1
_KEY = "fastai_ext"
ImageLike = PathLike | Image.Image | np.ndarray | Tensor


def _as_image(image: ImageLike) -> Tensor:
    if isinstance(image, Image.Image):
        image = rgb_pixels(ImageOps.exif_transpose(image), Path(getattr(image, "filename", "")))
    elif not isinstance(image, np.ndarray | Tensor):
        image = read_image(Path(image))
    if isinstance(image, np.ndarray):
        if image.ndim != 3 or image.shape[2] != 3:
            raise InputError(f"An array must be (H,W,3) RGB, not {image.shape}.")
        image = as_tensor(np.require(image, requirements=["C", "W"]))
    if image.ndim != 3 or len(image) != 3:
        raise InputError(f"A tensor must be (3,H,W) RGB, not {tuple(image.shape)}.")
    if image.dtype != torch.uint8 and (not image.is_floating_point() or image.max() > 1.001):
        raise InputError(
            f"Pixels must be uint8, or floats in 0-1; these are {image.dtype} up to {image.max()}."
        )
    return image.detach().cpu() if image.dtype == torch.uint8 else image.detach().float().cpu()


def _check_options(scales: Sequence[float], window: int | None, overlap: float, size: Any) -> None:
    if not len(scales) or not all(0 < zoom < math.inf for zoom in scales):
        raise InputError(f"scales={list(scales)} must be numbers above 0.")
    if not 0 <= overlap < 1:
        raise InputError(f"overlap={overlap} must be at least 0 and below 1.")
    for name, side in (("window", window), ("size", None if size == "native" else size)):
        if side is not None and (isinstance(side, str) or side < 1):
            raise InputError(f"{name}={side} must be a side of 1 pixel or more.")


class Predictor:
    """Predict masks with `model`, which maps normalised images to logits of any stride.

    `preprocessing` defaults to the model's own, or else to ImageNet's.
    """

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        *,
        preprocessing: Preprocessing | None = None,
        palette: Palette | None = None,
    ) -> None:
        self.model, self.classes = model, list(classes)
        self.preprocessing = preprocessing or getattr(model, "preprocessing", IMAGENET)
        self.palette = palette or default_palette(len(self.classes))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {layer: layer.training for layer in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for layer, training in modes.items():
                layer.training = training

    def _logits(self, image: Tensor, *, coarse: bool = False) -> Tensor:
        weight = next(self.model.parameters(), torch.zeros(()))
        batch = self.preprocessing.normalize(image.to(weight.device).unsqueeze(0))
        is_ours = type(self.model) is UPerNet and not self.model._forward_hooks
        model: Any = self.model.coarse_logits if coarse and is_ours else self.model
        logits = model(batch.to(weight.dtype))
        logits = logits["object"] if isinstance(logits, dict) and "object" in logits else logits
        if (
            not isinstance(logits, Tensor)
            or logits.ndim != 4
            or logits.shape[1] != len(self.classes)
        ):
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"The model returned {found}, and not (B,{len(self.classes)},h,w) logits. "
                "Name one class for each of its channels."
            )
        return logits[0].float()

    def predict(
        self,
        image: ImageLike,
        *,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        window: int | None = None,
        overlap: float = 0.25,
        size: int | Literal["native"] | None = None,
    ) -> np.ndarray:
        """Return the `(H,W)` class ids of an image, at its own size.

        Args:
            image: A path, a Pillow image, an `(H,W,3)` array or a `(3,H,W)` tensor.
            flip: Average with the prediction for the mirror image.
            scales: Average over these zooms of the model's size.
            window: Slide a square of this side over the image, once that has the model's size.
            overlap: The share of a window that the next one covers too.
            size: The shorter side at which the model sees it, if not the one of its training.
        """
        _check_options(scales, window, overlap, size)
        photo, preprocessing = _as_image(image), self.preprocessing
        if size is not None:
            preprocessing = replace(preprocessing, size=None if size == "native" else size)
        elif window is not None and preprocessing.scale_for(*photo.shape[1:]) < 0.5:
            warnings.warn(
                f"A large image is shrunk to the model's size, {preprocessing.size}, before the "
                "window slides. If the model learnt from tiles of it, set size to native.",
                stacklevel=2,
            )

        def advice() -> str:
            height, width = preprocessing.shape_for(photo.shape[1], photo.shape[2], max(scales))
            return (
                f"for one image, which the model sees at {height}x{width}. Set "
                f"{'a smaller' if window else 'a'} window, or lower size or scales."
            )

        with explained_out_of_memory(advice):
            return self._mask(photo, preprocessing, flip, scales, window, overlap)

    def _mask(
        self,
        photo: Tensor,
        preprocessing: Preprocessing,
        flip: bool,
        scales: Sequence[float],
        window: int | None,
        overlap: float,
    ) -> np.ndarray:
        zoomed = [preprocessing.resize(photo, zoom) for zoom in scales]
        shape = preprocessing.shape_for(*photo.shape[1:])
        is_one_view = len(zoomed) == 1 and not flip

        def views(rows: slice, columns: slice) -> Iterator[Tensor]:
            sides = rows.stop - rows.start, columns.stop - columns.start
            for whole in zoomed:
                crop = whole[
                    :,
                    _scaled(rows, shape[0], whole.shape[1]),
                    _scaled(columns, shape[1], whole.shape[2]),
                ]
                yield resize(self._logits(crop), sides)
                if flip:
                    yield resize(self._logits(crop.flip(-1)), sides).flip(-1)

        def score(rows: slice, columns: slice) -> Tensor:
            if is_one_view:  # logits, just as validation scores them
                return next(views(rows, columns))
            return reduce(Tensor.add_, (view.softmax(0) for view in views(rows, columns)))

        mask = np.empty(photo.shape[1:], np.uint8 if len(self.classes) <= 256 else np.int32)
        with self._evaluating():
            if window is not None:
                fill_mask(mask, blended_rows(score, shape, window, overlap), shape[0])
            elif is_one_view and shape == mask.shape:  # coarse logits are enlarged in bands
                logits = self._logits(zoomed[0], coarse=True)
                fill_mask(mask, [logits], logits.shape[1])
            else:
                fill_mask(mask, [score(slice(0, shape[0]), slice(0, shape[1]))], shape[0])
        return mask

    def save(self, path: PathLike) -> Path:
        """Write one safetensors file, after checking that it predicts as the live model does."""
        is_ours = type(self.model) is UPerNet
        description = {
            "format": FORMAT,
            "model": type(self.model).__name__,
            "upernet": self.model.options if is_ours else None,
            "classes": self.classes,
            "palette": self.palette,
            "preprocessing": asdict(self.preprocessing),
        }
        state = self.model.state_dict()
        tensors = {
            key: it.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, it in state.items()
        }
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))
            file.flush()
            self._check_copy(Path(file.name), None if is_ours else copy.deepcopy(self.model))
        return Path(path)

    def _check_copy(self, path: Path, model: nn.Module | None) -> None:
        remedy = "If you changed the UPerNet's layers, subclass it, and pass it to load as model=."
        weight = next(self.model.parameters(), torch.zeros(()))
        try:
            loaded = Predictor.load(path, model=model, device=weight.device)
        except CheckpointError as error:
            raise CheckpointError(f"The predictor wasn't saved. {error} {remedy}") from None
        loaded.model.to(weight.dtype)
        side = self.preprocessing.size or 96
        probe = torch.rand(3, side, side, generator=torch.Generator().manual_seed(0))
        with self._evaluating():
            live, saved = self._logits(probe), loaded._logits(probe)
        if not (live - saved).abs().max() <= 1e-2 * live.abs().max():  # a GPU may round in TF32
            raise CheckpointError(f"The predictor wasn't saved: the file's logits differ. {remedy}")

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        model: nn.Module | None = None,
        device: torch.device | str | None = None,
    ) -> "Predictor":
        """Read a saved predictor, without running any code from it.

        The file rebuilds a `UPerNet`. For any other architecture, pass an instance as `model`.
        `device` defaults to CUDA where there is one.
        """
        description, tensors = _read(Path(path))
        if model is None:
            if description["upernet"] is None:
                raise CheckpointError(
                    f"{path} holds a {description['model']}. Build one, and pass it as model=."
                )
            with torch.random.fork_rng(devices=[]):  # loading must not disturb a seeded program
                model = UPerNet(**description["upernet"])
        load_weights(model, tensors)
        settings: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v
            for k, v in description["preprocessing"].items()
        }
        return cls(
            model.to(device or default_device()).eval(),
            description["classes"],
            preprocessing=Preprocessing(**settings),
            palette=[tuple(colour) for colour in description["palette"]],
        )


def _scaled(span: slice, side: int, new_side: int) -> slice:
    start = min(round(span.start * new_side / side), new_side - 1)
    return slice(start, max(round(span.stop * new_side / side), start + 1))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise MissingFileError(f"There is no predictor at {path}. Check the path.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_KEY])
        tensors = safetensors.torch.load(path.read_bytes())  # a mapped file couldn't be renamed
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged, or is no predictor ({error!r}). Write one with Predictor.save "
            "or fastai-ext export."
        ) from error
    if description["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has predictor format {description['format']}, and this fastai_ext reads up "
            f"to format {FORMAT}. Upgrade fastai_ext."
        )
    return description, tensors
