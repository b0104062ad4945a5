"""The files of an audit: a page of the most suspect pairs, and a row for every pair."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastai_ext.base.files import Signature, write_csv, write_text
from fastai_ext.data.splits import CheckedSplit, Split
from fastai_ext.evaluation.audit import Suspect, dispute, score_pixels
from fastai_ext.evaluation.scores import ignored_in
from fastai_ext.inference.options import AS_TRAINED, PredictOptions
from fastai_ext.inference.predictor import Predictor
from fastai_ext.report.page import TEMPLATES, gallery_entry, page_signature
from fastai_ext.report.pictures import Example, audit_panels

__all__ = ["AuditRow", "audit_files", "write_audit_files"]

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


def audit_files(folder: Path) -> dict[Path, Signature]:
    """Return what `write_audit_files` writes, to `claim` before the ranking."""
    # The whole header, so that a table with a column of the user's notes isn't ours.
    table = Signature(rb"\A(\xef\xbb\xbf)?%s\r?\n" % ",".join(AuditRow._fields).encode())
    return {folder / "audit.html": page_signature(_GENERATOR), folder / "audit.csv": table}


def write_audit_files(
    folder: Path,
    title: str,
    predictor: Predictor,
    pairs: CheckedSplit,
    suspects: Sequence[Suspect],
    options: PredictOptions = AS_TRAINED,
    *,
    split: str,
    top: int,
) -> list[AuditRow]:
    """Write what `rank_pairs` found in the split `pairs`, and return the table's rows.

    The first `top` suspects are predicted again for the page, with the `options` that ranked them.
    """
    classes, palette = predictor.classes, predictor.palette

    def row(rank: int, suspect: Suspect) -> AuditRow:
        place, suspicion, loss, changes = suspect
        likeliest: Any = (None,) * 4
        for label, predicted, area, margin, _ in changes[:1]:
            likeliest = classes[label], classes[predicted], area, margin
        mask = pairs.pairs[place].mask_source.name if isinstance(pairs, Split) else None
        disputed = sum(change.area for change in changes)
        return AuditRow._make(
            (rank, pairs.pair_name(place), suspicion, disputed, *likeliest, loss, mask)
        )

    def entry(suspect: Suspect) -> dict[str, Any]:
        image, mask = pairs[suspect.place]
        scores = score_pixels(predictor, image, mask, ignored_in(pairs), options)
        example = Example(pairs.pair_name(suspect.place), image, mask.numpy(), scores.prediction)
        pictures = audit_panels(example, dispute(example.truth, scores)[0], palette)
        findings = {"suspicion": suspect.suspicion, "changes": suspect.changes[:_CHANGES_SHOWN]}
        return gallery_entry(example, pictures, predictor.card) | findings

    page, table = audit_files(folder)
    rows = [row(*ranked) for ranked in enumerate(suspects, 1)]
    write_csv(table, [AuditRow._fields, *rows], bom=True)
    html = TEMPLATES.get_template(page.name).render(
        title=f"Audit of {title}",
        generator=_GENERATOR,
        examples=[entry(suspect) for suspect in suspects[:top] if suspect.changes],
        classes=classes,
        images=len(pairs),
        split=split,
        table=table.name,
    )
    write_text(page, html)
    return rows
