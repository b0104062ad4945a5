"""Go through a folder, one image at a time, and suggest which to label."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from fastai_ext.base.files import PathLike
from fastai_ext.base.progress import track
from fastai_ext.config.network import choose_device
from fastai_ext.data.dataset import checked_split
from fastai_ext.data.fingerprints import fingerprint, is_among
from fastai_ext.data.relatives import find_groups, signature
from fastai_ext.data.scan import image_digest
from fastai_ext.data.seen import short_digest
from fastai_ext.errors import DataError, Fault, InputError, MovedDataError, printable, some
from fastai_ext.imaging.card import ImageSet
from fastai_ext.imaging.decoding import CHANNELS, read_image
from fastai_ext.imaging.preprocessing import as_array, as_tensor
from fastai_ext.inference.inputs import ImageMismatch, as_image
from fastai_ext.inference.predictor import Predictor
from fastai_ext.inference.sources import Files, find_images, read_channels
from fastai_ext.report.pictures import thumbnail
from fastai_ext.runs.scoring import DataRequest, TrainedModel
from fastai_ext.suggest.choosing import choose, directions
from fastai_ext.suggest.describing import Describer, doubt_of
from fastai_ext.suggest.suggestions import Suggestion, Suggestions, check_copies

__all__ = ["suggest_images"]

_BACKBONE = "resnet18.a1_in1k"
_MOST_DESCRIBED = 500  # of a run's training images


class _Described(NamedTuple):
    """The few kB that are kept of an image. Only one that may be chosen has `files`."""

    name: str
    signature: bytes
    features: np.ndarray | None
    files: Files = ()
    digest: str = ""
    doubt: float = 0.0


def suggest_images(
    folder: PathLike,
    count: int = 20,
    *,
    run: PathLike | None = None,
    backbone: str | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    trust: bool = False,
) -> Suggestions:
    """Choose varied images to label, as `fastai-ext suggest` does.

    Each is the least like those before it, and no two are relatives. Unreadable files are left
    out, with a warning.

    Args:
        folder: Images without masks, at any depth.
        count: How many to choose. There are fewer if the rest are their relatives.
        run: A run's folder or an exported file. What it was trained or scored on is skipped, with
            its relatives. Images that are unlike those, and that it is unsure of, are preferred.
        backbone: The pretrained network that describes the images, named as in `UPerNet`. By
            default, the run's own, or else a ResNet-18.
        out: A folder to copy them into.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        trust: Run the code that the run's config names.

    Raises:
        InputError: There is no image to choose, or a copy would replace another file.
        DataError: No image can be read.
    """
    folder = Path(folder)
    if count < 1:
        raise InputError(f"count must be 1 or more, not {count}.")
    model = None if run is None else TrainedModel.open(Path(run), device, trust=trust)
    predictor = model.predictor if model else None
    names = _list(folder, None if out is None else Path(out), predictor)
    describer = Describer.of(predictor) if predictor and backbone is None else None
    describer = describer or Describer.pretrained(backbone or _BACKBONE, choose_device(device))
    own = [*_describe_run(model, describer)] if model else []
    found, faults = _describe_folder(names, describer, predictor)

    card = predictor.card if predictor else None
    learnt = (card.trained_on or ImageSet()) - card.unlabelled if card else ImageSet()
    is_learnt = _are_among(found, learnt)
    is_seen = is_learnt | _are_among(found, card.chosen_on if card else ImageSet())
    every = [*found, *own]
    groups = np.array(find_groups([it.signature for it in every], [it.name for it in every]))
    is_taken = np.isin(groups, [*groups[: len(found)][is_seen], *groups[len(found) :]])
    if is_taken.all():
        raise InputError(
            f"All {len(found)} image(s) in {some([folder])} are among the labelled ones of "
            f"{some([run])}, or related to them. Add new images."
        )
    kept = [place for place, it in enumerate(every) if it.features is not None]
    places = choose(
        directions(np.array([every[place].features for place in kept])),
        count,
        groups=groups[kept],
        is_free=~is_taken[kept],
        is_labelled=np.append(is_learnt, np.ones(len(own), bool))[kept],
        doubts=np.array([every[place].doubt for place in kept]),
    )
    if len(places) < count:
        warnings.warn(
            f"Only {len(places)} image(s) are suggested, and not {count}: there are no more that "
            "are new and unrelated to each other.",
            stacklevel=2,
        )
    chosen = [_suggestion(found[place].files, predictor) for place in places]
    result = Suggestions(folder, chosen, len(found), int(is_taken[: len(found)].sum()), faults)
    if out is not None:
        result.copy_to(out)
    return result


def _list(folder: Path, out: Path | None, predictor: Predictor | None) -> dict[Files, Path]:
    """Return each image's name in the folder, without the copies that were made before."""
    if not folder.is_dir():
        raise InputError(printable(f"{folder} is no folder. Name a folder of images."))
    bands = predictor.preprocessing.bands if predictor else CHANNELS
    has_files = bool(predictor and predictor.card.channel_files)
    names = find_images([folder], folder, bands, channel_files=has_files)
    if out is not None:
        if os.path.lexists(out) and (not out.is_dir() or out.samefile(folder)):
            raise InputError(printable(f"The images can't be copied to {out}. Name a new folder."))
        if (target := out.resolve()).is_relative_to(root := folder.resolve()):
            names = {it: name for it, name in names.items() if target not in (root / name).parents}
        check_copies((file for files in names for file in files), folder, out)  # before the work
    if not names:
        raise InputError(printable(f"There are no images in {folder}. Check the path."))
    return names


def _read(files: Files, predictor: Predictor | None) -> np.ndarray:
    if len(files) > 1:
        return read_channels(files)
    return predictor.preprocessing.read(files[0]) if predictor else read_image(files[0])


def _as_input(pixels: np.ndarray, predictor: Predictor | None) -> Tensor:
    pixels = np.require(pixels, requirements=["C", "W"])
    return as_image(pixels, predictor.preprocessing) if predictor else as_tensor(pixels)


def _describe_folder(
    names: dict[Files, Path], describer: Describer, predictor: Predictor | None
) -> tuple[list[_Described], list[Fault]]:
    found, faults = [], []
    for files, path in track(names.items(), len(names), "Looking at the images"):
        try:
            image = _as_input(pixels := _read(files, predictor), predictor)
            doubt = doubt_of(predictor, image) if predictor else 0.0
        except DataError as error:
            faults += error.faults
        except ImageMismatch as error:
            faults.append(Fault(str(files[0]), f"doesn't fit the model. {error}", "Leave it out."))
        else:
            name, digest = path.with_suffix("").as_posix(), short_digest(image_digest(pixels))
            features = describer.features(image)
            found.append(_Described(name, signature(pixels), features, files, digest, doubt))
    if not found:
        raise DataError(faults)
    if faults:
        listed = some((f"{fault.file} {fault.finding}" for fault in faults), 3)
        warnings.warn(f"{len(faults)} file(s) are left out: {listed}", stacklevel=3)
    return found, faults


def _describe_run(model: TrainedModel, describer: Describer) -> Iterator[_Described]:
    """Yield a run's own images. Only those that it has learnt from have features."""
    if model.run is None:
        return
    try:
        dataset = model.open_data(DataRequest()).dataset
    except MovedDataError as error:
        text = "Its images are still skipped, but their relatives may be suggested."
        warnings.warn(f"{error} {text}", stacklevel=3)
        return
    for split in (name for name in ("train", "val", "test") if name in dataset.splits):
        pairs = checked_split(dataset, split)
        step = -(-len(pairs) // _MOST_DESCRIBED)
        for place in track(range(len(pairs)), len(pairs), f"Looking at the run's {split} images"):
            image = as_image(pairs[place][0], model.predictor.preprocessing)
            features = describer.features(image) if split == "train" and not place % step else None
            yield _Described(pairs.pair_name(place), signature(as_array(image)), features)


def _are_among(found: list[_Described], images: ImageSet) -> np.ndarray:
    known, digests = [*map(bytes.fromhex, images.fingerprints)], set(images.digests)
    is_alike = is_among([fingerprint(it.signature) for it in found], known)
    return np.array(is_alike) | [it.digest in digests for it in found]


def _suggestion(files: Files, predictor: Predictor | None) -> Suggestion:
    picture = thumbnail(_as_input(_read(files, predictor), None))
    Image.fromarray(picture).save(buffer := io.BytesIO(), "jpeg", quality=85)
    return Suggestion(
        files, f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    )
