"""What real exports have besides the plain case, and what must not become background."""

import base64
import csv
import io
import json
import re
import shutil

import numpy as np
import pytest

from fastai_ext import DataError, open_dataset
from fastai_ext.data.dataset import open_manifest
from fastai_ext.data.discover.arrangement import discover
from fastai_ext.data.formats.readers import read_source
from fastai_ext.data.manifest import DataOptions
from tests.data.annotated import (
    block,
    coco,
    corners,
    cutout,
    encoded,
    isat,
    labelme,
    named_masks,
    painted,
    percent,
    polygon,
    region,
    starts_and_lengths,
    supervisely,
    task,
    via,
    via_polygon,
    whole_corners,
    write,
    yolo_line,
)
from tests.data.formats.test_annotations import (
    BOTH,
    CAT,
    DOG,
    EMPTY,
    GREY,
    IMAGES,
    ONE_CAT,
    PETS,
    SETS,
    SMALL,
    assert_masks,
    opened,
)

ONLY_CAT = painted(("cat", block(*CAT)))
HOLED_CAT = painted(("cat", block(*CAT) & ~block(*SMALL)))
BARE = {"labels/a.txt": SETS["yolo"]["labels/a.txt"]}


def early_names(root):
    """Return each split's names, as a run of the first releases finds them again."""
    options = DataOptions()
    layout = read_source(discover(root, options, is_early=True).source, root, options)
    return {name: [pair.name for pair in split.pairs] for name, split in layout.splits.items()}


@pytest.mark.parametrize(
    "names",
    [
        {"data.yaml": "names: [cat, dog]"},
        {"labels/classes.txt": "Classes:\r\n0 cat\r\n\r\n1 dog"},
        {"obj.names": "cat\ndog", "train.txt": "data/images/a.jpg\ndata/images/b.jpg"},
        {"data.yaml": "Train: Train.txt\nnames: [cat, dog]", "Train.txt": "x/a.jpg\nx/b.jpg"},
    ],
)
def test_yolo_needs_no_full_yaml_file(tmp_path, names):
    data = opened(tmp_path, IMAGES | BARE | names)
    assert_masks(open_manifest(data.manifest, tmp_path), a=BOTH, b=EMPTY)


def test_yolo_without_names_has_numbers_and_its_folders_splits(tmp_path):
    files = {f"{split}/images/a.jpg": None for split in ("train", "valid")}
    files |= {"train/labels/a.txt": yolo_line(2, *CAT), "valid/labels/a.txt": yolo_line(0, *DOG)}
    with pytest.warns(UserWarning, match="classes.txt"):
        data = opened(tmp_path, files)
    assert data.classes == ["background", "class 0", "class 1", "class 2"]
    assert_masks(data, "val", a=painted(("class 0", block(*DOG))))


@pytest.mark.parametrize("name", ["labels/b (1).txt", "labels/b.jpeg.txt", "b.txt"])
def test_a_misnamed_yolo_file_makes_no_background(tmp_path, name):
    write(tmp_path, IMAGES | SETS["yolo"] | {name: yolo_line(0, *CAT)})
    with pytest.raises(DataError, match=f"{re.escape(name)}: belongs to no image.*b.jpg"):
        open_dataset(tmp_path)
    assert_masks(opened(tmp_path, {}, skip_unpaired=True), a=BOTH)
    assert early_names(tmp_path) == {"train": ["a", "b"]}


def test_a_damaged_yolo_file_makes_no_background(tmp_path):
    with pytest.raises(DataError, match="b.txt: is damaged"):
        opened(tmp_path, IMAGES | SETS["yolo text"] | {"labels/b.txt": "0 2 3 12 3 12 15"})


def test_a_copy_of_a_labelled_image_is_no_background(tmp_path):
    with pytest.warns(UserWarning, match="copies.*c.jpg"):
        data = opened(tmp_path, IMAGES | SETS["yolo"] | {"images/c.jpg": None})
    assert_masks(data, a=BOTH, b=EMPTY)


def test_a_copied_yolo_set_has_its_own_labels(tmp_path):
    about = {"data.yaml": f"path: {tmp_path / 'first'}\ntrain: images\nnames: [cat, dog]"}
    shutil.copytree(write(tmp_path / "first", IMAGES | BARE | about), tmp_path / "copy")
    data = opened(tmp_path / "copy", {"labels/a.txt": yolo_line(0, *CAT)})
    assert_masks(data, a=ONLY_CAT, b=EMPTY)


def test_label_studios_bitmasks(tmp_path):
    address = "data:image/png;base64," + base64.b64encode(cutout(block(*CAT))).decode()
    tasks = [task("a.jpg", region(imageDataURL=address, bitmasklabels=["cat"]))]
    assert_masks(opened(tmp_path, IMAGES | {"x.json": tasks}), a=ONLY_CAT)


def test_json_min_has_a_record_for_each_annotation_and_for_none(tmp_path):
    def record(number, box):
        shapes = [{"points": percent(*box), "polygonlabels": ["cat"]}]
        return {"id": 1, "image": "a.jpg", "annotation_id": number, "label": shapes}

    empty = {"id": 2, "image": "b.jpg", "annotation_id": None}
    write(tmp_path, IMAGES | {"x.json": [record(1, DOG), empty]})
    assert early_names(tmp_path) == {"train": ["a", "b"]}
    with pytest.warns(UserWarning, match="several annotations"):
        data = opened(tmp_path, {"x.json": [record(1, DOG), empty, record(2, CAT)]})
    assert_masks(data, a=ONLY_CAT)


def test_label_studios_coco_names_uploads_and_lists_unannotated_tasks(tmp_path):
    content = coco({"..\\upload\\2\\0a1b2c3d-a.jpg": [(1, polygon(*CAT))], "b.jpg": []}, PETS)
    content["images"][1] |= {"width": None, "height": None}
    content["info"] = {"contributor": "Label Studio"}
    assert_masks(opened(tmp_path, IMAGES | {"result.json": content}), a=ONLY_CAT)


def test_coco_files_that_hold_no_split(tmp_path):
    tags = ONE_CAT | {"annotations": [{"image_id": 0, "category_id": 1}]}
    val = coco({"b.jpg": [(2, polygon(*DOG))]}, PETS)
    files = {"train.json": ONE_CAT, "val.json": val, "labels_train.json": tags, "all.json": val}
    with pytest.warns(UserWarning, match="all.json names no split"):
        assert_masks(opened(tmp_path, IMAGES | files), a=ONLY_CAT)
    more = {"more.json": coco({"c.jpg": [(1, polygon(*CAT))]}, PETS), "images/c.jpg": None}
    with pytest.raises(DataError, match="more.json: .* alone annotates c.jpg"):
        opened(tmp_path, more)


@pytest.mark.filterwarnings("ignore:The name of")
@pytest.mark.parametrize(
    ("first", "second", "splits"),
    [
        ("urine", "blood_test", ["train"]),
        ("urine_test", "blood_test", ["train"]),
        ("blood", "blood_test", ["train", "test"]),
        ("urine", "instances_test2017", ["train", "test"]),
        ("urine_train", "blood_test", ["train", "test"]),
    ],
)
def test_a_files_subject_is_no_split(tmp_path, first, second, splits):
    other = coco({"b.jpg": [(2, polygon(*DOG))]}, PETS)
    data = opened(tmp_path, IMAGES | {f"{first}.json": ONE_CAT, f"{second}.json": other})
    assert list(data) == list(open_manifest(data.manifest, tmp_path)) == splits
    assert "b" in early_names(tmp_path)["test"]


def test_labelme_may_name_its_own_file(tmp_path):
    content = labelme("a.json", ("cat", "polygon", corners(*CAT)), imageData="AAAA")
    assert_masks(opened(tmp_path, {"a.jpg": None, "a.json": content}), a=ONLY_CAT)


def test_annotation_files_are_found_at_any_depth(tmp_path):
    content = labelme("a.jpg", ("cat", "polygon", corners(*CAT)))
    files = {"a.jpg": None, "a.json": content, "b/c/d/e/a.jpg": GREY, "b/c/d/e/a.json": content}
    assert list(named_masks(opened(tmp_path, files))) == ["a", "b/c/d/e/a"]
    assert early_names(tmp_path) == {"train": ["a"]}


def test_a_hidden_shape_is_named_though_its_class_shows_elsewhere(tmp_path):
    boxes = [("dog", SMALL), ("cat", CAT), ("dog", DOG)]
    content = labelme("a.jpg", *((name, "polygon", corners(*box)) for name, box in boxes))
    with pytest.warns(UserWarning, match=r"1 shape.* no pixel.*dog in a.jpg"):
        opened(tmp_path, {"a.jpg": None, "a.json": content})


def test_vias_project_and_table(tmp_path):
    shape, attributes = via_polygon(*CAT), {"type": "1", "note": "asleep"}
    project = {
        "_via_img_metadata": via({"a.jpg": [(shape, attributes)]}),
        "_via_attributes": {"region": {"type": {"options": {"1": "cat"}}}},
    }
    assert_masks(opened(tmp_path / "json", {"a.jpg": None, "x.json": project}), a=ONLY_CAT)
    rows = [["#filename", "region_count", "region_shape_attributes", "region_attributes"]]
    rows += [["a.jpg", 1, json.dumps(shape), "{}"], ["b.jpg", 0, "{}", "{}"]]
    csv.writer(table := io.StringIO()).writerows(rows)
    data = opened(tmp_path / "csv", IMAGES | {"x.csv": table.getvalue()})
    assert_masks(data, a=painted(("object", block(*CAT))), b=EMPTY)


def test_vias_attributes_may_leave_a_doubt(tmp_path):
    regions = [(via_polygon(*CAT), {"tier": "cat", "pose": "lying"}), (via_polygon(*DOG), {})]
    text = json.dumps(via({"a.jpg": regions}))
    with pytest.raises(DataError, match='pose, tier\n.*"class"'):
        opened(tmp_path, {"a.jpg": None, "x.json": text})
    with pytest.warns(UserWarning, match="1 shape.* no class"):
        data = opened(tmp_path, {"x.json": text.replace("tier", "class")})
    assert_masks(data, a=painted(("cat", block(*CAT)), ("-", block(*DOG))))


def test_superviselys_holes_splits_and_classes(tmp_path):
    points = {"exterior": whole_corners(*CAT), "interior": [whole_corners(*SMALL)]}
    classes = [("fox", "bitmap"), ("nose", "point"), ("cat", "polygon")]
    files = {"meta.json": {"classes": [{"title": name, "shape": it} for name, it in classes]}}
    for split, image in (("train", None), ("val", GREY)):
        files[f"{split}/ann/a.jpg.json"] = supervisely(("cat", "polygon", {"points": points}))
        files[f"{split}/img/a.jpg"] = image
    data = opened(tmp_path, files)
    assert data.classes == ["background", "fox", "cat"]
    assert_masks(data, "val", a=HOLED_CAT)


def test_isats_holes_lie_on_a_higher_layer(tmp_path):
    content = isat("a.jpg", ("__background__", SMALL, 2.0), ("cat", CAT, 1.0))
    assert_masks(opened(tmp_path, {"a.jpg": None, "a.json": content}), a=HOLED_CAT)


@pytest.mark.parametrize("order", "FC")
def test_square_images_tell_the_order_of_runs_by_their_edges(tmp_path, order):
    shape = block(2, 3, 17, 8)[:, :20]
    runs = starts_and_lengths(shape.ravel(order))
    files = {"a.png": encoded(shape * np.uint8(99)), "train.csv": f"id,rle\na,{runs}"}
    data = opened(tmp_path, files)
    write(tmp_path, {"a.png": encoded(np.zeros((20, 20), np.uint8))})
    np.testing.assert_array_equal(open_manifest(data.manifest, tmp_path)["train"][0][1], shape)
    with pytest.raises(DataError, match="rle by column.*rle by row"):
        open_dataset(tmp_path)
    heading = {"F": "rle by column", "C": "rle by row"}[order]
    data = opened(tmp_path, {"train.csv": f"id,{heading}\na,{runs}"})
    np.testing.assert_array_equal(data["train"][0][1], shape)


def test_no_column_of_classes_is_dropped(tmp_path):
    rows = ",rle by row\na,rust,1 2\nb,dent,1 2\nb,rust,5 2"
    data = opened(tmp_path, IMAGES | {"train.csv": f"id,defect_type{rows}"})
    assert data.classes == ["background", "dent", "rust"]
    with pytest.raises(DataError, match="Schaden\n.*ClassId"):
        opened(tmp_path, {"train.csv": f"id,Schaden{rows}"})


def test_a_misnamed_row_makes_no_background(tmp_path):
    table = {"train.csv": "id,rle by row\na,1 2\nbb,1 2"}
    with pytest.warns(UserWarning, match="bb"), pytest.raises(DataError, match="b.jpg: has no"):
        opened(tmp_path, IMAGES | table)


def test_each_choice_between_formats_works(tmp_path):
    write(tmp_path, IMAGES | SETS["coco"] | SETS["labelme"] | SETS["cvat"])
    with pytest.raises(DataError) as refusal:
        open_dataset(tmp_path)
    choices = re.findall(r'masks="(.*?)" for (\w+)', str(refusal.value))
    assert len(choices) == 3
    for pattern, name in choices:
        assert opened(tmp_path, {}, masks=pattern).layout == name


def test_unknown_annotations_are_named_and_the_remedy_works(tmp_path):
    unknown = {"boxes/a.xml": "<annotation/>", "export.ndjson": "{}", "README.txt": "Hello"}
    with pytest.raises(DataError, match=r"read: boxes.a\.xml, export\.ndjson\n.*COCO"):
        opened(tmp_path, IMAGES | unknown)
    assert_masks(opened(tmp_path, SETS["coco"]), a=BOTH, b=EMPTY)
