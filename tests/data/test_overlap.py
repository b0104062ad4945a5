"""Which sets' classes overlap, and how their masks are read."""

import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data.convert import write_dataset
from fastai_ext.data.dataset import reopen
from fastai_ext.data.predicted import signature_of
from tests.data.annotated import block, coco, corners, labelme, polygon, starts_and_lengths, write
from tests.data.overlapping import CLASSES, overlapping_pair, write_overlapping

CROSSING = (2, 2, 16, 14), (9, 6, 24, 18)
NESTED = (2, 2, 22, 18), (6, 4, 18, 14)
TOUCHING = (2, 2, 15, 18), (12, 2, 26, 18)
SMALL_ON_THE_RIM = (0, 6, 30, 20), (4, 4, 11, 12)
FILLING = (0, 0, 30, 14), (0, 7, 30, 20)


def as_folders(root, boxes):
    for name, box in zip(("cat", "dog"), boxes, strict=True):
        (root / "masks" / name).mkdir(parents=True)
        Image.fromarray(block(*box)).save(root / "masks" / name / "a.png")
    return write(root, {"images/a.png": None})


def as_table(root, boxes):
    runs = [starts_and_lengths(block(*box).T.ravel()) for box in boxes]
    table = "ImageId,ClassId,rle by column\na.png,cat,{}\na.png,dog,{}\n".format(*runs)
    return write(root, {"a.png": None, "train.csv": table})


def as_coco(root, boxes):
    shapes = [(number, polygon(*box)) for number, box in enumerate(boxes, 1)]
    return write(root, {"a.png": None, "a.json": coco({"a.png": shapes}, {1: "cat", 2: "dog"})})


@pytest.mark.parametrize(
    ("writer", "boxes", "overlaps"),
    [
        *((writer, CROSSING, True) for writer in (as_folders, as_table, as_coco)),
        *((writer, TOUCHING, False) for writer in (as_folders, as_table, as_coco)),
        *((writer, NESTED, True) for writer in (as_folders, as_table)),
        *((as_coco, boxes, False) for boxes in (NESTED, SMALL_ON_THE_RIM, FILLING)),
    ],
)
def test_edges_and_painted_outlines_are_no_overlap_unless_the_user_says(
    tmp_path, writer, boxes, overlaps
):
    root = writer(tmp_path, boxes)
    found = fx.open_dataset(root, val_share=0)
    assert found.overlapping == found.manifest.overlapping == overlaps
    other = fx.open_dataset(root, val_share=0, overlapping=not overlaps)

    planes, flat = (found, other) if overlaps else (other, found)
    expected = np.stack([block(*box) for box in boxes])
    assert (planes.classes, flat.classes) == (["cat", "dog"], ["background", "cat", "dog"])
    assert planes["train"][0][1].dtype == torch.uint8
    np.testing.assert_array_equal(planes["train"][0][1], expected)
    np.testing.assert_array_equal(planes["train"].class_pixels(), expected.sum((1, 2)))
    np.testing.assert_array_equal(flat["train"][0][1] > 0, expected.any(0))


def test_holes_and_ignored_shapes_apply_to_every_class(tmp_path):
    hole, ignored = (10, 8, 12, 10), (13, 11, 15, 13)
    named = zip(("cat", "dog", "background", "__ignore__"), (*CROSSING, hole, ignored), strict=True)
    shapes = [(name, "polygon", corners(*box)) for name, box in named]
    write(tmp_path, {"a.png": None, "a.json": labelme("a.png", *shapes)})
    split = fx.open_dataset(tmp_path, val_share=0, overlapping=True)["train"]
    expected = np.stack([block(*box) & ~block(*hole) for box in CROSSING])
    np.testing.assert_array_equal(split[0][1], np.where(block(*ignored), 255, expected))
    assert split.ignored_pixels() == 4


@pytest.mark.parametrize(("boxes", "overlaps"), [(TOUCHING, True), (CROSSING, False)])
def test_drafts_say_whether_their_models_classes_overlap(tmp_path, boxes, overlaps):
    shapes = [(name, "polygon", corners(*box)) for name, box in zip("ab", boxes, strict=True)]
    said = {"comment": signature_of(b""), "classes": ["a", "b"], "overlapping": overlaps}
    write(tmp_path, {"a.png": None, "a.json": labelme("a.png", *shapes, **said)})
    data = fx.open_dataset(tmp_path, val_share=0)
    assert (data.classes, data.overlapping) == (["a", "b"], overlaps)
    assert data["train"][0][1][..., 0, 0].tolist() == ([0, 0] if overlaps else 255)


def test_a_manifest_keeps_its_answer_when_the_masks_change(tmp_path):
    manifest = fx.open_dataset(as_table(tmp_path, TOUCHING), val_share=0).manifest
    assert not reopen(manifest, as_table(tmp_path, CROSSING), manifest.options).overlapping


def test_the_strips_of_an_only_image_keep_their_planes(tmp_path):
    data = fx.open_dataset(write_overlapping(tmp_path, 1, 0, side=512), val_share=0.5)
    strips = torch.cat([data[name][0][1] for name in ("train", "val")], 1)
    assert torch.equal(strips, overlapping_pair(0, 512)[1])


@pytest.mark.parametrize("names", [CLASSES, ["a/b", "train", "x_mask"]])
def test_a_converted_set_reads_back_the_same(tmp_path, names):
    root = write_overlapping(tmp_path / "data", 2, 1)
    for folder in root.glob("masks/*/*"):
        folder.rename(folder.with_name(str(CLASSES.index(folder.name) + 1)))
    (root / "masks/val/255").mkdir()
    Image.fromarray(np.eye(32, dtype=bool)).save(root / "masks/val/255/02.png")
    (root / "classes.csv").write_text(
        "id,name\n"
        + "".join(f"{i},{name}\n" for i, name in enumerate(["background", *names]))
        + "255,void\n"
    )
    write_dataset(data := fx.open_dataset(root), tmp_path / "out")
    again = fx.open_dataset(tmp_path / "out")
    assert again.classes == names
    assert (data["val"][0][1] == 255).sum() == 3 * 32
    assert torch.equal(again["val"][0][1], data["val"][0][1])
