"""Score a run or an exported file, on its own data or on other data."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.config.data import data_options, decoder_of
from fastai_ext.config.load import overridden_values
from fastai_ext.config.schema import Config
from fastai_ext.data.dataset import SegmentationData, checked_split, open_for_model
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, NoDataError, some
from fastai_ext.evaluation.scores import Evaluation, evaluate
from fastai_ext.inference.inputs import scene_fault
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.runs.model import open_model, read_embedded_labels
from fastai_ext.runs.run import Run

__all__ = ["DataRequest", "TrainedModel"]


class DataRequest(NamedTuple):
    """The data to score on: by default the run's own, and its "val" or else its only split."""

    root: Path | None = None
    overrides: Sequence[str] = ()  # of the keys in `data`
    split: str | None = None


@dataclass(frozen=True)
class TrainedModel:
    """The predictor in `path`, and its run unless that is an exported file."""

    path: Path
    predictor: Predictor
    run: Run | None

    @classmethod
    def open(cls, path: Path, device: str = "auto", *, trust: bool = False) -> "TrainedModel":
        """Open a run's best model, or an exported file."""
        return cls(path, *open_model(path, device, trust=trust))

    def open_data(self, request: DataRequest) -> tuple[SegmentationData, str]:
        """Return the data, read as the model's own was, and the name of the split to score."""
        root, overrides, split = request
        if self.run is not None:
            config, labels = self.run.config_with(overrides), None
            if root is None or root.resolve() == (config.data.path and config.data.path.resolve()):
                self.run.check_trust({"data.custom": config.data.custom})
                return self.run.open_data(config), split or "val"
        elif root is None:
            raise NoDataError(f"{self.path} doesn't say where its data is.")
        else:
            embedded = self.predictor.card.label_options
            config, labels = read_embedded_labels(embedded, overrides, str(self.path))
        dataset = self._open_other_data(root, config, labels, request)
        return dataset, split or (next(iter(dataset)) if len(dataset.splits) == 1 else "val")

    def _open_other_data(
        self, root: Path, config: Config, labels: LabelScheme | None, request: DataRequest
    ) -> SegmentationData:
        options, typed = data_options(config), overridden_values(request.overrides)
        if request.split != "val":  # it is scored whole
            options = replace(options, val_share=0)
        # A run's fold is of its own data. A file can't tell which that is, so the split says it.
        if "data.fold" not in typed and (self.run or request.split != "val"):
            options = replace(options, fold=None)
        if "data.images" not in typed and os.path.isabs(options.images or ""):  # not within `root`
            options = replace(options, images=None)
        if "data.masks" not in typed and os.path.isabs(options.masks or ""):
            options = replace(options, masks=None)
        own, classes = config.data.path, self.predictor.classes
        if options.classes is None and not (root.is_dir() and find_class_file(root)):
            # The run's own file has the ids and the colours too.
            file = find_class_file(own) if own and own.is_dir() else None
            options = replace(options, classes=file or classes)
        else:
            labels = None
        decoder = decoder_of(config)
        return open_for_model(root, options, classes=classes, labels=labels, decoder=decoder)

    def pairs_of(
        self, dataset: SegmentationData, split: str, options: PredictOptions
    ) -> CheckedSplit:
        """Return a split, or refuse it if it has other classes than the model.

        Far larger images are shrunk with a warning, where `predict` refuses: their masks will tell.
        """
        predictor = self.predictor
        if (classes := dataset.classes) != predictor.classes:
            raise InputError(
                f"{self.path} predicts {len(predictor.classes)} classes ({some(predictor.classes)}"
                f"), and the data has {len(classes)} ({some(classes)}). They must match."
            )
        pairs = checked_split(dataset, split)
        findings = (scene_fault(shape, predictor.preprocessing) for shape in pairs.shapes)
        if options.size is None and (finding := next(filter(None, findings), None)):
            warnings.warn(f"{finding} Here it is shrunk.", stacklevel=2)
            predictor.preprocessing = replace(predictor.preprocessing, source_size=None)
        return pairs

    def trained_on(self, dataset: SegmentationData, split: str) -> list[bool]:
        """Return for each of a split's images whether it was trained on, or [] if unknown."""
        return self.run.pairs.trained_on(dataset, split) if self.run and self.run.pairs else []

    def evaluate(
        self,
        dataset: SegmentationData,
        split: str,
        options: PredictOptions = AS_TRAINED,
        tolerance: float | None = None,
    ) -> Evaluation:
        """Score a split, by default with the run's tolerance, and warn of trained images in it."""
        pairs, run = self.pairs_of(dataset, split, options), self.run
        if seen := sum(self.trained_on(dataset, split)):
            message = f"{self.path} was trained on {seen} of these {split} images."
            warnings.warn(message, stacklevel=2)
        if tolerance is None:
            tolerance = (
                run.config_with().boundary_tolerance if run and run.plan else DEFAULT_TOLERANCE
            )
        return evaluate(self.predictor, pairs, options, split=split, tolerance=tolerance)
