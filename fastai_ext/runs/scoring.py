"""Score a run or an exported file, on its own data or on other data."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fastai_ext.config.data import data_options, data_roots, decoder_of
from fastai_ext.config.load import overridden_values
from fastai_ext.config.schema import Config
from fastai_ext.data.dataset import SegmentationData, checked_split, open_for_model
from fastai_ext.data.discover.labels.class_files import find_class_file
from fastai_ext.data.joining import with_classes
from fastai_ext.data.label_scheme import LabelScheme
from fastai_ext.data.seen import are_among
from fastai_ext.data.splits import CheckedSplit
from fastai_ext.errors import InputError, NoDataError, some
from fastai_ext.evaluation.subject import for_splits
from fastai_ext.inference.inputs import scene_fault
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.metrics.boundary import DEFAULT_TOLERANCE
from fastai_ext.report.score_files import Evaluation, evaluate
from fastai_ext.runs.model import open_model, read_embedded_labels
from fastai_ext.runs.run import Run

__all__ = ["DataRequest", "OpenedData", "TrainedModel"]


class DataRequest(NamedTuple):
    """The data to score on: by default the run's own, and its "val" or else its only split."""

    root: Path | None = None
    overrides: Sequence[str] = ()  # of the keys in `data`
    split: str | None = None


class OpenedData(NamedTuple):
    """A data set, the name of the split to use, and whether it is the run's own data."""

    dataset: SegmentationData
    split: str
    is_own: bool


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

    def open_data(self, request: DataRequest) -> OpenedData:
        """Open the data, as the model's own was read."""
        root, overrides, split = request
        if self.run is not None:
            config, labels = self.run.config_with(overrides), None
            if root is None or root.resolve() in map(Path.resolve, data_roots(config)):
                self.run.check_trust({"data.custom": config.data.custom})
                return OpenedData(self.run.open_data(config, root), split or "val", True)
        elif root is None:
            raise NoDataError(f"{self.path} doesn't say where its data is.")
        else:
            embedded = self.predictor.card.label_options
            config, labels = read_embedded_labels(embedded, overrides, str(self.path))
        dataset = self._open_other_data(root, config, labels, request)
        dataset = with_classes(dataset, self.predictor.classes)
        if split is None and len(dataset.splits) == 1:
            [(name, pairs)] = dataset.splits.items()
            # A set without splits is called train, which it is only if it holds the originals.
            is_train = name == "train" and self._are_originals(checked_split(dataset, name))
            split = name if name != "train" or is_train else "all"
            dataset = replace(dataset, splits={split: pairs})
        return OpenedData(dataset, split or "val", False)

    def _are_originals(self, pairs: CheckedSplit) -> bool:
        """Return whether the model was trained on far smaller copies of all these images."""
        card = self.predictor.card
        are_larger = all(scene_fault(shape, card.preprocessing) for shape in pairs.shapes)
        return are_larger and all(are_among(pairs, card.trained_on))

    def _open_other_data(
        self, root: Path, config: Config, labels: LabelScheme | None, request: DataRequest
    ) -> SegmentationData:
        options, typed = data_options(config), overridden_values(request.overrides)
        options = replace(options, overlapping=self.predictor.card.overlapping)
        if request.split != "val":  # it is scored whole
            options = replace(options, val_share=0)
        # A run's fold is of its own data. A file can't tell which that is, so the split says it.
        if "data.fold" not in typed and (self.run or request.split != "val"):
            options = replace(options, fold=None)
        if "data.images" not in typed and os.path.isabs(options.images or ""):  # not within `root`
            options = replace(options, images=None)
        if "data.masks" not in typed and os.path.isabs(options.masks or ""):
            options = replace(options, masks=None)
        own, classes = next(iter(data_roots(config)), None), self.predictor.classes
        if options.classes is None and not (root.is_dir() and find_class_file(root)):
            # The run's own file has the ids and the colours too.
            file = find_class_file(own) if own and own.is_dir() else None
            options = replace(options, classes=file or classes)
        else:
            labels = None
        decoder = decoder_of(config)
        steps = self.predictor.preprocessing
        return open_for_model(
            root,
            options,
            classes=classes,
            labels=labels,
            decoder=decoder,
            bands=None if steps.rgb_only else steps.bands,
            is_early=steps.early_tiffs,
        )

    def predictor_for(self, data: OpenedData, options: PredictOptions) -> Predictor:
        """Return a copy of the predictor that suits the data, or refuse data of other classes.

        Far larger images are shrunk with a warning, where `predict` refuses: their masks will tell.
        """
        others = {name: it for name, it in data.dataset.splits.items() if name != data.split}
        predictor = for_splits(self.predictor, others)
        if (classes := data.dataset.classes) != predictor.classes:
            raise InputError(
                f"{self.path} predicts {len(predictor.classes)} classes ({some(predictor.classes)}"
                f"), and the data has {len(classes)} ({some(classes)}). They must match."
            )
        if predictor.card.trained_on is None and not data.is_own:
            warnings.warn(
                f"{self.path} doesn't record the images that it was trained on, so they can't be "
                "left out. If it has a run, export it again.",
                stacklevel=2,
            )
        shapes = checked_split(data.dataset, data.split).shapes
        findings = (scene_fault(shape, predictor.preprocessing) for shape in shapes)
        if options.size is None and (finding := next(filter(None, findings), None)):
            warnings.warn(f"{finding} Here it is shrunk.", stacklevel=2)
            predictor.preprocessing = replace(predictor.preprocessing, source_size=None)
        return predictor

    def evaluate(
        self, data: OpenedData, options: PredictOptions = AS_TRAINED, tolerance: float | None = None
    ) -> Evaluation:
        """Score the data's split, by default with the run's tolerance."""
        if tolerance is None:
            run = self.run
            tolerance = (
                run.config_with().boundary_tolerance if run and run.plan else DEFAULT_TOLERANCE
            )
        predictor, pairs = self.predictor_for(data, options), data.dataset[data.split]
        return evaluate(predictor, pairs, split=data.split, tolerance=tolerance, **vars(options))
