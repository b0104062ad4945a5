"""Masks, images, names and options, on data sets that are written as people save them."""

import struct
import zlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.data import pair
from tests.data import cases
from tests.data.cases import Case, encode, make_samples, with_palette, write_case
from tests.learners import contents

BASE = make_samples()
VOIDED = cases.edit_labels(BASE, cases.void_edges)
TWO_CLASSES = cases.two_class_case("two classes")


def assert_reads_the_truth(dataset, case):
    assert len(dataset.classes) == case.n_classes
    for split in cases.SPLIT_SIZES:
        truth = [sample.labels.tobytes() for sample in case.samples if sample.split == split]
        read = []
        for image, mask in dataset[split]:
            labels = np.where(mask == dataset.ignore_index, cases.VOID, mask).astype(np.uint8)
            picture = image.permute(1, 2, 0).numpy() * (1 if image.dtype == torch.uint8 else 255)
            assert cases.matching_fraction(picture, labels) > 0.97
            read.append(labels.tobytes())
        assert sorted(read) == sorted(truth)
        assert fx.class_pixels(dataset[split], 0).tolist() == case.expected()["class_pixels"][split]


def masks_as(name, mask_bytes, samples=BASE, suffix=".png", **options):
    return Case(name, samples, mask_bytes=mask_bytes, mask_name=cases.named(suffix), **options)


def deep_colour(sample):
    return cv2.imencode(".png", sample.picture[..., ::-1].astype(np.uint16) * 257)[1].tobytes()


def shuffled_palette(sample):
    order = np.roll(range(4), sample.index)
    indices = np.argsort(order)[sample.labels].astype(np.uint8)
    return encode(with_palette(indices, cases.MASK_COLOURS[order]))


def cut_out(ink, paper=None, dtype=np.uint8):
    """Draw the object on a transparent layer, which has the colour `paper` or that of the ink."""

    def mask_bytes(sample):
        layer = np.array([[*(paper or ink), 0], [*ink, 255]], dtype)[sample.labels]
        return cv2.imencode(".png", layer[..., [2, 1, 0, 3]] * (np.iinfo(dtype).max // 255))[
            1
        ].tobytes()

    return mask_bytes


def one_class_layer(sample):
    colours = np.full((*sample.labels.shape, 3), cases.MASK_COLOURS[sample.labels.max()])
    return encode(np.dstack([colours, (sample.labels > 0) * np.uint8(255)]))


def ones_or(other):
    return lambda sample: encode(sample.labels if sample.index % 2 else other(sample.labels))


ONE_CLASS_EACH = make_samples(relabel=lambda index, labels: labels * (labels == 1 + index % 3))
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


MORE_CASES = [
    masks_as("grey GIF", lambda sample: encode(sample.labels, "GIF"), VOIDED, ".gif"),
    masks_as(
        "float TIFF", lambda sample: encode(sample.labels.astype(np.float32), "TIFF"), suffix=".TIF"
    ),
    masks_as(
        "grey and alpha", lambda sample: encode(np.dstack([sample.labels, sample.labels * 0 + 255]))
    ),
    masks_as("optimised palettes", shuffled_palette, class_file=cases.class_dict()),
    masks_as("the image's extension kept", cases.id_mask, suffix=".png.png"),
    masks_as("a dotted suffix", cases.id_mask, suffix=".gt-fine.png"),
    replace(TWO_CLASSES, name="a white cut-out", mask_bytes=cut_out(WHITE)),
    replace(TWO_CLASSES, name="a red cut-out", mask_bytes=cut_out((200, 0, 0))),
    replace(TWO_CLASSES, name="black on clear white", mask_bytes=cut_out(BLACK, WHITE)),
    replace(TWO_CLASSES, name="a deep cut-out", mask_bytes=cut_out(WHITE, dtype=np.uint16)),
    replace(TWO_CLASSES, name="1-bit among ids", mask_bytes=ones_or(lambda labels: labels > 0)),
    replace(TWO_CLASSES, name="only the object's name", class_file=cases.classes_txt(["object"])),
    masks_as("one-class layers", one_class_layer, ONE_CLASS_EACH, class_file=cases.class_dict()),
    masks_as(
        "lossless WebP", lambda sample: encode(sample.labels, "WEBP", lossless=True), suffix=".webp"
    ),
    masks_as(
        "lossy WebP",
        lambda sample: encode(sample.labels, "WEBP"),
        suffix=".webp",
        refusal=["smears"],
    ),
    masks_as(
        "palettes cut to the colours in use",
        lambda sample: encode(with_palette(sample.labels, cases.MASK_COLOURS), "GIF"),
        ONE_CLASS_EACH,
        ".gif",
        refusal=["class_dict.csv"],
    ),
    Case("16-bit colour", BASE, image_bytes=deep_colour),
    Case(
        "two suffixes", BASE, image_name=cases.named("_sat.png"), mask_name=cases.named("_mask.png")
    ),
    *(
        Case(
            f"EXIF orientation {turn}",
            BASE,
            image_bytes=lambda sample, turn=turn: cases.exif_jpeg(sample.picture, turn),
        )
        for turn in (3, 8)
    ),
    masks_as("optimised palettes, no table", shuffled_palette, refusal=["class_dict.csv"]),
]


@pytest.mark.filterwarnings("ignore:.*have no image")
@pytest.mark.parametrize("case", [*cases.all_cases(), *MORE_CASES], ids=lambda case: case.name)
def test_a_data_set_is_read_rightly_or_refused_by_name(tmp_path, case):
    before = contents(write_case(case, tmp_path))
    if case.refusal:
        with pytest.raises(fx.DataError) as refusal:
            fx.open_dataset(tmp_path)
        assert all(word in str(refusal.value) for word in case.refusal)
    else:
        assert_reads_the_truth(fx.open_dataset(tmp_path), case)
    assert contents(tmp_path) == before


def void_as(value, shift=0):
    return lambda sample: encode(
        np.where(sample.labels == 255, value, sample.labels + shift).astype(np.uint8)
    )


REMEDIES = [
    (masks_as("void is 9", void_as(9), VOIDED), {"ignore_index": 9}),
    (
        replace(TWO_CLASSES, mask_bytes=ones_or(lambda labels: labels * 255)),
        {"label_map": {255: 1}},
    ),
    (masks_as("ids from 1", void_as(0, shift=1), VOIDED), {"first_label": 1}),
    (
        masks_as("spread levels", lambda sample: encode(sample.labels * 85)),
        {"label_map": {0: 0, 85: 1, 170: 2, 255: 3}},
    ),
    (
        replace(
            TWO_CLASSES, mask_bytes=lambda sample: encode(sample.labels * 255, "JPEG", quality=95)
        ),
        {"threshold": 128},
    ),
    (
        masks_as(
            "two masks each",
            cases.id_mask,
            suffix="_ids.png",
            extra_files=[(f"masks/{sample.split}/{sample.stem}_edges.png", b"") for sample in BASE],
        ),
        {"mask_suffix": "_ids"},
    ),
    (
        Case("a lone image", BASE, extra_files=[("images/val/x.png", cases.png_picture(BASE[0]))]),
        {"skip_unpaired": True},
    ),
]


@pytest.mark.parametrize(
    ("case", "option"), REMEDIES, ids=[next(iter(option)) for _, option in REMEDIES]
)
def test_the_remedy_that_a_refusal_names_works(tmp_path, case, option):
    with pytest.raises(fx.DataError, match=next(iter(option))):
        fx.open_dataset(write_case(case, tmp_path))
    assert_reads_the_truth(fx.open_dataset(tmp_path, **option), case)


def test_the_threshold_gives_white_to_the_class_that_the_table_does(tmp_path):
    inverted = replace(
        TWO_CLASSES,
        mask_bytes=lambda sample: encode(255 - sample.labels * 255, "JPEG", quality=95),
        class_file=("class_dict.csv", b"name,r,g,b\nbackground,255,255,255\nobject,0,0,0"),
    )
    assert_reads_the_truth(fx.open_dataset(write_case(inverted, tmp_path), threshold=128), inverted)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (MORE_CASES[3], {"label_map": {2: 1}}, "label_map .* by their colours"),
        (MORE_CASES[3], {"ignore_index": 0}, "ignore_index .* Void"),
        (TWO_CLASSES, {"threshold": 128, "first_label": 1}, "first_label .* threshold"),
        (TWO_CLASSES, {"threshold": 128}, "has the id 1, which threshold=128 would erase"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, case, options, message):
    with pytest.raises(fx.InputError, match=message):
        fx.open_dataset(write_case(case, tmp_path), **options)


@pytest.mark.parametrize(("label_map", "count"), [({3: 255}, 3), ({0: None}, 4), ({3: 5}, 6)])
def test_classes_are_inferred_after_the_label_map(tmp_path, label_map, count):
    write_case(Case("", BASE, missing_files=["classes.txt"]), tmp_path)
    with pytest.warns(UserWarning, match="inferred"):
        assert len(fx.open_dataset(tmp_path, label_map=label_map).classes) == count


def test_one_error_lists_the_faults_of_every_kind(tmp_path):
    write_case(Case("", BASE, missing_files=["masks/train/img_000.png"]), tmp_path)
    (tmp_path / "images/train/img_001.png").write_text("text")
    (tmp_path / "masks/val/img_007.png").write_bytes(encode(BASE[7].labels + 4))
    with pytest.raises(fx.DataError) as refusal:
        fx.open_dataset(tmp_path)
    assert [fault.file[-7:-4] for fault in refusal.value.faults] == ["000", "001", "007"]
    assert all(part in str(refusal.value) for fault in refusal.value.faults for part in fault)


def test_what_255_means_is_reported(tmp_path):
    binary = replace(TWO_CLASSES, mask_bytes=cases.black_white_mask)
    assert "255 is 'object'" in repr(fx.open_dataset(write_case(binary, tmp_path / "a")))
    voided = write_case(Case("", VOIDED), tmp_path / "b")
    assert "255 are unlabelled" in repr(fx.open_dataset(voided))


def test_more_than_255_classes_keep_their_ids(tmp_path):
    ids = np.array([0, 255, 256, 299], np.uint16)
    names = cases.classes_txt([f"thing {index}" for index in range(300)])
    case = masks_as("", lambda sample: encode(ids[sample.labels]), class_file=names)
    dataset = fx.open_dataset(write_case(case, tmp_path))
    np.testing.assert_array_equal(dataset["train"][0][1], ids[BASE[0].labels])
    crops = fx.segmentation_bunch(dataset, bs=6, num_workers=0).one_batch()[1]
    assert set(crops.unique().tolist()) - {dataset.ignore_index} == set(ids.tolist())


def test_missing_classes_are_inferred_and_lone_masks_named(tmp_path):
    lone = [("masks/val/lone.png", cases.id_mask(BASE[0]))]
    case = Case("", VOIDED, extra_files=lone, missing_files=["classes.txt"])
    with pytest.warns(UserWarning, match="4 classes were inferred|lone.png") as caught:
        assert_reads_the_truth(fx.open_dataset(write_case(case, tmp_path)), case)
    assert len(caught) == 2


def test_a_held_out_split_stays_put_as_files_are_added(tmp_path):
    def held_out(count, **options):
        for kind, content in (("images", cases.png_picture), ("masks", cases.id_mask)):
            (tmp_path / kind).mkdir(exist_ok=True)
            for index in range(count):
                (tmp_path / kind / f"{index}.png").write_bytes(content(BASE[0]))
        dataset = fx.open_dataset(tmp_path, classes=cases.FOUR_CLASSES, **options)
        assert len(dataset["train"]) + len(dataset["val"]) == count
        return {int(pair.name) for pair in dataset["val"].pairs}

    few, many = held_out(30), held_out(100)
    assert few == many & set(range(30))
    assert 10 <= len(many) <= 30
    assert many != held_out(100, seed=1)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    content = bytearray(cases.png_picture(BASE[0]))
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    limit = Image.MAX_IMAGE_PIXELS
    (write_case(Case("", BASE), tmp_path) / "images/val/img_007.png").write_bytes(content)
    with pytest.raises(fx.DataError, match="img_007.png: is 30000x30000, over the limit"):
        fx.open_dataset(tmp_path)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_only_changed_files_are_scanned_again(tmp_path, monkeypatch):
    opened = fx.open_dataset(write_case(Case("", BASE), tmp_path))
    decoded, read = [], pair.read_image
    monkeypatch.setattr(pair, "read_image", lambda path: decoded.append(path.stem) or read(path))
    (tmp_path / "masks/val/img_006.png").write_bytes(encode(BASE[6].labels + 4))
    with pytest.raises(fx.DataError, match="img_006"):
        fx.open_dataset(tmp_path)
    assert decoded == ["img_006"]
    with pytest.raises(fx.DataError, match="changed after it was checked"):
        opened["val"][0]
