"""The files of `audit`: a page of the most suspect pairs, and a row for every pair."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastai_ext.base.files import write_csv, write_text
from fastai_ext.data.dataset import SegmentationData, checked_split
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.evaluation.audit import Suspect
from fastai_ext.evaluation.disputes import dispute, judge
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.html import TEMPLATES, gallery_entry, is_page_of
from fastai_ext.report.pictures import Example, audit_panels

__all__ = ["AUDIT_FILES", "write_audit_page", "write_audit_rows"]

_PAGE, _ROWS = "audit.html", "audit.csv"
_GENERATOR = "fastai-ext audit"
_HEADER = "rank,image,suspicion,disputed,label,predicted,area,lead,loss,mask"
_CHANGES_SHOWN = 3


def _is_rows(path: Path) -> bool:
    """Know the file by its header, so that one with a column of the user's notes isn't ours."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(len(_HEADER) + 1) == f"{_HEADER}\n"


# Each name, and whether we wrote such a file.
AUDIT_FILES: dict[str, Callable[[Path], bool]] = {
    _PAGE: partial(is_page_of, _GENERATOR),
    _ROWS: _is_rows,
}


def write_audit_rows(
    folder: Path, suspects: Sequence[Suspect], pairs: CheckedSplit, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Write each pair with its likeliest change, and return those rows."""
    rows = []
    for rank, (place, suspicion, loss, changes) in enumerate(suspects, 1):
        likeliest = [(classes[c.label], classes[c.predicted], c.area, c.lead) for c in changes[:1]]
        values = (
            *(rank, pairs.pair_name(place), suspicion, sum(change.area for change in changes)),
            *(likeliest[0] if likeliest else [None] * 4),
            loss,
            pairs.pairs[place].mask_source.name if isinstance(pairs, Split) else None,
        )
        rows.append(dict(zip(_HEADER.split(","), values, strict=True)))
    write_csv(folder / _ROWS, [_HEADER.split(","), *(row.values() for row in rows)], bom=True)
    return rows


def write_audit_page(
    folder: Path,
    title: str,
    suspects: Sequence[Suspect],
    predictor: Predictor,
    dataset: SegmentationData,
    split: str,
    **options: Any,
) -> None:
    """Predict `suspects` again with the `options` that ranked them, and write their pictures."""
    pairs, palette = checked_split(dataset, split), predictor.palette

    def entry(suspect: Suspect) -> dict[str, Any]:
        image, mask = pairs[suspect.place]
        verdict = judge(predictor, image, mask.numpy(), dataset.ignore_index, **options)
        example = Example(pairs.pair_name(suspect.place), image, mask.numpy(), verdict.prediction)
        pictures = audit_panels(example, dispute(example.truth, verdict)[0], palette)
        findings = {"suspicion": suspect.suspicion, "changes": suspect.changes[:_CHANGES_SHOWN]}
        return gallery_entry(example, pictures.items(), predictor.classes, palette) | findings

    page = TEMPLATES.get_template(_PAGE).render(
        title=f"Audit of {title}",
        generator=_GENERATOR,
        examples=[entry(suspect) for suspect in suspects if suspect.changes],
        classes=predictor.classes,
        images=len(pairs),
        split=split,
        table=_ROWS,
    )
    write_text(folder / _PAGE, page)
