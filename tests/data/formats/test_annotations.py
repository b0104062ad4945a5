"""Annotation files, from the folder to the masks."""

import json
import pickle
import random
import re
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools.mask import encode

from fastai_ext import DataError, open_dataset
from fastai_ext.data.dataset import open_manifest
from fastai_ext.data.discover.arrangement import discover
from fastai_ext.data.manifest import DataOptions
from tests.data.annotated import (
    HEIGHT,
    SIZE,
    WIDTH,
    alternating,
    bitmap,
    block,
    brush,
    coco,
    corners,
    cvat,
    cvat_mask,
    cvat_polygon,
    embedded,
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

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own

CAT, DOG, SMALL = (2, 3, 12, 15), (16, 1, 28, 9), (4, 5, 8, 9)
BOTH, EMPTY = painted(("cat", block(*CAT)), ("dog", block(*DOG))), painted()
PETS = {1: "cat", 2: "dog"}
GREY = encoded(np.full((*SIZE, 3), 90, np.uint8), "JPEG")
IMAGES = {"images/a.jpg": None, "images/b.jpg": GREY}
DOG_TEXT = encode(np.asfortranarray(block(*DOG), np.uint8))["counts"].decode()
ONE_CAT = coco({"a.jpg": [(1, polygon(*CAT))]}, PETS)

# In each, a.jpg shows BOTH, and b.jpg nothing.
SETS = {
    "coco": {
        "result.json": coco(
            {"a.jpg": [(0, polygon(*CAT)), (7, {"size": SIZE, "counts": DOG_TEXT})], "b.jpg": []},
            {7: "dog", 0: "cat"},
        )
    },
    "labelme": {
        "labels/a.json": labelme(
            "..\\images\\a.jpg",
            ("dog", "mask", [[16, 1], [27, 8]], embedded(np.full((8, 12), 255, np.uint8))),
            ("cat", "polygon", corners(*CAT)),
        ),
        "labels/b.json": labelme("C:\\Users\\me\\b.jpg"),
    },
    "yolo": {
        "labels/a.txt": f"{yolo_line(0, *CAT)}\n{yolo_line(1, *DOG)}\n",
        "data.yaml": "path: /content/gone\ntrain: images\nnames: [cat, dog]\n",
    },
    "cvat": {
        "annotations.xml": cvat(
            {
                'name="a.jpg"': cvat_polygon("cat", *CAT)
                + cvat_mask("dog", np.ones((8, 12), bool), 16, 1),
                'name="b.jpg"': '<tag label="cat"/>',
            }
        )
    },
    "label studio": {
        "project.json": [
            task(
                "/data/upload/3/0a1b2c3d-a.jpg",
                region(points=percent(*CAT), polygonlabels=["cat"]),
                region(rle=brush(block(*DOG) * 255), brushlabels=["dog"]),
            ),
            task("/data/local-files/?d=my%20set/images/b.jpg"),
        ]
    },
    "yolo text": {
        "labels/a.txt": f"{yolo_line(0, *CAT)}\n{yolo_line(1, *DOG)}\n",
        "labels/b.txt": "",
        "classes.txt": "cat\ndog\n",
    },
    "via": {
        "via.json": via(
            {
                "a.jpg": [
                    (via_polygon(*CAT), {"animal": "cat"}),
                    (
                        {"name": "rect", "x": 16, "y": 1, "width": 12, "height": 8},
                        {"animal": {"cat": False, "dog": True}},
                    ),
                ],
                "b.jpg": [],
            }
        )
    },
    "supervisely": {
        "ann/a.jpg.json": supervisely(
            ("dog", "bitmap", {"bitmap": bitmap(np.ones((8, 12), bool), 16, 1)}),
            ("cat", "polygon", {"points": {"exterior": whole_corners(*CAT), "interior": []}}),
        ),
        "ann/b.jpg.json": supervisely(),
    },
    "isat": {
        "images/a.json": isat("old.jpg", ("dog", DOG, 1), ("cat", CAT, 2)),
        "images/b.json": isat("b.jpg"),
    },
    "kaggle": {
        "train.csv": "ImageId,ClassId,EncodedPixels\n"
        f"a,dog,{starts_and_lengths(block(*DOG).ravel('F'))}\n"
        f"a,cat,{starts_and_lengths(block(*CAT).ravel('F'))}\nb,cat,\n",
        "sample_submission.csv": "ImageId,ClassId,EncodedPixels\nc,cat,1 1\n",
    },
}


def opened(root, files, file="", **options):
    return open_dataset(write(root, files) / file, val_share=0, **options)


def assert_masks(data, split="train", **expected):
    np.testing.assert_equal(named_masks(data, split), expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SETS)
def test_each_format_is_found_and_drawn(tmp_path, name):
    write(tmp_path / "unzipped", IMAGES | SETS[name])
    before = sorted(tmp_path.rglob("*"))
    data = open_dataset(tmp_path / "unzipped", val_share=0)
    assert data.classes == ["background", "cat", "dog"]
    assert_masks(pickle.loads(pickle.dumps(data)), a=BOTH, b=EMPTY)
    assert sorted(tmp_path.rglob("*")) == before
    np.testing.assert_equal(list(named_masks(opened(tmp_path, {})).values()), [BOTH, EMPTY])


@pytest.mark.parametrize("name", SETS)
def test_mask_files_come_before_annotations(tmp_path, name):
    mask = encoded(block(*SMALL).astype(np.uint8))
    masks = {"masks/a.png": mask, "masks/b.png": mask, "classes.txt": "sky\nbird"}
    data = opened(tmp_path, IMAGES | SETS[name] | masks)
    assert data["train"].class_pixels().tolist() == [2 * (600 - 16), 2 * 16]


@pytest.mark.parametrize(
    ("name", "file"),
    [("coco", "result.json"), ("yolo", "data.yaml"), ("kaggle", "train.csv")],
)
def test_a_named_file_settles_which_format_counts(tmp_path, name, file):
    write(tmp_path, IMAGES | SETS[name] | {"annotations/v2.xml": cvat({'name="a.jpg"': ""})})
    with pytest.raises(DataError, match=r"(?s)CVAT.*masks="):
        open_dataset(tmp_path)
    assert_masks(opened(tmp_path, {}, file), a=BOTH, b=EMPTY)
    assert_masks(opened(tmp_path, {}, masks=file), a=BOTH, b=EMPTY)


def test_coco_splits_share_classes_and_keep_their_own_images(tmp_path):
    files = {
        "annotations/instances_train2017.json": ONE_CAT,
        "annotations/instances_val2017.json": coco({"a.jpg": [(1, polygon(*DOG))]}, {1: "fox"}),
        "annotations/person_keypoints_val2017.json": ONE_CAT,
        "annotations/test.json": coco({"a.jpg": []}, PETS),
    } | {f"{split}2017/a.jpg": None for split in ("train", "val", "test")}
    data = opened(tmp_path, files)
    assert (data.classes, list(data)) == (["background", "cat", "dog", "fox"], ["train", "val"])
    assert_masks(data, "val", a=painted(("fox", block(*DOG))))
    assert data["val"].image_paths == [tmp_path / "val2017/a.jpg"]
    alone = open_dataset(tmp_path / "annotations/instances_train2017.json", val_share=0)
    assert alone["train"].image_paths == [tmp_path / "train2017/a.jpg"]


def test_roboflows_heading_is_no_class(tmp_path):
    content = coco({"a.jpg": [(1, polygon(*CAT))]}, {0: "pets", 1: "cat"})
    content["categories"][0]["supercategory"] = "none"
    content["categories"][1]["supercategory"] = "pets"
    files = {f"{split}/_annotations.coco.json": content for split in ("train", "valid")}
    data = opened(tmp_path, files | {"train/a.jpg": None, "valid/a.jpg": None})
    assert data.classes == ["background", "cat"]
    assert data["val"].image_paths == [tmp_path / "valid/a.jpg"]


def test_coco_puts_small_on_large_on_crowds_on_bare_boxes(tmp_path):
    crowd = {"size": SIZE, "counts": alternating(block(10, 4, 14, 6).ravel("F"))}
    notes = [(2, polygon(*SMALL)), (1, polygon(*CAT)), (2, crowd, {"iscrowd": 1})]
    notes.append((2, [], {"bbox": [11, 0, 5, 20]}))
    with pytest.warns(UserWarning, match="1 object.* no outline"):
        data = opened(tmp_path, {"a.jpg": None, "x.json": coco({"a.jpg": notes}, PETS)})
    layers = [("-", (11, 0, 16, 20)), ("dog", (10, 4, 14, 6)), ("cat", CAT), ("dog", SMALL)]
    assert_masks(data, a=painted(*((name, block(*box)) for name, box in layers)))


def test_an_edit_is_scanned_again(tmp_path):
    opened(tmp_path, {"a.jpg": None, "x.json": ONE_CAT})
    data = opened(tmp_path, {"x.json": coco({"a.jpg": [(2, polygon(*SMALL))]}, PETS)})
    assert data["train"].class_pixels().tolist() == [584, 0, 16]


def test_more_classes_than_a_byte_holds(tmp_path):
    names = {number: f"c{number}" for number in range(1, 301)}
    content = coco({"a.jpg": [(255, polygon(*CAT)), (300, polygon(*DOG))]}, names)
    data = opened(tmp_path, {"a.jpg": None, "x.json": content})
    assert_masks(data, a=painted(("c255", block(*CAT)), ("c300", block(*DOG))))


def test_label_map_takes_the_classes_numbers(tmp_path):
    data = opened(tmp_path, IMAGES | SETS["coco"], label_map={2: 1, 0: None})
    expected = painted(("-", block(0, 0, 30, 20)), ("cat", BOTH != "background"))
    np.testing.assert_array_equal(named_masks(data)["a"], expected)


def test_given_classes_are_matched_by_name(tmp_path):
    data = opened(tmp_path, IMAGES | SETS["coco"], classes=["dog", "fox", "cat"])
    assert data.classes == ["background", "dog", "fox", "cat"]
    assert_masks(data, a=BOTH, b=EMPTY)
    with pytest.raises(DataError, match="lacks cat"):
        opened(tmp_path, {}, classes=["background", "dog", "kat"])


@pytest.mark.parametrize("options", [{}, {"classes": ["x", "y"]}, {"label_map": {2: 1}}])
@pytest.mark.parametrize("names", [{1: "dog", 2: "cat"}, {1: "fox", 2: "dog"}])
def test_a_run_refuses_values_whose_meaning_has_changed(tmp_path, options, names):
    data = opened(tmp_path, {"a.jpg": None, "x.json": ONE_CAT}, **options)
    assert open_manifest(data.manifest, tmp_path).classes == data.classes
    write(tmp_path, {"x.json": coco({"a.jpg": [(1, polygon(*CAT))]}, names)})
    with pytest.raises(DataError, match="where the run has 'cat'"):
        open_manifest(data.manifest, tmp_path)


def test_two_folders_of_the_same_names_need_the_option(tmp_path):
    with pytest.raises(DataError, match="images="):
        opened(tmp_path, {"day/a.jpg": None, "night/a.jpg": None, "x.json": ONE_CAT})
    assert opened(tmp_path, {}, images="night")["train"].image_paths == [tmp_path / "night/a.jpg"]


def test_missing_images_are_named(tmp_path):
    content = coco({name: [(1, polygon(*CAT))] for name in ("a.jpg", "b.jpg")}, PETS)
    with pytest.raises(DataError, match="aren't there: a.jpg"):
        opened(tmp_path, {"x.json": content})
    with pytest.warns(UserWarning, match="have no image.*b.jpg"):
        assert len(opened(tmp_path, {"a.jpg": None})["train"]) == 1


@pytest.mark.parametrize("name", SETS)
def test_shapes_lie_on_the_upright_image(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = encoded(np.zeros((WIDTH, HEIGHT, 3), np.uint8), "JPEG", exif=exif)
    assert_masks(opened(tmp_path, IMAGES | SETS[name] | {"images/a.jpg": lying}), a=BOTH, b=EMPTY)


@pytest.mark.parametrize("name", ["coco", "labelme", "cvat", "label studio"])
@pytest.mark.parametrize(("size", "words"), [((40, 60), "is 60x40"), ((WIDTH, HEIGHT), "EXIF")])
def test_an_image_of_another_size_is_refused(tmp_path, name, size, words):
    other = {"images/a.jpg": encoded(np.zeros(size, np.uint8), "JPEG")}
    with pytest.raises(DataError, match=f"(?s)drawn on 30x20.*{words}"):
        opened(tmp_path, IMAGES | SETS[name] | other)


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": coco({"a.jpg": [(1, [], {"bbox": [1, 1, 5, 5]})]}, PETS)},
        {"a.json": labelme("a.jpg", ("cat", "rectangle", [[1, 1], [5, 5]]))},
        {"data.yaml": "train: images\nnc: 1", "labels/a.txt": "0 0.5 0.5 0.2 0.2"},
        {"x.xml": cvat({'name="a.jpg"': '<box label="cat" xtl="1" ytl="1" xbr="5" ybr="5"/>'})},
        {"x.json": [task("a.jpg", region(x=1, y=1, width=9, height=9, rectanglelabels=["cat"]))]},
    ],
)
def test_boxes_alone_are_refused(tmp_path, files):
    with pytest.raises(DataError, match="only bounding boxes"):
        opened(tmp_path, IMAGES | files)


def test_labelme_draws_in_order_and_reads_embedded_pictures(tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    shapes = [
        ("dog", "polygon", corners(*SMALL)),
        ("cat", "rectangle", corners(*CAT)[::-2]),
        ("__ignore__", None, corners(*DOG)),
        ("_background_", "circle", [[6, 8], [6, 8.4]]),
        ("nose", "point", [[3, 3]]),
    ]
    # The name inside is stale: b.jpg is another picture.
    files = {"a.json": labelme("b.jpg", *shapes, imageData=embedded(picture))}
    with pytest.warns(UserWarning, match="1 of the kind point"):
        data = opened(tmp_path, files | {"b.jpg": None, "b.json": labelme("b.jpg")})
    hole = block(5, 7, 7, 9)
    expected = painted(("cat", block(*CAT)), ("-", block(*DOG)), ("background", hole))
    assert_masks(data, a=expected, b=EMPTY)
    np.testing.assert_array_equal(data["train"][0][0].permute(1, 2, 0), picture)


def test_labelme_images_without_a_file_are_unpaired(tmp_path):
    files = {"a.jpg": None, "a_1.jpg": None, "c.jpg": None}
    files["a.json"] = labelme("a.jpg", ("cat", "polygon", corners(*CAT)))
    with pytest.raises(DataError, match=r"(?s)a_1.jpg: has no mask.*skip_unpaired"):
        opened(tmp_path, files)
    assert_masks(opened(tmp_path, {}, skip_unpaired=True), a=painted(("cat", block(*CAT))))


def test_converted_folders_are_numbered_alike(tmp_path):
    files = {}
    for name, label, box in [("a", "dog", DOG), ("b", "cat", CAT)]:
        files[f"{name}_json/img.png"] = files[f"{name}_json/label_viz.png"] = None
        files[f"{name}_json/label.png"] = encoded(block(*box).astype(np.uint8))
        files[f"{name}_json/label_names.txt"] = f"_background_\r\n{label}\r\n"
    data = opened(tmp_path, files)
    assert_masks(data, a=painted(("dog", block(*DOG))), b=painted(("cat", block(*CAT))))
    with pytest.raises(DataError, match="label_names.txt don't name"):
        opened(tmp_path, {"a_json/label_names.txt": "_background_"})


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: ../datasets/gone\ntrain: [train]\nval: val.txt\ntest:",
        "train: D:\\sets\\train\\images\nval: /content/set/valid/images",
    ],
)
def test_yolo_paths_are_followed_after_a_move(tmp_path, paths):
    files = {"data.yaml": f"{paths}\nnames:\n  1: no\n  0: cat", "val.txt": "./valid/images/a.jpg"}
    files["train/labels/a.txt"] = f"{yolo_line(1, *SMALL)}\n{yolo_line(0, *CAT)}"
    files["valid/labels/a.txt"] = yolo_line(1, *DOG)
    data = opened(
        tmp_path, files | {f"{own}/images/a.jpg": None for own in ("train", "valid", "test")}
    )
    assert list(data) == ["train", "val"]
    assert_masks(data, a=painted(("cat", block(*CAT)), ("no", block(*SMALL))))
    assert_masks(data, "val", a=painted(("no", block(*DOG))))


def test_a_validation_split_without_labels_is_not_taken_for_background(tmp_path):
    files = {"data.yaml": "train: images/train\nval: images/val\nnames: [cat]"}
    files |= {"images/train/a.jpg": None, "images/val/b.jpg": None}
    with pytest.raises(DataError, match="b.jpg: has no mask"):
        opened(tmp_path, files | {"labels/train/a.txt": yolo_line(0, *CAT)})


def upright_ellipse():
    """The pixels whose centres lie in an ellipse 8 wide and 16 high, about (15, 10)."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    return np.hypot((x - 15) / 4, (y - 10) / 8) < 1


def test_cvat_has_layers_subsets_and_turned_shapes(tmp_path):
    images = {
        'name="a.jpg" subset="Train"': cvat_polygon("cat", *CAT, z_order=1)
        + cvat_polygon("dog", *SMALL)
        + '<box label="dog" xtl="18" ytl="-1" xbr="26" ybr="11" rotation="90"/>',
        'name="a.jpg" subset="Validation"': '<ellipse label="cat" cx="15" cy="10" rx="8" ry="4" '
        'rotation="90"/>',
    }
    files = {"images/Train/a.jpg": None, "images/Validation/a.jpg": None, "x.xml": cvat(images)}
    data = opened(tmp_path, files)
    assert_masks(data, a=BOTH)
    assert ((named_masks(data, "val")["a"] == "cat") != upright_ellipse()).sum() <= 4


def test_label_studio_takes_finished_work_only(tmp_path):
    ellipse = {"x": 50, "y": 50, "radiusX": 800 / WIDTH, "radiusY": 400 / HEIGHT, "rotation": 90}
    parts = [region(**ellipse) | {"id": "x"}, region(**ellipse, labels=["cat"]) | {"id": "x"}]
    done, skipped = task("s3://bucket/a.jpg?key=1", *parts), task("b.jpg")
    done["annotations"][0]["ground_truth"] = skipped["annotations"][0]["was_cancelled"] = True
    done["annotations"].append({"result": []})
    with pytest.warns(UserWarning, match="several annotations"):
        masks = named_masks(opened(tmp_path, IMAGES | {"x.json": [done, skipped]}))
    assert list(masks) == ["a"]
    assert ((masks["a"] == "cat") != upright_ellipse()).sum() <= 4


def test_label_studios_short_export(tmp_path):
    regions = [{"points": percent(*CAT), "polygonlabels": ["cat"], "original_width": WIDTH}]
    tasks = [{"image": "/data/upload/1/a.jpg", "annotation_id": 1, "label": regions}]
    assert_masks(opened(tmp_path, IMAGES | {"x.json": tasks}), a=painted(("cat", block(*CAT))))


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize(
    ("header", "start", "name"),
    [
        ("ImageId,EncodedPixels", "a.jpg", "object"),
        ("ImageId_ClassId,EncodedPixels", "a.jpg_3", "3"),
        ("id;width;cell_type;annotation", "a;30;astro", "astro"),
    ],
)
def test_kaggle_tables_with_a_row_for_each_object(tmp_path, header, start, name, order):
    separator = ";" if ";" in header else ","
    rows = [start + separator + starts_and_lengths(block(*box).ravel(order)) for box in (CAT, DOG)]
    with pytest.warns(UserWarning, match="have no row"):
        data = opened(tmp_path, IMAGES | {"train.csv": "\n".join([header, *rows])})
    assert_masks(data, a=painted((name, BOTH != "background")), b=EMPTY)


def test_kaggle_runs_may_be_longer_than_a_usual_cell(tmp_path):
    runs = " ".join(f"{start} 1" for start in range(1, 40_000, 2))
    files = {
        "a.png": encoded(np.zeros((200, 200), np.uint8)),
        "train.csv": f"id,rle by column\na,{runs}",
    }
    assert opened(tmp_path, files)["train"].class_pixels().tolist() == [20_000, 20_000]


def test_classes_that_differ_in_case_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="Cat, cat differ only in case"):
        opened(tmp_path, IMAGES | {"train.csv": "id,class,rle by row\na,cat,1 2\nb,Cat,1 2"})


def test_kaggle_images_need_a_row_where_empty_ones_have_one(tmp_path):
    with pytest.raises(DataError, match="c.jpg: has no mask"):
        opened(tmp_path, IMAGES | SETS["kaggle"] | {"images/c.jpg": None})


ROUNDS = 50
ODD = ["-1", "0", "1e308", "NaN", "99999999999", "9" * 30, "null", "[]", "{}", '""', "[[1]]", "o"]


def mangled(text, rng):
    """Cut the text, change a letter, or put an odd value for a number, a string or a list."""
    place, how = rng.randrange(len(text)), rng.randrange(8)
    if how == 0:
        return text[:place] + text[place + rng.choice([1, 9, len(text)]) :]
    if how == 1:
        return text[:place] + chr(rng.randrange(256)) + text[place + 1 :]
    tokens = r"[\d.]+" if how < 5 else r'"[^",:]*"(?!:)|\[[^][]*\]|\{[^{}]*\}|\w+$'
    start, end = rng.choice([own.span() for own in re.finditer(tokens, text)] or [(0, 0)])
    return text[:start] + rng.choice(ODD) + text[end:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SETS)
def test_damaged_files_give_only_data_errors(tmp_path, name):
    rng, refused = random.Random(0), 0
    write(tmp_path, IMAGES | SETS[name])
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            file, content = rng.choice(
                [own for own in SETS[name].items() if own[1] and "sample" not in own[0]]
            )
            text = content if isinstance(content, str) else json.dumps(content)
            write(tmp_path, SETS[name] | {file: mangled(text, rng)})
            try:
                for split in discover(tmp_path, DataOptions()).splits.values():
                    assert all(pair.mask_source.read().values.shape == SIZE for pair in split.pairs)
            except DataError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert refused > ROUNDS / 6
