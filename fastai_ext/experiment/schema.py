"""Every key of a config file, with its default."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from fastai_ext.checkpoints.retention import Keep, kept_epochs
from fastai_ext.data.loading.augment import Augmentation

__all__ = ["DEVICE_NAMES", "LATER_KEYS", "Config", "Import", "Section"]

DEVICE_NAMES = r"^(auto|cpu|cuda(:\d+)?)$"
# Each key that the first release lacked, with the value that behaves as runs did before it came.
LATER_KEYS: dict[str, Any] = {}

Share = Annotated[float, Field(ge=0, le=1)]
Auto = Literal["auto"]


def _valid_keep(keep: Keep) -> Keep:
    kept_epochs(keep, ())
    return keep


class Section(BaseModel):
    """A part of the config. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Keep `clip: true` from passing as the number 1."""
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("a number or a name, and not true or false")
        return value


class Import(Section):
    """Your own code: `target` is `package.module:Name` or `file.py:Name`, called with `args`."""

    target: str
    args: dict[str, Any] = Field(default_factory=dict)


class DataConfig(Section):
    path: Path | None = None
    classes: Path | list[str] | None = None
    ignore_index: int | None = None
    label_map: dict[int, int | None] | None = None
    first_label: int = 0
    threshold: PositiveInt | None = None
    mask_suffix: str | None = None
    skip_unpaired: bool = False
    val_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    size: PositiveInt | Literal["auto", "native"] = "auto"
    batch_size: PositiveInt = 4
    group_by_orientation: bool = False
    workers: NonNegativeInt | Auto = "auto"
    cache_mb: NonNegativeInt | Auto = "auto"
    custom: Import | None = None


class AugmentationConfig(Section):
    crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Augmentation.crop
    scale: tuple[PositiveFloat, PositiveFloat] = Augmentation.scale
    focus: Share = Augmentation.focus
    flip: Share = Augmentation.flip
    flip_vertical: Share = Augmentation.flip_vertical
    rotate: Annotated[float, Field(ge=0, le=180)] = Augmentation.rotate
    brightness: Share = Augmentation.brightness
    contrast: Share = Augmentation.contrast
    saturation: Share = Augmentation.saturation
    custom: Import | None = None


class ModelConfig(Section):
    backbone: str = "resnet18"
    width: PositiveInt = 64
    pretrained: bool = True
    frozen_stages: Annotated[int, Field(ge=0, le=4)] | Auto = "auto"
    bn_momentum: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    weights: Path | None = None
    custom: Import | None = None


class LossConfig(Section):
    cross_entropy: NonNegativeFloat = 1.0
    dice: NonNegativeFloat = 0.0
    focal: NonNegativeFloat = 0.0
    lovasz: NonNegativeFloat = 1.5
    label_smoothing: Share = 0.0
    hardest: Annotated[float, Field(gt=0, le=1)] = 1.0
    class_weights: Literal["auto", "none"] | list[NonNegativeFloat] | Path | None = "auto"
    class_weight_power: float = -0.15
    custom: Import | None = None


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-2
    backbone_lr_factor: NonNegativeFloat = 0.15
    weight_decay: NonNegativeFloat = 1e-2
    clip: PositiveFloat | None = None
    accumulate: PositiveInt = 1


class ScheduleConfig(Section):
    name: Literal["one_cycle", "flat", "flat_cosine", "polynomial"] = "polynomial"
    warmup: Share = 0.08
    floor: Share = 0.0


class Config(Section):
    """A whole run. docs/command-line.md explains each key."""

    data: DataConfig = DataConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    epochs: PositiveInt = 20
    validate_every: PositiveInt = 1
    monitor: str = "miou"
    patience: PositiveInt | None = None
    callbacks: list[Import] = Field(default_factory=list)
    keep: Annotated[Keep, AfterValidator(_valid_keep)] = 2
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    device: Annotated[str, Field(pattern=DEVICE_NAMES)] = "auto"
    compile: bool = False
    sync_bn: bool = False
    tensorboard: bool = False
    seed: NonNegativeInt = 0
