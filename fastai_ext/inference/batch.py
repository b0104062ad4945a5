"""Predict files and folders. While the model works, threads read ahead of it and write behind."""

import errno
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from zlib import crc32

import cv2
import numpy as np
from torch import Tensor

from fastai_ext.base.files import leftovers, locked, write_bytes
from fastai_ext.base.progress import track
from fastai_ext.data.predicted import image_note
from fastai_ext.errors import DataError, Fault, cause_of, printable, some
from fastai_ext.imaging.decoding.pixels import refusal
from fastai_ext.inference.decision import RowScores
from fastai_ext.inference.drafts import CocoDraft, add_coco, coco_draft, earlier_coco
from fastai_ext.inference.inputs import ImageMismatch, check_all_channels
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.outputs import (
    ImagePlan,
    OutputPlan,
    Prediction,
    identity,
    of_other_images,
)
from fastai_ext.inference.predictor import Predictor, read_scores
from fastai_ext.inference.rows import entry_of, tables_of
from fastai_ext.inference.sources import Files, no_data_of, read_channels
from fastai_ext.inference.tables import Entry, add_entries, earlier_entries
from fastai_ext.inference.threads import in_threads, results_of
from fastai_ext.inference.verdict import FaultScores

__all__ = ["predict_files"]

_GPU_BATCH, _WRITERS = 16, 4
_PIXELS_IN_A_BATCH = 1 << 22
_PIXELS_BEING_WRITTEN = 1 << 23
# A write that fails for its name alone. A full disk would fail every image, and ends the command.
_BAD_NAME = {
    *(errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL),
    *(errno.EEXIST, errno.EISDIR, errno.ENOTDIR),
}
_RENAME = "Rename it, or predict it into another folder."
# Memory ran out, or the model's own code refuses this size.
_MODEL_FAILURES = MemoryError, RuntimeError, AssertionError, cv2.error


@dataclass
class _Job:
    """One image, on its way from its files to its outputs."""

    files: Files
    plan: ImagePlan
    photo: np.ndarray = field(default_factory=lambda: np.empty(0))
    results: dict[str, Any] = field(default_factory=dict)  # fields of its `Prediction`
    entries: dict[Path, Entry] = field(default_factory=dict)  # its part of each table
    draft: CocoDraft | None = None
    faults: list[Fault] = field(default_factory=list)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Note a failure that is this image's alone, so that the others go on."""
        try:
            yield
        except DataError as error:
            self.faults += error.faults
        except ImageMismatch as error:
            self._note(f"doesn't fit the model. {error}", "Leave it out.")
        except _MODEL_FAILURES as error:
            self._note(
                f"can't be predicted. {cause_of(error)}", "Leave it out, or change its size."
            )

    def _note(self, finding: str, remedy: str) -> None:
        self.faults.append(Fault(str(self.files[0]), finding, remedy))


def predict_files(
    predictor: Predictor,
    plan: OutputPlan,
    options: PredictOptions = AS_TRAINED,
    *,
    batch_size: int | None = None,
) -> Iterator[Fault]:
    """Write what was planned.

    Args:
        predictor, options: The model, which sees each image once, and how it predicts.
        plan: What `plan_outputs` returned.
        batch_size: The most images of one size that the model sees at once, where no option or
            window is in use. By default, 16 on a GPU and 1 on a CPU.

    Yields:
        A fault for each image that can't be read, predicted or written under its name. The other
        images go on.

    Raises:
        InputError: A table can't take this model's rows.
    """
    card, steps = predictor.card, predictor.preprocessing
    is_ours = type(predictor) is Predictor  # a subclass may have a `predict` of its own
    size = batch_size or (_GPU_BATCH if predictor.device.type != "cpu" else 1)
    size = size if is_ours and options == AS_TRAINED and steps.window is None else 1
    images, tables = plan.images.values(), tables_of(plan, card)
    names, masks = {it.name for it in images}, {it.masks[0] for it in images}
    for table in tables:
        earlier_entries(table.path, table.header, masks)  # to refuse before the work
    if plan.coco:
        earlier_coco(plan.coco, card, names)
    if plan.verdicts and (changed := options.changed()):
        warnings.warn(
            f"The verdict rule was chosen without {' and '.join(changed)}, so it may now miss more "
            "faulty images.",
            stacklevel=2,
        )
    outputs = _Writer(leftovers(*(path for image in images for path in image.outputs)))
    entries: dict[Path, list[Entry]] = {table.path: [] for table in tables}
    drafts: list[CocoDraft] = []

    def read(job: _Job) -> _Job:
        files = job.files
        with job.blamed():
            photo = steps.read(files[0]) if len(files) == 1 else read_channels(files)
            if plan.channel_files and len(files) == 1:
                check_all_channels(photo)
            job.photo = photo
        return job

    def room(job: _Job) -> int:
        if job.faults:
            return 1
        height, width = job.photo.shape[:2]
        largest = max(height * width, math.prod(steps.shape_for(height, width)))
        return max(min(size, _PIXELS_IN_A_BATCH // largest), 1)

    def predict(jobs: list[_Job]) -> list[_Job]:
        if is_ours or plan.confidence or plan.objects or plan.verdicts:
            results = _results(predictor, [job.photo for job in jobs], options, plan)
        else:
            results = {"mask": [predictor.predict(jobs[0].photo, **options.changed())]}
        for place, job in enumerate(jobs):
            job.results = {name: values[place] for name, values in results.items()}
        return jobs

    def write(job: _Job) -> _Job:
        if not job.faults:
            with job.blamed():
                found = Prediction(
                    job.files[0], job.photo, image_note(job.photo), card, **job.results
                )
                found = found.without(no_data_of(job.files))
                outputs.write(found, job)
                job.entries = {table.path: entry_of(table, found, job.plan) for table in tables}
                if plan.coco:
                    job.draft = coco_draft(found.mask, card, found.source, job.plan.name, plan.coco)
        return job

    loaded = in_threads(read, (_Job(*item) for item in plan.images.items()), size)
    done = (job for batch in _batches(loaded, room) for job in _tried(predict, batch))
    for job in track(_written(write, done, size), len(plan), "Predicting"):
        yield from (Fault(*map(printable, fault)) for fault in job.faults)
        for path, entry in job.entries.items():
            entries[path].append(entry)
        drafts += filter(None, [job.draft])
    if plan.coco:
        add_coco(plan.coco, card, names, drafts)
    for table in tables:
        add_entries(table.path, table.header, masks, entries[table.path])


def _results(
    predictor: Predictor, photos: list[np.ndarray], options: PredictOptions, plan: OutputPlan
) -> dict[str, Any]:
    """Return the fields of a `Prediction` that the plan needs, each for all the images."""
    faults = FaultScores(predictor.card)
    asked = {"mask": True, "confidence": plan.confidence, "fine_confidence": plan.objects}

    def read(chunk: RowScores) -> Iterator[Tensor]:
        yield (labels := chunk.labels(predictor.card))
        if plan.confidence or plan.objects:
            confidence = chunk.confidence(labels)
        if plan.confidence:
            yield (confidence * 255).round_().byte()
        if plan.objects:
            yield confidence.half()
        if plan.verdicts:
            faults.read(chunk)

    maps = read_scores(predictor, photos, options, read)
    results: dict[str, Any] = dict(zip(filter(asked.get, asked), maps, strict=True))
    return results | ({"verdict": faults.verdicts()} if plan.verdicts else {})


def _written(write: Callable[[_Job], _Job], jobs: Iterable[_Job], batch: int) -> Iterator[_Job]:
    """Write in several threads, whose encoding and waits for the disk then overlap."""

    def begin(job: _Job) -> tuple[Future[_Job], int]:
        # Images that may collide go to one thread, so that the first always wins.
        writer = writers[crc32(os.fsencode(job.plan.name.name.casefold())) % _WRITERS]
        room = _PIXELS_BEING_WRITTEN // max(math.prod(job.photo.shape[:2]), 1)
        return writer.submit(write, job), max(min(room, 4 * _WRITERS), batch)

    with ExitStack() as stack:
        writers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(_WRITERS)]
        yield from results_of(map(begin, jobs))


def _batches(jobs: Iterable[_Job], room: Callable[[_Job], int]) -> Iterator[list[_Job]]:
    """Yield runs of images of one shape, each of up to the `room` that its first allows."""
    for _, run in groupby(jobs, lambda job: job.photo.shape):
        yield from ([first, *islice(run, room(first) - 1)] for first in run)  # noqa: B031


def _tried(predict: Callable[[list[_Job]], list[_Job]], jobs: list[_Job]) -> list[_Job]:
    """Predict a batch, or if that fails each of its images, to find which one is to blame."""
    if len(jobs) > 1:
        try:
            return predict(jobs)
        except (ImageMismatch, *_MODEL_FAILURES) as error:
            warnings.warn(f"A batch is predicted one by one. {cause_of(error)}", stacklevel=2)
    for job in (job for job in jobs if not job.faults):
        with job.blamed():
            predict([job])
    return jobs


@dataclass
class _Writer:
    """Writes each image's outputs, in a folder that other commands may be writing to."""

    leftovers: dict[Path, list[Path]]
    written: dict[object, Path] = field(default_factory=dict)  # each file's image

    def write(self, found: Prediction, job: _Job) -> None:
        """Write one image's outputs, or raise a `DataError`."""
        contents = {path: output.encode(found, path) for path, output in job.plan.outputs.items()}
        path = job.plan.name
        try:
            with locked(path):
                self._check(found, job)
                for path, content in contents.items():
                    for leftover in self.leftovers.get(path, ()):  # under the lock, it is a kill's
                        leftover.unlink(missing_ok=True)
                    write_bytes(path, content)
                    self.written[_key(path)] = found.source
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            finding = f"can't be written to {path} ({error.strerror})."
            raise refusal(found.source, finding, _RENAME) from error

    def _check(self, found: Prediction, job: _Job) -> None:
        source = found.source
        for path, output in job.plan.outputs.items():
            if identity(earlier := self.written.get(_key(path), source)) != identity(source):
                raise refusal(source, f"and {earlier} would both be written to {path}.", _RENAME)
            if os.path.isfile(path) and (finding := output.signature.objection(path)):
                raise refusal(source, f"would overwrite {path}, which {finding}.", _RENAME)
        if others := [
            *of_other_images(dict.fromkeys([job.plan.name, *job.plan.masks]), found.note)
        ]:
            finding = f"isn't known to be the image from which {some(others, 6)} came."
            raise refusal(source, finding, "Predict it into another folder, or delete those files.")


def _key(path: Path) -> object:
    """Identify a written file. Once another command replaces it, its number may be used again."""
    return identity(path), path.name.casefold()
