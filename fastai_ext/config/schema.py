"""Every key of a config file, with its type, default, description and tags.

docs/config.md is generated from these fields, by `python -m tools`.
"""

from collections.abc import Iterator
from enum import Enum
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from fastai_ext.base.devices import Precision
from fastai_ext.base.durations import seconds_in
from fastai_ext.base.limits import (
    LARGEST_SCALE,
    LARGEST_SIZE,
    LARGEST_TOLERANCE,
    LARGEST_WIDTH,
    MOST_BATCHES,
)
from fastai_ext.checkpoints.policy import Keep, checkpoint_interval, kept_epochs
from fastai_ext.data.held_out import group_pattern, parse_fold
from fastai_ext.data.loading.augment import USUAL_FLIP, Augmentation
from fastai_ext.errors import InputError
from fastai_ext.imaging.decoding import CHANNELS
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.models.catalogue import Kind, kind_of
from fastai_ext.models.defaults import Defaults, defaults_for

__all__ = [
    "CODE_KEYS",
    "DEVICE_NAMES",
    "KEYS",
    "Config",
    "Import",
    "KeyTag",
    "Section",
    "keys_with",
    "section_of",
    "values_with",
]

DEVICE_NAMES = r"^(auto|cpu|mps|cuda(:\d+)?)$"

Fraction = Annotated[float, Field(ge=0, le=1)]
Auto = Literal["auto"]
Length = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
Zoom = Annotated[float, Field(gt=0, le=LARGEST_SCALE)]


class KeyTag(Enum):
    """A property that a key declares in its `Annotated[...]` type. The value explains it."""

    PATH = "A path is relative to the config file, or on the command line to the working directory."
    CODE = "It names code to import. A file, or a module beside the config, is located like a path."
    MAY_NAME_FOLDER = "A folder after `transformers:` or `local-dir:` is located like a path."
    TEXT = "On the command line it is taken as typed, and not as YAML, unless it is in quotes."
    FREE_ON_RESUME = "It may change when a run resumes, because it doesn't alter what is learnt."
    FREE_IF_SET = "It may change when a run resumes, if you set it. Left out, it is the run's."
    FOR_OPEN_DATASET = "It is passed to `open_dataset` under the same name."
    FOR_FIT_AND_LOG = "It is passed to `fit_and_log` under the same name."


def _valid_keep(keep: Keep) -> Keep:
    kept_epochs(keep, ())
    return keep


def _valid_interval(every: int | str | None) -> int | str | None:
    try:
        checkpoint_interval(every)
    except InputError:
        raise ValueError("a number of steps, or a time such as 30s, 10min or 1.5h") from None
    return every


def _valid_time(time: Any) -> str | None:
    if time is None:
        return None
    try:
        seconds = seconds_in(time)
    except InputError:
        raise ValueError("a time such as 90s, 10m or 1.5h") from None
    return time if isinstance(time, str) else f"{seconds:g}s"


def _valid_fold(fold: Any) -> str | None:
    try:
        return None if fold is None else str(parse_fold(fold))
    except InputError:
        raise ValueError("one of two or more folds, counted from 1, such as 2/5") from None


def _valid_group(group: str | None) -> str | None:
    try:
        group_pattern(group or "")
    except InputError as error:
        raise ValueError(f"a regular expression, such as ^[^_]+ ({error.__cause__})") from None
    return group


def _height_and_width(crop: int | tuple[int, int] | None) -> tuple[int, int] | None:
    return (crop, crop) if isinstance(crop, int) else crop


def _one_or_several(paths: list[Path] | Path | None) -> list[Path] | Path | None:
    return paths if not isinstance(paths, list) or len(paths) > 1 else next(iter(paths), None)


def _none_for_auto(value: Any) -> Any:
    return None if _lower(value) == "auto" else value


def _lower(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


def _options(kind: Any) -> list[Any]:
    """Return the types and literal values that an annotation is made of."""
    return [option for part in get_args(kind) for option in _options(part)] or [kind]


class Section(BaseModel):
    """A part of the config. Unknown keys are refused, and a field's docstring describes it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Keep `clip: true` from passing as the number 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind not in (bool, bool | None):
            raise ValueError("a number or a name, and not true or false")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _fold_case_of_choices(cls, value: Any, info: ValidationInfo) -> Any:
        """Take `AdamW` for `adamw`. A key that also takes a path keeps its case."""
        options = _options(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, str) and value.lower() in options and Path not in options:
            return value.lower()
        return value


class Import(Section):
    """A call of the user's own code."""

    target: Annotated[str, KeyTag.CODE]
    """What to call, as `package.module:Name` or `file.py:Name`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""


class DataConfig(Section):
    """Where the data is, what its labels mean, and how it is loaded."""

    path: Annotated[list[Path] | Path | None, AfterValidator(_one_or_several), KeyTag.PATH] = None
    """The data set's folder, or its list of pairs. `--data` sets it too. A list of several sets
    joins them, by the names of their classes."""
    classes: Annotated[Path | list[str] | None, KeyTag.PATH, KeyTag.FOR_OPEN_DATASET] = None
    """The class file or the class names, if the data has no class file of a usual name."""
    ignore_index: Annotated[int | None, KeyTag.FOR_OPEN_DATASET] = None
    """The stored value of unlabelled pixels, if it isn't 255."""
    label_map: Annotated[dict[int, int | None] | None, KeyTag.FOR_OPEN_DATASET] = None
    """Maps stored values to class ids, or to `null` for unlabelled."""
    first_label: Annotated[int, KeyTag.FOR_OPEN_DATASET] = 0
    """1 if the first class is stored as 1. Then 0 is unlabelled."""
    threshold: Annotated[PositiveInt | None, KeyTag.FOR_OPEN_DATASET] = None
    """The grey level from which a pixel of a black-and-white mask is the object."""
    mask_suffix: Annotated[str | None, KeyTag.FOR_OPEN_DATASET] = None
    """What follows an image's stem in its mask's name, where an image has several masks."""
    images: Annotated[str | None, KeyTag.FOR_OPEN_DATASET] = None
    """The name of the images' folder, within the set or within each split."""
    masks: Annotated[str | None, KeyTag.FOR_OPEN_DATASET] = None
    """The name of the masks' folder, within the set or within each split."""
    skip_unpaired: Annotated[bool, KeyTag.FOR_OPEN_DATASET] = False
    """Leave out the images that have no mask."""
    val_share: Annotated[float, Field(gt=0, lt=1), KeyTag.FOR_OPEN_DATASET] = 0.2
    """The fraction of the pairs to validate on, if the data has no validation split."""
    fold: Annotated[str | None, BeforeValidator(_valid_fold), KeyTag.FOR_OPEN_DATASET] = None
    """Validate on one of several [folds](data.md#folds-and-groups), such as `2/5`, and train on the
    others. They divide the train and val pairs together."""
    group: Annotated[
        str | None, AfterValidator(_valid_group), KeyTag.TEXT, KeyTag.FOR_OPEN_DATASET
    ] = None
    """A regular expression that finds the patient or the video in a pair's name, such as `^[^_]+`.
    A group is held out whole, and intervals are drawn over groups."""
    overlapping: Annotated[
        bool | None, BeforeValidator(_none_for_auto), KeyTag.FOR_OPEN_DATASET
    ] = None
    """Whether a pixel may have several classes, each with a sigmoid of its own. With `null` or
    `auto`, the masks decide."""
    size: Length | Literal["auto", "native"] = "auto"
    """Scale each image's shorter side to this many pixels. `native` scales nothing. `auto` is the
    median, up to 512, or more where that would erase a thin class. A pretrained transformer gets
    1.4 times the median, from 224 to 504. With fewer large images than make a batch, it is
    `native`."""
    coverage: Literal["auto", "images", "area"] = "auto"
    """What an epoch covers: one crop of each of the `images`, or their whole `area`, which needs
    `size: native`. `auto` is `area` at that size."""
    window: Length | Auto | None = "auto"
    """Validate and predict in square windows of this many pixels. It needs `size: native`. `auto`
    is the crop's longer side, where an epoch covers the area and an image holds over four crops.
    For `unet` it is at least 512."""
    levels: list[tuple[float, float]] | Auto | None = "auto"
    """For images deeper than a byte, each band's `[low, high]`, which become 0 and 1. Integers
    count in 65535ths. `auto` takes them from the training split, and `null` stretches nothing."""
    batch_size: PositiveInt = 4
    """The number of images in a batch of each process. Unless it is set, thin structures get 8, a
    pretrained transformer on a CPU gets 2, and a GPU gets 4 to 16, by its memory."""
    min_batches: Annotated[int, Field(ge=0, le=MOST_BATCHES)] | Auto = "auto"
    """The least number of batches in an epoch. A small set is repeated to fill it. `auto` is 50,
    or 0 for a trial of under 20 `epochs` with another architecture than `unet`."""
    group_by_orientation: bool = False
    """Batch portrait images together, with their crop turned upright."""
    workers: Annotated[NonNegativeInt | Auto, KeyTag.FREE_ON_RESUME] = "auto"
    """The number of loading processes. `auto` is up to 8 with a GPU, and none without."""
    cache_mb: Annotated[NonNegativeInt | Auto, KeyTag.FREE_ON_RESUME] = "auto"
    """Megabytes of shared memory for decoded pairs. `auto` is a quarter of the free shared memory,
    up to 2048."""
    custom: Import | None = None
    """Returns a `SegmentationData`. Offered: `root`, which is `data.path`."""


class AugmentationConfig(Section):
    """How training pairs are varied at random."""

    crop: Annotated[Length | tuple[Length, Length] | None, AfterValidator(_height_and_width)] = None
    """The training crop in pixels: one length for a square, or `[height, width]`. By default,
    about two thirds of `data.size`, up to 512, and 96 for thin structures."""
    scale: tuple[Zoom, Zoom] = Augmentation.scale
    """The smallest and the largest zoom, relative to `data.size`. Unless it is set, a pretrained
    transformer gets 0.55 to 1.1."""
    focus: Fraction = Augmentation.focus
    """The probability that a crop is aimed at one of the image's classes."""
    flip: Fraction = USUAL_FLIP
    """The probability of a horizontal flip. Unless it is set, it is 0 where a class is named for a
    side, such as `left_lung`."""
    flip_vertical: Fraction = Augmentation.flip_vertical
    """The probability of a vertical flip."""
    rotate: Annotated[float, Field(ge=0, le=180)] = Augmentation.rotate
    """The largest rotation, in degrees."""
    brightness: Fraction = Augmentation.brightness
    """How far the brightness factor may differ from 1."""
    contrast: Fraction = Augmentation.contrast
    """How far the contrast factor may differ from 1."""
    saturation: Fraction = Augmentation.saturation
    """How far the saturation factor may differ from 1."""
    custom: Import | None = None
    """Returns an albumentations or torchvision v2 transform, which runs first."""


def _without_weights(options: dict[str, Any]) -> dict[str, Any]:
    if "checkpoint_path" in options:
        raise ValueError("options without checkpoint_path, since model.weights names that file")
    return options


class ModelConfig(Section):
    """The network, which is `architecture` unless `custom` is set, and its starting weights."""

    architecture: str = "auto"
    """`upernet`, `unet`, or `smp:NAME` for a network of segmentation_models_pytorch, such as
    `smp:FPN`, which needs the `smp` extra. `auto` is `upernet`, or `unet` for
    [thin structures](command-line.md#thin-structures)."""
    backbone: Annotated[str, KeyTag.MAY_NAME_FOLDER] = "resnet18"
    """The name of a timm model, or `transformers:NAME` for one that that library saved. Unless
    it, another key of the network or `backbone_lr_factor` is set, it is DINOv2-small where
    that is better."""
    backbone_options: Annotated[dict[str, JsonValue], AfterValidator(_without_weights)] = {}
    """More arguments for `timm.create_model`, such as `{drop_path_rate: 0.1}`."""
    width: Annotated[int, Field(gt=0, le=LARGEST_WIDTH)] = 64
    """The number of channels in the decoder of `upernet` or `unet`."""
    detail: bool = False
    """Give UPerNet a path that restores the full resolution. Unless it is set, a pretrained
    transformer gets one."""
    in_channels: PositiveInt | Literal["auto", "rgb"] = "auto"
    """The number of bands in an image, where grey counts as three. `auto` is the data's, and `rgb`
    leaves out a fourth band."""
    pretrained: bool = True
    """Download the backbone's pretrained weights, unless `weights` is set. A failed download stops
    the run."""
    frozen_stages: Annotated[int, Field(ge=0, le=4)] | Auto = "auto"
    """How many of the backbone's four stages, or quarters of a plain transformer's blocks, don't
    train. For downloaded weights and three bands `auto` is 1 stage, or 3 quarters (2 from a batch
    of 8). Otherwise, and for thin structures, it is 0."""
    bn_momentum: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """The momentum of the batch norms. `auto` is 20 / steps, limited to between 0.02 and 0.1."""
    weights: Annotated[Path | None, KeyTag.PATH] = None
    """A file of weights to start from, for the whole model or for its backbone, or a run's folder
    or exported file to [fine-tune](models.md#fine-tuning-a-run). A warning names the keys
    that don't match."""
    custom: Import | None = None
    """Returns a torch module that gives logits, bare or in a dict under `out` or `logits`.
    Offered: `n_classes`, `num_classes`, and unless there are three bands, `in_channels` and
    `in_chans`."""

    @property
    def bands(self) -> int:
        """The number of channels in the model's input."""
        return self.in_channels if isinstance(self.in_channels, int) else CHANNELS

    def defaults(self) -> Defaults:
        """Return how this model is best trained."""
        kind = Kind.CONVOLUTIONAL if self.custom else kind_of(self.backbone)
        return defaults_for(kind, self.pretrained or self.weights is not None)


class LossConfig(Section):
    """The loss: a weighted sum of up to four terms, unless `custom` is set."""

    cross_entropy: NonNegativeFloat = 1.0
    """The weight of the cross-entropy term."""
    dice: NonNegativeFloat = 0.0
    """The weight of the Dice term."""
    focal: NonNegativeFloat = 0.0
    """The weight of the focal term."""
    lovasz: NonNegativeFloat = 1.5
    """The weight of the Lovasz-softmax term."""
    label_smoothing: Fraction = 0.0
    """The label smoothing of the cross-entropy."""
    hardest: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of labelled pixels that the cross-entropy counts: those with the highest
    loss."""
    class_weights: Annotated[
        Literal["auto", "none"] | list[NonNegativeFloat] | Path | None, KeyTag.PATH
    ] = "auto"
    """The class weights of the cross-entropy, as a list or a file. `auto` computes them from the
    training data. Unless it is set, thin structures under the default loss get `none`."""
    class_weight_power: float = -0.15
    """With `class_weights: auto`, a class weighs its frequency to this power. Unless it is set,
    a pretrained transformer with more than two classes gets -0.4."""
    custom: Import | None = None
    """Returns a loss of logits and `(B,H,W)` labels of the same size. It gets the whole batch at
    the masks' size, so its memory grows with classes times pixels. Where classes overlap, the
    labels are `(B,C,H,W)`. Offered: `n_classes`, `ignore_index`."""


class OptimizerConfig(Section):
    """How the weights are updated."""

    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum."""
    lr: PositiveFloat | Auto = "auto"
    """The head's peak learning rate. `auto` [follows the model](models.md#learning-rates)."""
    backbone_lr_factor: NonNegativeFloat | Auto = "auto"
    """The rate of the backbone's last layer group, as a multiple of `lr`. `auto` follows the
    model."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """Each earlier layer group's rate, as a multiple of the next one's. A plain transformer has a
    group for each block. `auto` follows the model."""
    weight_decay: NonNegativeFloat = 1e-2
    """The weight decay. Norms and biases aren't decayed."""
    clip: Annotated[PositiveFloat | None, KeyTag.FOR_FIT_AND_LOG] = None
    """Clip the gradients to this total norm."""
    accumulate: Annotated[PositiveInt, KeyTag.FOR_FIT_AND_LOG] = 1
    """The number of batches in one optimizer step."""


class ScheduleConfig(Section):
    """How the learning rate changes over the run."""

    name: Literal["one_cycle", "flat", "flat_cosine", "polynomial"] = "polynomial"
    """The shape of the schedule."""
    warmup: Fraction = 0.08
    """The fraction of the steps in which the rate rises to its peak."""
    floor: Fraction = 0.0
    """The last rate, as a fraction of the peak. `flat` ignores it."""


class Config(Section):
    """The settings of a whole run."""

    data: DataConfig = DataConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    epochs: Annotated[PositiveInt, KeyTag.FOR_FIT_AND_LOG] = 20
    """The total number of epochs. Unless it is set, a pretrained transformer on a CPU gets enough
    for 400 to 1,400 batches, and `unlabelled` adds half as many again."""
    time: Annotated[str | None, BeforeValidator(_valid_time), KeyTag.FOR_FIT_AND_LOG] = None
    """How long the whole command takes, such as `90s`, `10m` or `1.5h`. It decides the batches in
    an epoch, and unless those are set, the model, the size, the batch size and `validate_every`."""
    unlabelled: Annotated[Path | None, KeyTag.PATH, KeyTag.FOR_FIT_AND_LOG] = None
    """A folder of images without masks, to learn from in the last third of the epochs, or with a
    `teacher` in the last two thirds."""
    teacher: Annotated[Path | None, KeyTag.PATH] = None
    """The run or the exported file that predicts their masks. By default, the model itself does."""
    validate_every: Annotated[PositiveInt, KeyTag.FOR_FIT_AND_LOG] = 1
    """Validate after every Nth epoch, and after the last. Unless it is set, a small set that is
    repeated may get a larger N."""
    metrics: list[str] = []
    """More [columns of scores](scores.md#columns-of-a-fit), such as `[dice, recall/car]`."""
    boundary_tolerance: Annotated[float, Field(ge=0, le=LARGEST_TOLERANCE)] = DEFAULT_TOLERANCE
    """The distance in pixels within which boundary F1 takes an outline for right."""
    monitor: Annotated[str, KeyTag.FOR_FIT_AND_LOG] = "miou"
    """The column that decides which epoch is best, such as `iou/car`. Unless it is set, a run
    of two classes begins with the object's IoU."""
    patience: Annotated[PositiveInt | None, KeyTag.FOR_FIT_AND_LOG] = None
    """Stop after this many validated epochs without a better `monitor`."""
    ema: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, KeyTag.FOR_FIT_AND_LOG] = None
    """Validate, keep and export a moving average of the weights, with this decay, such as 0.999."""
    callbacks: list[Import] = Field(default_factory=list)
    """Each returns a fastai callback. Offered: `learn`, `model`."""
    keep: Annotated[
        Keep, AfterValidator(_valid_keep), KeyTag.FOR_FIT_AND_LOG, KeyTag.FREE_ON_RESUME
    ] = 2
    """The checkpoints to keep: a number for the last N, `every:N`, `powers_of_two` or `all`."""
    checkpoint_every: Annotated[
        PositiveInt | str | None,
        AfterValidator(_valid_interval),
        KeyTag.FOR_FIT_AND_LOG,
        KeyTag.FREE_ON_RESUME,
    ] = "10min"
    """Also save within an epoch: after so many optimizer steps, or after a time such as `30s`."""
    precision: Annotated[Precision, KeyTag.FOR_FIT_AND_LOG, KeyTag.FREE_IF_SET] = "auto"
    """`fp32`, or the type for mixed precision. `auto` is `bf16` where the device has it natively,
    and else `fp32` on a CPU and `fp16` on a GPU. A run keeps what it began with, unless you set
    another or `auto` chose one that the device lacks."""
    predict_precision: Precision = "fp32"
    """The same for the run's predictor, and so for its final scores. `auto` stays open, and follows
    the device that predicts. Unless it or `precision` is set, a pretrained transformer gets
    `auto`."""
    device: Annotated[
        str, Field(pattern=DEVICE_NAMES), BeforeValidator(_lower), KeyTag.FREE_ON_RESUME
    ] = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` is a GPU if there is one."""
    compile: Annotated[bool, KeyTag.FOR_FIT_AND_LOG, KeyTag.FREE_ON_RESUME] = False
    """Compile the model and the loss with `torch.compile`."""
    sync_bn: Annotated[bool, KeyTag.FOR_FIT_AND_LOG] = False
    """Compute the batch norms' statistics over all processes."""
    trackers: Annotated[
        list[Annotated[Literal["tensorboard", "mlflow", "wandb"], BeforeValidator(_lower)]],
        KeyTag.FOR_FIT_AND_LOG,
        KeyTag.FREE_ON_RESUME,
    ] = []
    """Log the settings, each row and a few predictions to these [trackers](training.md#trackers).
    Each needs the extra of its name."""
    upload_pictures: Annotated[bool, KeyTag.FOR_FIT_AND_LOG, KeyTag.FREE_ON_RESUME] = False
    """Also send those predictions, with their photos, to a tracker on another machine."""
    seed: Annotated[NonNegativeInt, KeyTag.FOR_FIT_AND_LOG] = 0
    """Seeds the initial weights, the order and the augmentation. It doesn't change the split."""

    @model_validator(mode="after")
    def _settle_rates(self) -> "Config":
        """Give the rates the backbone's defaults, which need no data, so programs read numbers."""
        values = dict(self.optimizer)
        if automatic := [key for key, value in values.items() if value == "auto"]:
            defaults = self.model.defaults()
            values |= {key: getattr(defaults, key) for key in automatic}
            given = self.optimizer.model_fields_set - set(automatic)
            vars(self)["optimizer"] = OptimizerConfig.model_construct(given, **values)
        return self


def section_of(field: FieldInfo) -> type[Section] | None:
    """Return the section that a field holds, also where it is optional or in a list."""
    kinds = _options(field.annotation)
    return next(
        (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None
    )


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_keys(Config))  # by dotted name, such as "optimizer.lr"
CODE_KEYS = [key for key, field in KEYS.items() if section_of(field) is Import]


def keys_with(tag: KeyTag) -> list[str]:
    """Return the dotted names of the keys that declare `tag`."""
    return [key for key, field in KEYS.items() if tag in field.metadata]


def values_with(config: Config, tag: KeyTag) -> dict[str, Any]:
    """Return the values of the keys that declare `tag`, as keyword arguments without sections."""
    return {key.rpartition(".")[2]: attrgetter(key)(config) for key in keys_with(tag)}
