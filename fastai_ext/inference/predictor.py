"""A model with everything it needs to turn images into masks."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastai_ext.base.devices import Precision, default_device, explained_out_of_memory, precision_on
from fastai_ext.base.files import PathLike, atomic_write, remove_leftovers, write_bytes
from fastai_ext.base.targets import ignore_index_for
from fastai_ext.errors import CheckpointError, InputError, printable
from fastai_ext.imaging.card import Decision, ModelCard
from fastai_ext.imaging.palette import Palette, default_palette
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.averaging import Ensemble, averaged_card, members_of, scorer_for
from fastai_ext.inference.decision import RowScores, check_threshold
from fastai_ext.inference.from_learner import model_of, proven_card
from fastai_ext.inference.header import Header, Member
from fastai_ext.inference.inputs import ImageLike, as_image
from fastai_ext.inference.objects import OBJECT_COLUMNS, least_area, list_objects
from fastai_ext.inference.onnx.export import checked_onnx
from fastai_ext.inference.onnx.file import OnnxScorer, is_onnx
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.predictor_file import (
    encode_predictor,
    read_predictor,
    rebuild,
    rebuild_members,
)
from fastai_ext.inference.scorer import Scorer, TorchScorer, evaluating, first_weight
from fastai_ext.inference.verdict import FaultScores, Verdict
from fastai_ext.models.foreign import Segmenter, trained_preprocessing
from fastai_ext.models.weights import load_weights

__all__ = ["Predictor", "onnx_content", "onnx_predictor", "read_scores"]

T = TypeVar("T")


class _Part(Generic[T]):
    """An attribute that lies within a predictor's card or scorer. Setting it replaces those."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __get__(self, predictor: Any, owner: type) -> T:
        return attrgetter(self.path)(predictor) if predictor is not None else self  # type: ignore

    def __set__(self, predictor: Any, value: Any) -> None:
        path = self.path
        while "." in path:
            path, name = path.rsplit(".", 1)
            value = replace(attrgetter(path)(predictor), **{name: value})
        setattr(predictor, path, value)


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
            the likelier class wins. Classes that overlap share one, or have one each.
        overlapping: A pixel may have several classes, or none. Each channel is then a sigmoid of
            its own, and no class is the background.
        precision: "bf16" or "fp16" predicts in mixed precision, which changes a few labels. "auto"
            is bf16 where the device has it natively, and else fp32 on a CPU and fp16 on a GPU.

    Attributes:
        card: All that is known of the model besides its weights. The other attributes, and
            `classes`, `preprocessing`, `palette` and `threshold`, read and replace its fields.
        threshold_tuned_on: The split on which `threshold` was chosen, such as "val", or None.
        min_area: The pixels under which a region is no object. A run chooses it on val.
        label_options: How its run read the masks, as JSON values, for `fastai-ext evaluate`.
        pixel_type: How its run's images were stored, such as "uint16", if deeper than a byte.

    Raises:
        InputError: `threshold` is no probability for two classes, or `precision` is unknown.
    """

    card: ModelCard
    scorer: Scorer
    model = _Part[nn.Module]("scorer.model")
    precision = _Part[Precision]("scorer.precision")
    classes = _Part[list[str]]("card.classes")
    palette = _Part[Palette]("card.palette")
    preprocessing = _Part[Preprocessing]("card.preprocessing")
    threshold = _Part[float | tuple[float, ...] | None]("card.decision.threshold")
    threshold_tuned_on = _Part[str | None]("card.decision.tuned_on")
    min_area = _Part[int]("card.min_area")
    label_options = _Part[dict[str, Any] | None]("card.label_options")
    pixel_type = _Part[str | None]("card.pixel_type")

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        *,
        preprocessing: Preprocessing | None = None,
        palette: Palette | None = None,
        threshold: float | tuple[float, ...] | None = None,
        overlapping: bool = False,
        precision: Precision = "fp32",
    ) -> None:
        if len(names := list(classes)) == 1 and not overlapping:
            names, palette = ["background", *names], palette and [(0, 0, 0), *palette]
        check_threshold(threshold, names, overlapping)
        self.scorer = scorer_for(model, precision)
        self.card = ModelCard(
            classes=names,
            ignore_index=ignore_index_for(2 if overlapping else len(names)),
            palette=palette or default_palette(len(names)),
            preprocessing=preprocessing or trained_preprocessing(model),
            decision=Decision(threshold),
            overlapping=overlapping,
        )
        precision_on(self.device, precision)

    @classmethod
    def from_card(cls, model: nn.Module, card: ModelCard, *, precision: Precision = "fp32") -> Self:
        """Make a predictor that has all its facts from one card.

        Args:
            model, precision: As in `Predictor`.
            card: Such as another predictor's `card`.
        """
        check_threshold(card.decision.threshold, card.classes, card.overlapping)
        predictor = cls(model, card.classes, preprocessing=card.preprocessing)
        precision_on(predictor.device, precision)
        predictor.card, predictor.precision = card, precision
        return predictor

    @classmethod
    def from_learner(cls, learn: Any, classes: Sequence[str] | None = None) -> Self:
        """Make a predictor with a Learner's model, classes, size, normalisation and ignore label.

        It proves itself on a validation image: its input must be the Learner's, but for the way of
        resampling, and so must its probabilities. The model is shared, and not copied.

        Args:
            learn: With fastai's data block, `DataBunch.create`, `segmentation_bunch`, or from
                `load_learner`.
            classes: The name of each class, if `learn.data` has none. By default, their ids.

        Raises:
            InputError: A transform, a collate or a callback can't be repeated, and is named.
        """
        return cls.from_card(model_of(learn), proven_card(learn, classes))

    @classmethod
    def average(
        cls, predictors: Sequence["Predictor"], *, names: Sequence[str] | None = None
    ) -> Self:
        """Make a predictor that averages the probabilities of several, such as a run's folds.

        Each model keeps its own size and normalisation, and is shared. The card knows every image
        that any of them has seen, and has no threshold and no verdict rule.

        Args:
            predictors: With the same classes, for the same kind of image, and on one device.
            names: What messages call them.

        Raises:
            InputError: There are none, they differ in classes or bands, or one is an ONNX file.
        """
        if not predictors:
            raise InputError("There is no predictor to average. Pass one or more.")
        names = names or [f"predictor {place}" for place in range(len(predictors))]
        headers = [predictor._header() for predictor in predictors]
        card = averaged_card([header.card for header in headers], names)
        members = [member for it in predictors for member in members_of(it.model, it.card)]
        model = Ensemble([it for it, _ in members], [own.preprocessing for _, own in members])
        precision, *others = {header.precision for header in headers}
        return cls.from_card(model, card, precision="fp32" if others else precision)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "scorer" not in state:  # a release pickled each part as an attribute of its own
            model, classes = state["model"], state["classes"]
            Predictor.__init__(self, model, classes, preprocessing=state["preprocessing"])
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return first_weight(self.model).device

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
            A uint8 array, or int32 with more than 256 classes. Where classes overlap it is
            `(C,H,W)`, with a layer of 0 and 1 for each class, in their order.

        Raises:
            InputError: The image or an option is invalid, or the model's output doesn't have a
                channel for each class.
            ResourceError: The memory ran out.
        """
        options = PredictOptions(flip, scales, window, overlap, size)
        [masks] = read_scores(self, [image], options, lambda chunk: [chunk.labels(self.card)])
        return masks[0]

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
        options = PredictOptions(flip, scales, window, overlap, size)
        [probabilities] = read_scores(self, [image], options, lambda chunk: [chunk.probabilities()])
        return probabilities[0]

    def objects(
        self, image: ImageLike, *, min_area: int | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """Return each 8-connected region of each class but the background.

        Args:
            image, options: As in `predict`.
            min_area: Leave out regions of fewer pixels. By default, the predictor's own.

        Returns:
            For each, its "class" and its "pixels"; its box as "left", "top", "width" and "height";
            its mean column and row as "centre_x" and "centre_y"; and its mean "confidence".
        """
        least = least_area(self.card, min_area)

        def read(chunk: RowScores) -> list[Tensor]:
            labels = chunk.labels(self.card)
            return [labels[0], chunk.confidence(labels)[0].half()]

        mask, confidence = read_scores(self, [image], PredictOptions(**options), read)
        rows = list_objects(mask, confidence, self.card, least)
        return [dict(zip(OBJECT_COLUMNS, row, strict=True)) for row in rows]

    def verdict(self, image: ImageLike) -> Verdict:
        """Return whether to `.reject` an image, and its `.score` in 0-1.

        Args:
            image: As in `predict`.

        Raises:
            InputError: The predictor has no rule. `with_verdicts` gives it one.
        """
        if self.card.verdict is None:
            raise InputError("The predictor has no verdict rule. Choose one with with_verdicts.")
        scores = FaultScores(self.card)
        read_scores(self, [image], PredictOptions(), scores.read)
        return scores.verdicts()[0]

    def _header(self) -> Header:
        if isinstance(self.scorer, OnnxScorer):
            raise InputError(
                f"{self.scorer.name} is ONNX, and can't be exported again. Export its run, or a "
                "safetensors file."
            )
        check_threshold(self.threshold, self.classes, self.card.overlapping)
        plain = np.array(self.threshold, float).tolist()  # JSON takes no NumPy number
        rule = Decision(plain, self.threshold_tuned_on) if self.threshold else Decision()
        card = replace(self.card, decision=rule, min_area=int(least_area(self.card, self.min_area)))
        members = members_of(self.model, card) if isinstance(self.model, Ensemble) else []
        described = tuple(Member(Segmenter(it).spec, own.preprocessing) for it, own in members)
        spec = Segmenter(self.model).spec
        return Header(card, type(self.model).__name__, spec, self.precision, described)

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
            is_rebuilt = all(Segmenter(it).spec for it, _ in members_of(self.model, self.card))
            self._check_file(Path(file.name), None if is_rebuilt else self._copied_model())
        return Path(path)

    def export_onnx(self, path: PathLike, *, dtype: str | None = None) -> Path:
        """Write one ONNX file that does all that `predict` does by default, in fp32.

        Its input `image` is `(B,H,W,bands)`, of any batch, height and width. Its outputs are
        `labels`, `(B,H,W)`, and `probabilities`, `(B,C,H,W)`. Where classes overlap, `labels` is
        `(B,C,H,W)` too. With a verdict rule there is also `reject`, `(B,)`. It needs the `onnx`
        extra.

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
        content = onnx_content(self, dtype)
        remove_leftovers(Path(path), shared=True)
        write_bytes(path, content)
        return Path(path)

    def _probed(self) -> list[Tensor]:
        """Return each network's logits for a random image, unfolded and in full precision."""
        logits = []
        for model, card in members_of(self.model, self.card):
            steps, rng = card.preprocessing, torch.Generator().manual_seed(0)
            probe = torch.rand(1, steps.bands, *steps.shape_for(96, 96), generator=rng)
            with evaluating(model):
                logits.append(TorchScorer(model).logits(steps.unstretch(probe), card))
        return logits

    def _copied_model(self) -> nn.Module:
        # A model may keep tensors of its last pass, which can't be copied while they have a graph.
        self._probed()
        return copy.deepcopy(self.model)

    def _check_file(self, path: Path, model: nn.Module | None) -> None:
        """Load the file, into `model` if given, and compare its logits with the live model's."""
        remedy = "If you changed the UPerNet's layers, subclass it, and pass it to load as model=."
        try:
            loaded = Predictor.load(path, model=model, device=self.device)
        except CheckpointError as error:
            raise CheckpointError(f"The predictor wasn't saved. {error} {remedy}") from None
        loaded.model.to(first_weight(self.model).dtype)
        for live, saved in zip(self._probed(), loaded._probed(), strict=True):
            if not (live - saved).abs().max() <= 1e-2 * live.abs().max():  # a GPU may use TF32
                raise CheckpointError(
                    f"The predictor wasn't saved: the file's logits differ. {remedy}"
                )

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
        path, name = Path(path), printable(str(path))
        if is_onnx(path):
            if model is not None:
                raise InputError(f"{name} is ONNX, and holds its whole model. Leave out model=.")
            if torch.device(device or "cpu").type != "cpu":
                raise InputError(f"{name} is ONNX, and runs on the CPU here. Leave out device.")
            return onnx_predictor(path.read_bytes(), name)
        header, tensors = read_predictor(path)
        if model is not None:
            load_weights(model, tensors)
            if header.members:
                model = Ensemble([*model.children()], [it.preprocessing for it in header.members])
        elif header.members:
            model = rebuild_members(path, header, tensors)
        elif header.spec is not None:
            model = rebuild(path, header.spec, tensors)
        else:
            kind = printable(header.model)
            raise CheckpointError(f"{name} holds a {kind}. Build one, and pass it as model=.")
        vars(model)["trained_input"] = asdict(header.card.preprocessing)
        vars(model)["trained_on"] = header.card.trained_on and asdict(header.card.trained_on)
        vars(model)["unlabelled"] = asdict(header.card.unlabelled)
        model.to(device or default_device()).eval()
        return cls.from_card(model, header.card, precision=header.precision)


def onnx_content(predictor: Predictor, dtype: str | None) -> bytes:
    """Return what `Predictor.export_onnx` writes."""
    header = replace(predictor._header(), precision="fp32")
    return checked_onnx(predictor._copied_model().cpu().float().eval(), header, dtype)


def onnx_predictor(content: bytes, name: str) -> Predictor:
    """Return the predictor that runs the contents of the ONNX file `name`."""
    scorer = OnnxScorer.open(content, name)
    predictor = Predictor.from_card(scorer.model, scorer.header.card)
    predictor.scorer = scorer
    return predictor


def read_scores(
    predictor: Predictor,
    images: Sequence[ImageLike],
    options: PredictOptions,
    read: Callable[[RowScores], Iterable[Tensor]],
) -> list[np.ndarray]:
    """Score images of one size in one pass, and keep only what `read` makes of the scores.

    Args:
        predictor, images, options: As in `Predictor.predict`.
        read: Turns each chunk of rows into tensors of `(...,rows,W)`.

    Returns:
        Each of those tensors for the whole images, as `(...,H,W)`.
    """
    steps, has_files = predictor.preprocessing, predictor.card.channel_files
    photos = [as_image(image, steps, channel_files=has_files) for image in images]
    height, width = size = photos[0].shape[1:]

    def advice() -> str:
        steps = options.applied_to(predictor.preprocessing)
        seen = "x".join(map(str, steps.shape_for(height, width, max(options.scales))))
        return (
            f"for one image, which the model sees at {seen}. Set "
            f"{'a smaller' if steps.window else 'a'} window, or lower size or scales."
        )

    wholes: list[np.ndarray] = []
    chunks = predictor.scorer.scores(photos, predictor.card, options)
    with explained_out_of_memory(advice), closing(chunks):
        for chunk in chunks:
            parts = [part.cpu().numpy() for part in read(chunk)]
            wholes = wholes or [np.empty((*part.shape[:-2], *size), part.dtype) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[..., chunk.rows, :] = part
    return wholes
