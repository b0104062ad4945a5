"""A model with everything it needs to turn images into masks."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastai_ext.base.devices import (
    DTYPES,
    Precision,
    default_device,
    explained_out_of_memory,
    precision_on,
)
from fastai_ext.base.files import PathLike, atomic_write, remove_leftovers
from fastai_ext.base.limits import LARGEST_SCALE, LARGEST_SIZE
from fastai_ext.base.ops import resize
from fastai_ext.base.targets import class_scores
from fastai_ext.data.words import sided_classes
from fastai_ext.errors import CheckpointError, InputError, printable, some
from fastai_ext.imaging.palette import Palette, default_palette
from fastai_ext.imaging.preprocessing import Preprocessing, enlargement_fault
from fastai_ext.imaging.row_chunks import row_bands
from fastai_ext.inference.decision import Rows, check_threshold, label_dtype
from fastai_ext.inference.folding import FoldedWeights, can_be_folded
from fastai_ext.inference.inputs import ImageLike, ImageMismatch, as_image, scene_fault
from fastai_ext.inference.onnx.export import write_onnx
from fastai_ext.inference.onnx.file import OnnxFile, is_onnx
from fastai_ext.inference.predictor_file import Header, encode_predictor, read_predictor
from fastai_ext.inference.rebuilding import rebuild
from fastai_ext.inference.windows import OVERLAP, blended_rows, resized_rows
from fastai_ext.models.foreign import as_segmenter, trained_preprocessing
from fastai_ext.models.weights import load_weights

__all__ = ["Predictor"]


def _check_options(scales: Sequence[float], window: int | None, overlap: float, size: Any) -> None:
    if not len(scales) or not all(0 < zoom <= LARGEST_SCALE for zoom in scales):
        raise InputError(f"scales={list(scales)} must be numbers above 0, up to {LARGEST_SCALE}.")
    if not 0 <= overlap < 1:
        raise InputError(f"overlap={overlap} must be at least 0 and below 1.")
    for name, length in (("window", window), ("size", None if size == "native" else size)):
        if length is not None and (isinstance(length, str) or not 1 <= length <= LARGEST_SIZE):
            raise InputError(
                f"{name}={length} must be a length of 1 pixel or more, up to {LARGEST_SIZE:,}."
            )


class Predictor:
    """A model with its preprocessing, classes and palette, which turns images into masks.

    Args:
        model: Maps normalised `(B,bands,H,W)` images to `(B,C,h,w)` logits of any stride. Of a
            `MultiTaskUPerNet`, the object head is used. One channel is the logit of the second of
            two classes. The model stays on its device.
        classes: The name of each class. A single name gets "background" before it.
        preprocessing: How images are scaled and normalised. By default as the model's Learner
            validated them, or else the model's own `.preprocessing`, or else ImageNet's.
        palette: An RGB colour in 0-255 for each class. By default, generated colours.
        threshold: For two classes, the probability from which a pixel is the object. By default,
            the likelier class wins.
        precision: "bf16" or "fp16" predicts in mixed precision, which changes a few labels. "auto"
            is bf16 where the device has it natively, and else fp32 on a CPU and fp16 on a GPU.

    Attributes:
        threshold_tuned_on: The split on which `threshold` was chosen, such as "val", or None.
        label_options: How its run read the masks, as JSON values, for `fastai-ext evaluate`.
        pixel_type: How its run's images were stored, such as "uint16", if deeper than a byte.

    Raises:
        InputError: `threshold` is no probability for two classes, or `precision` is unknown.
    """

    # A predictor that an earlier release pickled has none of these.
    threshold: float | None = None
    threshold_tuned_on: str | None = None
    label_options: dict[str, Any] | None = None
    pixel_type: str | None = None
    precision: Precision = "fp32"
    _folded: FoldedWeights | None = None

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        *,
        preprocessing: Preprocessing | None = None,
        palette: Palette | None = None,
        threshold: float | None = None,
        precision: Precision = "fp32",
    ) -> None:
        self.model, self.classes, self.threshold = model, list(classes), threshold
        if len(self.classes) == 1:
            self.classes, palette = ["background", *classes], palette and [(0, 0, 0), *palette]
        self.preprocessing = preprocessing or trained_preprocessing(model)
        self.palette = palette or default_palette(len(self.classes))
        self.precision = precision
        check_threshold(threshold, self.classes)
        precision_on(self.device, precision)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_folded"}

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return next(self.model.parameters(), torch.zeros(())).device

    def _header(self) -> Header:
        check_threshold(self.threshold, self.classes)
        return Header(
            type(self.model).__name__,
            as_segmenter(self.model).spec,
            self.classes,
            self.palette,
            self.preprocessing,
            None if self.threshold is None else float(self.threshold),
            None if self.threshold is None else self.threshold_tuned_on,
            self.label_options,
            self.pixel_type,
            None if self.precision == "fp32" else self.precision,
        )

    @classmethod
    def _from_header(cls, model: nn.Module, header: Header) -> Self:
        predictor = cls(
            model, header.classes, preprocessing=header.preprocessing, palette=header.palette
        )
        predictor.classes, predictor.palette = header.classes, header.palette
        predictor.threshold, predictor.pixel_type = header.threshold, header.pixel_type
        predictor.threshold_tuned_on = header.threshold_tuned_on
        predictor.label_options = header.label_options
        predictor.precision = header.precision or "fp32"
        return predictor

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Switch to eval mode without gradients, and restore each layer's mode afterwards."""
        modes = {layer: layer.training for layer in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for layer, training in modes.items():
                layer.training = training

    def _fold(self) -> None:
        """Prepare the weights, unless that is done and they haven't changed since."""
        segmenter = as_segmenter(self.model)
        dtype = DTYPES[precision_on(self.device, self.precision)]
        # A user's own model may take another path through its layers for each image.
        if segmenter.spec is None or not can_be_folded(self.model):
            self._folded = None
        elif self._folded is None or not self._folded.is_for(self.model, dtype):
            bands = segmenter.spec.in_channels
            self._folded = FoldedWeights(self.model, segmenter.logits, bands, dtype)

    def _logits(self, image: Tensor, *, coarse: bool = False) -> Tensor:
        return self._batch_logits(image.unsqueeze(0), coarse=coarse)[0]

    def _batch_logits(self, images: Tensor, *, coarse: bool) -> Tensor:
        weight = next(self.model.parameters(), torch.zeros(()))
        batch = self.preprocessing.normalize(images.to(weight.device))
        with ExitStack() as contexts:
            if (precision := precision_on(weight.device, self.precision)) != "fp32":
                contexts.enter_context(torch.autocast(weight.device.type, DTYPES[precision]))
            if self._folded is not None:
                contexts.enter_context(self._folded)
            logits = as_segmenter(self.model).logits(batch.to(weight.dtype), coarse=coarse)
        logits = class_scores(logits) if len(self.classes) > 1 else logits
        if logits.ndim != 4 or logits.shape[1] != len(self.classes):
            raise InputError(
                f"The model returned the shape {tuple(logits.shape)}; expected "
                f"(B,{len(self.classes)},h,w) logits. Name one class for each of its channels."
            )
        return logits.float()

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
            image: A path, a Pillow image, an `(H,W,C)` array or a `(C,H,W)` tensor, with the
                model's bands. Pixels are uint8 or floats in 0-1. A model with `levels` takes an
                array as its files store it, and a tensor as its data set gives it.
            flip: Average with the prediction for the mirror image.
            scales: Average over these zooms of the model's size.
            window: Slide a square window of this many pixels over the image, after the image is
                scaled to the model's size. This bounds the memory for a large image. By default, it
                is the window in `preprocessing`, which a run on large images has.
            overlap: The fraction of a window that the next one also covers.
            size: Scale the image's shorter side to this many pixels, in place of the size in
                `preprocessing`. "native" doesn't scale it.

        Returns:
            A uint8 array, or int32 with more than 256 classes.

        Raises:
            InputError: The image or an option is invalid, or the model's output doesn't have a
                channel for each class.
            ResourceError: The memory ran out.
        """
        with self._scored(image, flip, scales, window, overlap, size) as (shape, parts):
            mask = np.empty(shape, label_dtype(self.classes))
            for rows in parts:
                mask[rows.span] = rows.labels(self.classes, self.threshold).cpu().numpy()
        return mask

    def probabilities(
        self,
        image: ImageLike,
        *,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        window: int | None = None,
        overlap: float = 0.25,
        size: int | Literal["native"] | None = None,
    ) -> np.ndarray:
        """Return each class's probability as `(C,H,W)` float32, at the image's own size.

        Args:
            image, flip, scales, window, overlap, size: As in `predict`.
        """
        with self._scored(image, flip, scales, window, overlap, size) as (shape, parts):
            result = np.empty((len(self.classes), *shape), np.float32)
            for rows in parts:
                result[:, rows.span] = rows.probabilities().cpu().numpy()
        return result

    @contextmanager
    def _scored(
        self,
        image: ImageLike,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        window: int | None = None,
        overlap: float = 0.25,
        size: int | Literal["native"] | None = None,
    ) -> Iterator[tuple[Sequence[int], Iterator[Rows]]]:
        """Give an image's shape and its scores, which come a few rows at a time."""
        window = self.preprocessing.window if window is None else window
        _check_options(scales, window, overlap, size)
        if flip and (sided := sided_classes(self.classes)):
            raise InputError(f"A mirror would exchange the sides of {some(sided)}. Leave out flip.")
        photo, preprocessing = as_image(image, self.preprocessing), self.preprocessing
        if size is not None:
            preprocessing = replace(preprocessing, size=None if size == "native" else size)
        elif finding := scene_fault(photo.shape[1:], preprocessing):
            raise ImageMismatch(finding)
        elif window is not None and preprocessing.scale_for(*photo.shape[1:]) < 0.5:
            warnings.warn(
                f"A large image is shrunk to the model's size, {preprocessing.size}, before the "
                "window slides. If the model learnt from tiles of it, set size to native.",
                stacklevel=4,
            )

        # The views' scores are added up at the zoom 1, whichever zooms there are.
        largest = preprocessing.shape_for(photo.shape[1], photo.shape[2], max(*scales, 1))
        if finding := enlargement_fault(photo.shape[1:], largest, in_windows=window is not None):
            raise ImageMismatch(f"The image {finding}. Lower size or scales.")

        def advice() -> str:
            height, width = preprocessing.shape_for(photo.shape[1], photo.shape[2], max(scales))
            return (
                f"for one image, which the model sees at {height}x{width}. Set "
                f"{'a smaller' if window else 'a'} window, or lower size or scales."
            )

        with explained_out_of_memory(advice), self._evaluating():
            self._fold()
            yield photo.shape[1:], self._rows(photo, preprocessing, flip, scales, window, overlap)

    def _takes_batches(self, **options: Any) -> bool:
        """Return whether `_scored_together` gives what `predict` does with these options."""
        is_one_view = list(options.get("scales", [1])) == [1] and not options.get("flip")
        is_as_trained = options.get("window") is None and options.get("size") is None
        is_ours = type(self) is Predictor  # a subclass may have a `predict` of its own
        return is_ours and is_one_view and is_as_trained and self.preprocessing.window is None

    def _scored_together(self, images: Sequence[ImageLike]) -> list[Iterator[Rows]]:
        """Score images of one size in one batch, as `_scored` does without options or a window."""
        photos = [as_image(image, self.preprocessing) for image in images]
        shape = photos[0].shape[1:]
        if finding := enlargement_fault(shape, self.preprocessing.shape_for(*shape)):
            raise ImageMismatch(f"The image {finding}.")
        if finding := scene_fault(shape, self.preprocessing):
            raise ImageMismatch(finding)
        batch = torch.stack([self.preprocessing.resize(photo) for photo in photos])
        with self._evaluating():
            self._fold()
            logits = self._batch_logits(batch, coarse=batch.shape[2:] == shape)

        def rows_of(scores: Tensor) -> Iterator[Rows]:
            scores = scores if batch.shape[2:] == shape else resize(scores, batch.shape[2:])
            yield from (Rows(*part, 0) for part in resized_rows([scores], scores.shape[1], shape))

        return list(map(rows_of, logits))

    def _rows(
        self,
        photo: Tensor,
        preprocessing: Preprocessing,
        flip: bool,
        scales: Sequence[float],
        window: int | None,
        overlap: float,
    ) -> Iterator[Rows]:
        zoomed = [preprocessing.resize(photo, zoom) for zoom in scales]
        shape = preprocessing.shape_for(*photo.shape[1:])
        is_one_view = len(zoomed) == 1 and not flip

        def views(rows: slice, columns: slice) -> Iterator[Tensor]:
            crop_shape = rows.stop - rows.start, columns.stop - columns.start
            for whole in zoomed:
                crop = whole[
                    :,
                    _scaled(rows, shape[0], whole.shape[1]),
                    _scaled(columns, shape[1], whole.shape[2]),
                ]
                yield resize(self._logits(crop), crop_shape)
                if flip:
                    yield resize(self._logits(crop.flip(-1)), crop_shape).flip(-1)

        def score(rows: slice, columns: slice) -> Tensor:
            if is_one_view:  # logits, just as validation scores them
                return next(views(rows, columns))
            return reduce(Tensor.add_, (view.softmax(0) for view in views(rows, columns)))

        strips: Iterable[Tensor]
        if window is not None:
            strips, n_rows = blended_rows(score, shape, window, overlap), shape[0]
        elif is_one_view and shape == photo.shape[1:]:  # coarse logits are enlarged in bands
            logits = self._logits(zoomed[0], coarse=True)
            strips, n_rows = [logits], logits.shape[1]
        else:
            strips, n_rows = [score(slice(0, shape[0]), slice(0, shape[1]))], shape[0]
        softmaxes = 0 if is_one_view else len(zoomed) * (2 if flip else 1)
        for span, scores in resized_rows(strips, n_rows, photo.shape[1:]):
            yield Rows(span, scores, softmaxes)

    def save(self, path: PathLike) -> Path:
        """Write the weights, classes, palette, preprocessing and options to one safetensors file.

        Args:
            path: The file to write or replace. For a name in .onnx, this is `export_onnx`.

        Returns:
            That path.

        Raises:
            CheckpointError: Loaded again, the file doesn't predict as the model does. Nothing is
                written then.
            OSError: The file can't be written. An earlier one stays whole.
        """
        if Path(path).suffix.lower() == ".onnx":
            return self.export_onnx(path)
        header = self._header()
        remove_leftovers(Path(path), shared=True)
        with atomic_write(path) as file:
            file.write(encode_predictor(header, self.model.state_dict()))
            file.flush()
            self._check_file(Path(file.name), None if header.spec else copy.deepcopy(self.model))
        return Path(path)

    def export_onnx(self, path: PathLike, *, dtype: str | None = None) -> Path:
        """Write one ONNX file that does all that `predict` does by default, in fp32.

        Its input `image` is `(B,H,W,bands)`, of any batch, height and width. Its outputs are
        `labels`, `(B,H,W)`, and `probabilities`, `(B,C,H,W)`. It needs the `onnx` extra.

        Args:
            path: The file to write or replace.
            dtype: The type of `image`: "uint8", "uint16", "int16" or "float32". By default, that of
                a run's images. Otherwise uint8, or float32 where the preprocessing has `levels`.

        Returns:
            That path.

        Raises:
            CheckpointError: The model can't be traced for every size, or in onnxruntime the file
                doesn't predict as the model does. Nothing is written then.
            InputError: The extra is missing, or the model's output isn't logits for its classes.
            OSError: The file can't be written. An earlier one stays whole.
        """
        header = replace(self._header(), precision=None)
        model = copy.deepcopy(self.model).cpu().float().eval()

        def probabilities_of(preprocessing: Preprocessing, image: Tensor) -> Tensor:
            any_size = replace(preprocessing, source_size=None)
            reference = Predictor(model, self.classes, preprocessing=any_size)
            return torch.from_numpy(reference.probabilities(image))

        write_onnx(Path(path), model, header, dtype, probabilities_of)
        return Path(path)

    def _check_file(self, path: Path, model: nn.Module | None) -> None:
        """Load the file, into `model` if given, and compare its logits with the live model's."""
        remedy = "If you changed the UPerNet's layers, subclass it, and pass it to load as model=."
        weight = next(self.model.parameters(), torch.zeros(()))
        try:
            loaded = Predictor.load(path, model=model, device=weight.device)
        except CheckpointError as error:
            raise CheckpointError(f"The predictor wasn't saved. {error} {remedy}") from None
        loaded.model.to(weight.dtype)
        size = self.preprocessing.size or 96
        shape = self.preprocessing.bands, size, size
        probe = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        probe = self.preprocessing.unstretch(probe)
        with self._evaluating():  # both unfolded and in full precision
            live, saved = (
                Predictor(it.model, it.classes, preprocessing=it.preprocessing)._logits(probe)
                for it in (self, loaded)
            )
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
        """Read a saved predictor, without running any code from the file.

        Args:
            path: A file from `Predictor.save` or `fastai-ext export`. An ONNX file runs in
                onnxruntime on the CPU, and refuses the options of `predict`.
            model: An instance to load the weights into. The file itself rebuilds any
                `model.architecture`. Any other model, a subclass included, must be passed here.
            device: Where to put the model. By default, a GPU where there is one.

        Raises:
            CheckpointError: The file is missing, damaged or of a newer format, its weights don't
                match `model`, or it needs a `model` and none was given.
            InputError: An ONNX file is given a `model` or a GPU, or onnxruntime is missing.
        """
        if os.path.isfile(path) and is_onnx(Path(path)):
            return _OnnxPredictor.open(Path(path), model, device)
        header, tensors = read_predictor(Path(path))
        if model is not None:
            load_weights(model, tensors)
        elif header.spec is not None:
            model = rebuild(Path(path), header.spec, tensors)
        else:
            raise CheckpointError(
                printable(f"{path} holds a {header.model_name}. Build one, and pass it as model=.")
            )
        vars(model)["trained_input"] = asdict(header.preprocessing)
        return cls._from_header(model.to(device or default_device()).eval(), header)


class _OnnxPredictor(Predictor):
    """Predicts with an ONNX file. Its `model` is an empty stand-in."""

    _file: OnnxFile

    @classmethod
    def open(cls, path: Path, model: nn.Module | None, device: torch.device | str | None) -> Self:
        name = printable(str(path))
        if model is not None:
            raise InputError(f"{name} is ONNX, and holds its whole model. Leave out model=.")
        if torch.device(device or "cpu").type != "cpu":
            raise InputError(f"{name} is ONNX, and runs on the CPU here. Leave out device.")
        file = OnnxFile(path.read_bytes(), name)
        predictor = cls._from_header(nn.Module(), file.header)
        predictor._file = file
        return predictor

    @contextmanager
    def _scored(
        self,
        image: ImageLike,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        window: int | None = None,
        overlap: float = OVERLAP,
        size: int | Literal["native"] | None = None,
    ) -> Iterator[tuple[Sequence[int], Iterator[Rows]]]:
        own = self._file.header.preprocessing
        differs = {
            "precision": self.precision not in ("fp32", "auto"),
            "flip": flip,
            "scales": list(scales) != [1],
            "window": window not in (None, own.window),
            "overlap": overlap != OVERLAP,
            "size": size not in (None, own.size or "native"),
        }
        if refused := [name for name in differs if differs[name]]:
            raise InputError(
                f"{self._file.name} is ONNX, and predicts only as it was exported. Leave out "
                f"{' and '.join(refused)}, or use the run or a safetensors file."
            )
        photo = as_image(image, own)
        shape = photo.shape[1:]
        if finding := enlargement_fault(shape, own.shape_for(shape[0], shape[1])):
            raise ImageMismatch(f"The image {finding}. Crop it.")
        if size is None and (finding := scene_fault(shape, self.preprocessing)):
            raise ImageMismatch(f"{finding} Only the run or a safetensors file takes a window.")
        _, [probabilities] = self._file.run(photo.unsqueeze(0))
        spans = row_bands(probabilities.unsqueeze(0), shape)
        yield shape, (Rows(span, probabilities[:, span], 1) for span in spans)

    def _header(self) -> Header:
        raise InputError(
            f"{self._file.name} is ONNX, and can't be exported again. Export its run, or a "
            "safetensors file."
        )


def _scaled(span: slice, length: int, new_length: int) -> slice:
    """Map a span of an axis onto that axis resized, keeping at least one pixel."""
    start = min(round(span.start * new_length / length), new_length - 1)
    return slice(start, max(round(span.stop * new_length / length), start + 1))
