"""The polygons that `predict` writes to be corrected, as LabelMe's files and as COCO's."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from scipy import ndimage

import fastai_ext as fx
from fastai_ext.data.predicted import is_unchanged_prediction
from fastai_ext.inference.batch import predict_files
from fastai_ext.inference.drafts import encode_labelme
from fastai_ext.inference.outputs import plan_outputs
from tests.learners import contents

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' decode
CLASSES = ["background", "=road", "café"]
FILE = "instances_default.json"


def draft(folder, masks, kind="coco", classes=CLASSES, out="drafts", photos="photos"):
    """Predict pictures whose brightest band is the class."""
    for name, mask in masks.items():
        (path := folder / photos / name).parent.mkdir(parents=True, exist_ok=True)
        grain = np.random.default_rng([*name.encode()]).integers(100, size=(*mask.shape, 3))
        Image.fromarray(np.uint8(150 * np.eye(3)[mask.astype(int)] + grain)).save(path)
    plan = plan_outputs([folder / photos], folder / out, 3, **{kind: True})
    assert [*predict_files(fx.Predictor(torch.nn.Identity(), classes), plan)] == []
    return folder / out


def drawn(out, kind):
    """Return the label, points and pixels of each shape of a.png, as the format's tools fill it."""
    if kind == "coco":
        coco = COCO(out / FILE)
        return [
            (coco.cats[it["category_id"]]["name"], len(it["segmentation"][0]) // 2, pixels > 0)
            for it in coco.anns.values()
            for pixels in [coco.annToMask(it)]
        ]
    content, shapes = json.loads((out / "a.json").read_text()), []
    for shape in content["shapes"]:
        canvas = Image.new("L", (content["imageWidth"], content["imageHeight"]))
        ImageDraw.Draw(canvas).polygon([*map(tuple, shape["points"])], fill=1, outline=1)
        shapes.append((shape["label"], len(shape["points"]), np.array(canvas) > 0))
    return shapes


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def scenes(count):
    y, x = np.indices((24, 32))
    blob = (np.hypot(y - 12, x - 9 - n) < 8 for n in range(count))
    return {f"{n}.png": np.where(y < 2, 2, disc) for n, disc in enumerate(blob)}


def unchanged_in(root):
    pairs = fx.open_dataset(root, val_share=0)["train"].pairs
    return {pair.image.stem for pair in pairs if is_unchanged_prediction(pair)}


@pytest.mark.parametrize("kind", ["coco", "polygons"])
def test_every_region_is_one_true_polygon_however_thin_small_or_full_of_holes(tmp_path, kind):
    y, x = np.indices((90, 160))
    radius = np.hypot(y - 30, x - 30)
    mask = 1 * ((radius < 26) & (radius > 25)) + 2 * (radius < 23)
    mask[(y == x - 65) | ((y == 0) & (x > 100)) | ((y == 89) & (x == 0))] = 1
    mask[60:, 10:70] = np.random.default_rng(0).choice(3, (30, 60), p=[0.1, 0.7, 0.2])
    shapes = drawn(draft(tmp_path, {"a.png": mask}, kind), kind)
    for label in (1, 2):
        ids, count = ndimage.label(mask == label, np.ones((3, 3)))
        own = [pixels for name, _, pixels in shapes if name == CLASSES[label]]
        assert len(own) == count
        assert all(max(iou(ids == n + 1, it) for it in own) > 0.9 for n in range(count))


@pytest.mark.parametrize("kind", ["coco", "polygons"])
def test_plain_shapes_have_few_points_and_keep_their_holes(tmp_path, kind):
    y, x = np.indices((200, 300))
    mask = 1 * (np.hypot(y - 100, x - 100) < 90) - (np.hypot(y - 100, x - 100) < 30)
    mask[50, 100], mask[:40, 250:] = 0, 2
    (_, points, ring), (_, corners, box) = drawn(draft(tmp_path, {"a.png": mask}, kind), kind)
    assert points < 70
    assert not ring[80:120, 80:120].any()
    assert not ring[50, 100]
    assert corners == 4
    np.testing.assert_array_equal(box, mask == 2)


def test_classes_that_overlap_are_outlined_apart(tmp_path):
    mask = np.zeros((2, 20, 30), np.uint8)
    mask[0, :15, :20], mask[1, 5:, 10:], mask[:, :, 29] = 1, 1, 255
    file = tmp_path / "a.json"
    file.write_bytes(encode_labelme(mask, ["bg", "b"], tmp_path / "a.png", file))
    shapes = drawn(tmp_path, "polygons")
    assert [label for label, *_ in shapes] == ["bg", "b"]
    np.testing.assert_array_equal([pixels for *_, pixels in shapes], mask == 1)


@pytest.mark.parametrize("kind", ["coco", "polygons"])
@pytest.mark.parametrize("classes", [CLASSES, ["sky", "road", "car"], ["crack", "BG", "moss"]])
def test_drafts_read_back_with_the_models_classes(tmp_path, kind, classes, recwarn):
    blocks = np.arange(108).reshape(9, 12) // 36
    masks = {"day/a.png": blocks, "night/a.png": 2 * (blocks > 0)}  # the second has no BG
    dataset = fx.open_dataset(draft(tmp_path, masks, kind, classes), val_share=0)
    assert dataset.classes == classes
    assert not [it for it in recwarn if "have no pixel in their mask" in str(it.message)]
    for place, (name, mask) in enumerate(masks.items()):
        assert dataset["train"].pairs[place].image == tmp_path / "photos" / name
        np.testing.assert_array_equal(dataset["train"][place][1], mask)


@pytest.mark.parametrize("way", ["in place", "exported over it", "exported with its images"])
def test_only_corrected_coco_drafts_are_validated_on(tmp_path, way):
    out = draft(tmp_path, scenes(6) | {"empty.png": np.zeros((24, 32))})
    content = json.loads((out / FILE).read_text())
    first = {it["image_id"]: it for it in content["annotations"][::-1]}
    first[1]["segmentation"][0][-1] += 1
    first[2]["category_id"] = 2
    content["annotations"].remove(first[3])
    if way != "in place":  # an editor keeps the labels and the points, as float32 and in any order
        content["info"] = {}
        content["annotations"].reverse()
        for annotation in content["annotations"]:
            annotation["segmentation"] = np.float32(annotation["segmentation"]).tolist()
    if way == "exported with its images":
        out = shutil.copytree(tmp_path / "photos", tmp_path / "export/images").parent
    (out / FILE).write_text(json.dumps(content))
    assert unchanged_in(out) == {"3", "4", "5", "empty"}
    val = {pair.image.stem for pair in fx.open_dataset(out, val_share=0.5)["val"].pairs}
    assert set() < val <= {"0", "1", "2"}


def test_corrections_count_for_more_than_the_masks_beside_them_and_are_kept(tmp_path):
    out = draft(tmp_path, masks := scenes(2), out="masks", photos="images")
    content = json.loads((out / FILE).read_text())
    content["annotations"][0]["category_id"] = 2
    (out / FILE).write_text(json.dumps(content))
    assert fx.open_dataset(tmp_path, val_share=0)["train"][0][1][12, 9] == 2
    before = contents(out)
    with pytest.raises(fx.InputError, match="json is there already, and was edited"):
        draft(tmp_path, masks, out="masks", photos="images")
    assert contents(out) == before


def test_a_later_prediction_joins_the_unchanged_coco_file(tmp_path):
    first, second = ({name: mask} for name, mask in scenes(2).items())
    draft(tmp_path, first, photos="monday")
    draft(tmp_path, second, photos="tuesday")
    out = draft(tmp_path, first, photos="monday")
    assert unchanged_in(out) == {"0", "1"}
    assert len(COCO(out / FILE).anns) == 4
    before = contents(out)
    with pytest.raises(fx.InputError, match="a model of other classes"):
        draft(tmp_path, first, photos="monday", classes=[*"xyz"])
    assert contents(out) == before
