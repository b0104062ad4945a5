"""Several models as one, which averages their probabilities."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_, sub
from typing import Any

from torch import Tensor, nn

from fastai_ext.base.devices import Precision
from fastai_ext.errors import InputError, some
from fastai_ext.imaging.card import Decision, ModelCard
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import RowScores
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.scorer import Scorer, TorchScorer

__all__ = ["Ensemble", "averaged_card", "members_of", "scorer_for"]


class Ensemble(nn.ModuleList):
    """Models, each with its own preprocessing: even the folds of one config differ in size."""

    def __init__(self, models: Sequence[nn.Module], steps: Sequence[Preprocessing]) -> None:
        super().__init__(models)
        self.steps = tuple(steps)


def members_of(model: nn.Module, card: ModelCard) -> list[tuple[nn.Module, ModelCard]]:
    """Return each network of a model, with its card. The first goes by the model's own."""
    if not isinstance(model, Ensemble):
        return [(model, card)]
    # Whether an image is too large is for the first alone to say.
    others = (replace(card, preprocessing=replace(it, source_size=None)) for it in model.steps[1:])
    return list(zip(model, [card, *others], strict=True))


def scorer_for(model: nn.Module, precision: Precision = "fp32") -> Scorer:
    """Return what scores with a torch model, or with an `Ensemble`."""
    return (_AveragedScorer if isinstance(model, Ensemble) else TorchScorer)(model, precision)


@dataclass
class _AveragedScorer:
    model: nn.Module
    precision: Precision
    _scorers: list[TorchScorer] = field(init=False, repr=False, default_factory=list)

    def scores(
        self, images: Sequence[Tensor], card: ModelCard, options: PredictOptions
    ) -> Generator[RowScores, None, None]:
        models, cards = zip(*members_of(self.model, card), strict=True)
        self._scorers = self._scorers or [TorchScorer(model, self.precision) for model in models]
        # The streams are closed from the last, since each restores the mode that it found.
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(scorer.scores(images, own, options)))
                for scorer, own in zip(self._scorers, cards, strict=True)
            ]
            for rows, mean in _means(streams, images[0].shape[1]):
                yield RowScores(rows, mean, False, card.overlapping)


def _means(streams: Sequence[Iterator[RowScores]], height: int) -> Iterator[tuple[slice, Tensor]]:
    """Average the probabilities of streams whose chunks end at different rows."""
    held: list[Tensor | None] = [None] * len(streams)
    top = 0
    while top < height:
        parts = [
            next(stream).probabilities() if rest is None else rest
            for rest, stream in zip(held, streams, strict=True)
        ]
        count = min(part.shape[2] for part in parts)
        total = reduce(Tensor.add, (part[:, :, :count] for part in parts))
        yield slice(top, top + count), total / len(parts)
        held = [part[:, :, count:] if part.shape[2] > count else None for part in parts]
        top += count


def _input_of(card: ModelCard) -> tuple[Any, ...]:
    steps = card.preprocessing
    return steps.bands, steps.byte_white, steps.levels is None, card.pixel_type


def averaged_card(cards: Sequence[ModelCard], names: Sequence[str]) -> ModelCard:
    """Return the card of the average of the models that are called `names` in messages.

    Raises:
        InputError: They differ in their classes, or in the images that they take.
    """
    first, remedy = cards[0], "Average only models of the same kind of data."
    for name, card in zip(names, cards, strict=True):
        if card.classes != first.classes:
            raise InputError(
                f"{name} has the classes {some(card.classes)}, and {names[0]} has "
                f"{some(first.classes)}. Average only models with the same classes, in one order."
            )
        if card.overlapping != first.overlapping:
            raise InputError(f"Classes overlap in only one of {name} and {names[0]}. {remedy}")
        if _input_of(card) != _input_of(first):
            raise InputError(f"{name} takes other bands or another depth than {names[0]}. {remedy}")
        if card.decision != Decision() or card.verdict:
            warnings.warn(
                f"The threshold or the verdict rule of {name} is for its own probabilities, so "
                "the average doesn't keep it.",
                stacklevel=3,
            )
    known = [card.trained_on for card in cards if card.trained_on is not None]
    if 0 < len(known) < len(cards):
        unknown = [name for name, it in zip(names, cards, strict=True) if it.trained_on is None]
        warnings.warn(
            f"The training images of {some(unknown)} aren't recorded, so they can't be left out "
            "of the average's scores.",
            stacklevel=3,
        )
    labelled = [card.trained_on - card.unlabelled for card in cards if card.trained_on]
    return replace(
        first,
        decision=Decision(),
        verdict=None,
        min_area=min(card.min_area for card in cards),
        trained_on=reduce(or_, known) if known else None,
        unlabelled=reduce(sub, labelled, reduce(or_, (card.unlabelled for card in cards))),
        chosen_on=reduce(or_, (card.chosen_on for card in cards)),
    )
