"""Find wrong labels with `audit`, and show them: a page of the most suspect, and a row for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fastai_ext.base.files import PathLike, Signature, claim, write_csv, write_text
from fastai_ext.base.limits import MOST_SUSPECTS
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.errors import InputError
from fastai_ext.evaluation.audit import Suspect, dispute, rank_pairs, score_pixels
from fastai_ext.evaluation.scores import as_split, ignored_in, judged_pairs
from fastai_ext.evaluation.subject import model_and_pairs
from fastai_ext.inference.options import PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.page import TEMPLATES, framed, gallery_entry, page_signature
from fastai_ext.report.pictures import Example, audit_panels

__all__ = ["Audit", "AuditRow", "audit", "audit_files", "write_audit_files"]

_GENERATOR = "fastai-ext audit"
_CHANGES_SHOWN = 3


class AuditRow(NamedTuple):
    """A pair's row in the table. `label` to `lead` describe its likeliest change, if it has any."""

    rank: int
    image: str
    suspicion: float
    disputed: float
    label: str | None
    predicted: str | None
    area: float | None
    lead: float | None
    loss: float
    mask: str | None


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns. In a notebook it shows the most suspect pairs.

    Attributes:
        rows: Each pair, the most suspect first, with the columns of `audit.csv` as attributes.
        n_left_out: How many images were left out, because the model was trained on them.
    """

    predictor: Predictor
    pairs: CheckedSplit
    split: str
    suspects: list[Suspect]
    options: PredictOptions
    n_left_out: int

    @property
    def rows(self) -> list[AuditRow]:
        return [self._row(*ranked) for ranked in enumerate(self.suspects, 1)]

    def report(self, path: PathLike, *, top: int = 40) -> Path:
        """Write one HTML page, with the image, the label and the suspected change of each pair.

        Args:
            path: The file. Only an earlier page of this kind is replaced.
            top: The number of pairs on it.

        Returns:
            That path.
        """
        claim({Path(path): page_signature(_GENERATOR)})
        write_text(path, self._page(Path(path).stem, top))
        return Path(path)

    def _row(self, rank: int, suspect: Suspect) -> AuditRow:
        (place, suspicion, loss, changes), pairs = suspect, self.pairs
        likeliest: Any = (None,) * 4
        for label, predicted, area, margin, _ in changes[:1]:
            likeliest = (
                self.predictor.classes[label],
                self.predictor.classes[predicted],
                area,
                margin,
            )
        mask = pairs.pairs[place].mask_source.name if isinstance(pairs, Split) else None
        disputed = sum(change.area for change in changes)
        return AuditRow._make(
            (rank, pairs.pair_name(place), suspicion, disputed, *likeliest, loss, mask)
        )

    def _entry(self, suspect: Suspect) -> dict[str, Any]:
        """Predict a suspect again, for its pictures."""
        (image, mask), card = self.pairs[suspect.place], self.predictor.card
        scores = score_pixels(self.predictor, image, mask, ignored_in(self.pairs), self.options)
        name = self.pairs.pair_name(suspect.place)
        example = Example(name, image, mask.numpy(), scores.prediction)
        pictures = audit_panels(example, dispute(example.truth, scores)[0], card.palette)
        findings = {"suspicion": suspect.suspicion, "changes": suspect.changes[:_CHANGES_SHOWN]}
        return gallery_entry(example, pictures, card) | findings

    def _page(self, title: str, top: int) -> str:
        if not 1 <= top <= MOST_SUSPECTS:
            raise InputError(f"top must be from 1 to {MOST_SUSPECTS:,}, not {top}.")
        return TEMPLATES.get_template("audit.html").render(
            title=title,
            generator=_GENERATOR,
            examples=[self._entry(suspect) for suspect in self.suspects[:top] if suspect.changes],
            classes=self.predictor.classes,
            images=len(self.pairs),
            n_left_out=self.n_left_out,
            split=self.split,
        )

    def __repr__(self) -> str:
        disputed = sum(bool(suspect.changes) for suspect in self.suspects)
        return f"The model disputes a region in {disputed} of {len(self.pairs)} {self.split} pairs."

    def _repr_html_(self) -> str:
        return framed(self._page("Audit", 10))


def audit(
    model: Any,
    pairs: Any = None,
    *,
    split: str | None = None,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    window: int | None = None,
    overlap: float = 0.25,
    size: int | Literal["native"] | None = None,
) -> Audit:
    """Rank pairs by how likely their labels are to be wrong, as `fastai-ext audit` does.

    Args:
        model: A Learner, or a `Predictor`.
        pairs: A data set of `(image, mask)`. By default, the Learner's own split.
        split: What the pairs are: by default "train" for a Learner's own, and else "val". Except
            in "train", images that the model is known to have been trained on are left out.
        flip, scales, window, overlap, size: As in `Predictor.predict`.

    Raises:
        InputError: As in `evaluate`.
    """
    options = PredictOptions(flip, scales, window, overlap, size)
    split = split or ("train" if pairs is None else "val")
    predictor, pairs = model_and_pairs(model, pairs, split)
    kept = judged_pairs(whole := as_split(pairs, predictor.card), predictor.card, split)
    suspects = rank_pairs(predictor, kept, options)
    return Audit(predictor, kept, split, suspects, options, len(whole) - len(kept))


def audit_files(folder: Path) -> dict[Path, Signature]:
    """Return what `write_audit_files` writes, to `claim` before the ranking."""
    # The whole header, so that a table with a column of the user's notes isn't ours.
    table = Signature(rb"\A(\xef\xbb\xbf)?%s\r?\n" % ",".join(AuditRow._fields).encode())
    return {folder / "audit.html": page_signature(_GENERATOR), folder / "audit.csv": table}


def write_audit_files(folder: Path, title: str, found: Audit, top: int) -> None:
    """Write the page of the `top` suspects, and the table of all pairs."""
    page, table = audit_files(folder)
    write_csv(table, [AuditRow._fields, *found.rows], bom=True)
    write_text(page, found._page(f"Audit of {title}", top))
