"""The JSON header of a saved predictor, in safetensors and in ONNX, and its earlier formats."""

import json
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import PureWindowsPath
from types import GenericAlias
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, create_model

from fastai_ext.base.devices import Precision
from fastai_ext.base.limits import LONGEST_NAME, MOST_BANDS, MOST_CLASSES
from fastai_ext.base.targets import ignore_index_for
from fastai_ext.errors import CheckpointError
from fastai_ext.imaging.card import Decision, ModelCard, VerdictRule
from fastai_ext.imaging.decoding import PixelType
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import check_threshold
from fastai_ext.models.architectures import ARCHITECTURES
from fastai_ext.models.catalogue import without_sources
from fastai_ext.models.spec import ModelSpec

__all__ = ["METADATA_KEY", "Header", "Member", "decode_header", "encode_header"]

FORMAT = 5
METADATA_KEY = "fastai_ext"


@dataclass(frozen=True)
class Member:
    """One of several models whose probabilities are averaged. `spec` is as in `Header`."""

    spec: ModelSpec | None
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Header:
    """All that a predictor's file holds besides the weights.

    Args:
        card: Its fields lie at the top of the JSON, beside the others.
        model: The name of the model's class, for messages.
        spec: What rebuilds the model, or None if only its author's code can.
        precision: That of the predictor.
        members: The models of an average, which has no `spec` of its own.
    """

    card: ModelCard
    model: str
    spec: ModelSpec | None
    precision: Precision = "fp32"
    members: tuple[Member, ...] = ()


def _stored(kind: Any, *, extra: Literal["forbid", "ignore"] = "forbid", **limits: Any) -> Any:
    """Return the type that reads a dataclass from JSON, with `limits` as some fields' types."""
    types: dict[str, Any] = {
        it.name: (limits.get(it.name, it.type), ... if it.default is MISSING else it.default)
        for it in fields(kind)
    }
    model = create_model(kind.__name__, __config__=ConfigDict(extra=extra), **types)
    return Annotated[model, AfterValidator(lambda checked: kind(**dict(checked)))]


_Number = Annotated[float, Field(ge=-1e18, le=1e18)]  # a ratio of two must fit float32
_PerBand = Annotated[tuple[_Number, ...], Field(min_length=1, max_length=MOST_BANDS)]
_Level = Annotated[int | float, Field(ge=0, le=255)]
_PREPROCESSING = _stored(
    Preprocessing,
    mean=_PerBand,
    std=_PerBand,
    gain=_Number,
    size=int | float | None,
    source_size=Annotated[int, Field(ge=1)] | None,
)
_Share = Annotated[float, Field(ge=0, le=1)]
_CARD = _stored(
    ModelCard,
    extra="ignore",
    classes=Annotated[list[str | int | float], Field(min_length=1, max_length=MOST_CLASSES)],
    palette=Annotated[list[tuple[_Level, _Level, _Level]], Field(max_length=MOST_CLASSES)],
    preprocessing=_PREPROCESSING,
    decision=_stored(Decision, tuned_on=Annotated[str, Field(max_length=LONGEST_NAME)] | None),
    min_area=Annotated[int, Field(ge=0, lt=2**63)],
    verdict=_stored(VerdictRule, threshold=_Share, max_miss_rate=_Share) | None,
    pixel_type=PixelType | None,
)
_MEMBERS: Any = GenericAlias(tuple, (_stored(Member, preprocessing=_PREPROCESSING), ...))
_HEADER: TypeAdapter[Header] = TypeAdapter(
    _stored(Header, extra="ignore", card=_CARD, members=_MEMBERS)
)


def encode_header(header: Header) -> str:
    """Return a header as JSON, without any path of the machine that trained the model."""

    def portable(spec: ModelSpec | None) -> ModelSpec | None:
        return spec and replace(spec, options=without_sources(spec.options))

    card = header.card
    card = replace(card, label_options=card.label_options and _without_paths(card.label_options))
    members = tuple(replace(member, spec=portable(member.spec)) for member in header.members)
    stored = asdict(replace(header, card=card, spec=portable(header.spec), members=members))
    return json.dumps({"format": FORMAT, **stored.pop("card"), **stored})


def _without_paths(label_options: dict[str, Any]) -> dict[str, Any]:
    """Keep a folder's name only where it is one within the data set."""

    def is_path(key: str, value: Any) -> bool:
        path = PureWindowsPath(str(value))  # which reads both kinds of slash
        is_outside = path.anchor or ".." in path.parts or str(value).startswith("~")
        return key in ("data.images", "data.masks") and bool(is_outside)

    settings = label_options.get("settings", {}).items()
    return label_options | {"settings": {key: it for key, it in settings if not is_path(key, it)}}


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring formats 1 to 4 up to date. 2 brought levels, 3 a threshold and 4 a model's switches."""
    spec = None
    for architecture in ARCHITECTURES:
        if stored.get(architecture) is not None:
            options = dict(stored[architecture])
            sizes = {key: options.pop(key) for key in options.keys() & {"n_classes", "in_channels"}}
            spec = {"architecture": architecture, "options": options, **sizes}
    threshold, tuned_on = stored.get("threshold"), stored.get("threshold_tuned_on")
    return stored | {
        "spec": spec,
        "ignore_index": ignore_index_for(len(stored["classes"])),
        "preprocessing": {"rgb_only": True, "early_tiffs": True, **stored["preprocessing"]},
        "decision": {"threshold": threshold, "tuned_on": tuned_on},
    }


def decode_header(text: str, name: str) -> Header:
    """Check and return the header of the file `name`. A spec's options are checked by building it.

    Raises:
        CheckpointError: It is of a newer format.
        LookupError, TypeError, ValueError: It is damaged.
    """
    stored = json.loads(text)
    if not stored["format"] <= FORMAT:
        raise CheckpointError(
            f"{name} has predictor format {stored['format']}, and this fastai_ext reads up to "
            f"format {FORMAT}. Upgrade fastai_ext."
        )
    stored = stored if stored["format"] == FORMAT else _migrated(stored)
    try:
        header = _HEADER.validate_python(stored | {"card": stored})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    card = header.card
    check_threshold(card.decision.threshold, card.classes, card.overlapping)
    members = tuple(_checked(member, card) for member in header.members)
    spec = _checked(Member(header.spec, card.preprocessing), card).spec
    return replace(header, spec=spec, members=members)


def _checked(member: Member, card: ModelCard) -> Member:
    """Return a model that fits the card, without its spec if we have no such architecture."""
    spec, steps = member.spec, member.preprocessing
    n_classes, bands = len(card.classes), card.preprocessing.bands
    if not len(steps.std) == steps.bands == bands or min(map(abs, steps.std)) < 1e-18:
        raise ValueError("std must have a number other than 0 for each mean")
    fewest = 1 if card.overlapping else min(n_classes, 2)  # two classes may have one logit
    if spec and (max(spec.n_classes, fewest), spec.in_channels) != (n_classes, bands):
        raise ValueError(f"its model is not for its {n_classes} classes and {bands} bands")
    return member if spec and spec.architecture in ARCHITECTURES else replace(member, spec=None)
