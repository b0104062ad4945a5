import cv2
import numpy as np
import pytest

from fastai_ext.data.relatives import find_groups, signature
from fastai_ext.data.synthetic import draw_scene


def texture(seed, height=192, width=256):
    """Return a picture with detail at every scale, as a photo has."""
    rng = np.random.default_rng(seed)
    layers = (rng.random((height // n + 2, width // n + 2, 3), np.float32) for n in (3, 8, 24))
    total = sum(cv2.resize(it, (width, height), interpolation=cv2.INTER_CUBIC) for it in layers)
    return as_bytes(80 * total)


def as_bytes(image):
    return image.clip(0, 255).astype(np.uint8)


def noisy(image, seed=0):
    return as_bytes(image + np.random.default_rng(seed).normal(0, 5, image.shape))


def recompressed(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 1)


def with_a_hole(image):
    deep = np.dstack([image, image[..., :2]]) / np.float32(65535)
    deep[:20, :20], deep[-1] = np.nan, -3e38
    return deep


def groups_of(images, names=None):
    """Return the groups as sorted lists of indices. By default, the names give no hint."""
    names = names or [
        "".join(chr(97 + int(d)) for d in f"{n * 37 % 101}") for n in range(len(images))
    ]
    numbers = find_groups([signature(image) for image in images], names)
    return sorted([n for n, it in enumerate(numbers) if it == group] for group in set(numbers))


def alone(indices):
    return [[n] for n in indices]


VARIANTS = {
    "copy": lambda it: it,
    "resized": lambda it: recompressed(cv2.resize(it, (150, 150))),
    "enlarged": lambda it: cv2.resize(it, (1500, 1100)),
    "mirrored": lambda it: noisy(it[:, ::-1]),
    "turned": np.rot90,
    "relit": lambda it: as_bytes(255 * (it / 255) ** 0.6),
    "blurred": lambda it: cv2.GaussianBlur(it, (0, 0), 2),
    "rotated": lambda it: cv2.warpAffine(it, cv2.getRotationMatrix2D((128, 96), 10, 1), (256, 192)),
    "cropped": lambda it: it[30:, :-40],
    "deep, with no data": with_a_hole,
}


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_variant_joins_its_source_and_nothing_else(kind):
    images = [texture(seed) for seed in range(3)]
    assert groups_of([*images, *map(VARIANTS[kind], images)]) == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(("stride", "is_numbered"), [(64, False), (104, True)])
def test_overlapping_tiles_join_by_scene(stride, is_numbered):
    scenes = {"north": texture(0, 340, 340), "south": texture(1, 340, 340)}
    tiles = {
        f"{name}_{y}_{x}": recompressed(scene[y * stride :, x * stride :][:128, :128])
        for name, scene in scenes.items()
        for y, x in np.ndindex(3, 3)
    }
    found = groups_of([*tiles.values()], [*tiles] if is_numbered else None)
    assert found == [[*range(9)], [*range(9, 18)]]


def test_a_set_that_is_all_one_pan_is_one_group():
    scene = texture(0)
    assert groups_of([noisy(scene[:, 3 * n :][:, :180], n) for n in range(20)]) == [[*range(20)]]


def test_frames_that_share_only_their_layout_join_by_clip_if_they_are_named_in_order():
    frames = []
    for clip in range(2):
        view = cv2.resize(texture(clip, 30, 60), (256, 96), interpolation=cv2.INTER_CUBIC)
        frames += [
            as_bytes(view[:, 3 * n :][:, :96] + 0.4 * texture(100 * clip + n + 2, 96, 96) - 50)
            for n in range(12)
        ]
    assert groups_of(frames, [f"frame{n}" for n in range(24)]) == [[*range(12)], [*range(12, 24)]]
    assert len(groups_of(frames)) > 12


def captioned(seed):
    image = texture(seed)
    image[:30] = image[-30:] = 0
    for y in (22, 184):
        cv2.putText(image, "CAMERA 1  12:00", (5, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255,) * 3, 2)
    return image


def woven(seed):
    y, x = np.mgrid[:192, :256] + np.random.default_rng(seed).integers(20, size=(2, 1, 1))
    return noisy(128 + 40 * (np.sin(x * np.pi / 8) + np.sin(y * np.pi / 6))[..., None], seed)


def printed_part(seed):
    return as_bytes(0.6 * texture(1000) + 0.4 * texture(seed))


@pytest.mark.parametrize(
    ("draw", "count"),
    [(lambda seed: draw_scene(seed).photo, 40), (captioned, 8), (woven, 8), (printed_part, 24)],
)
def test_look_alikes_stay_apart_while_a_variant_is_still_found(draw, count):
    images = [draw(seed) for seed in range(count)]
    names = [f"patient{n // 4}_{n % 4}" for n in range(count)]
    found = groups_of([*images, images[0][:, ::-1]], [*names, "other"])
    assert found == [[0, count], *alone(range(1, count))]


@pytest.mark.parametrize(
    ("pattern", "is_hint"),
    [
        ("cat{source}_jpg.rf.{n:032x}", True),
        ("part{n}/cat{source}_jpg.rf.{n:032x}", True),
        ("cat{source}.JPG_aug{n}", True),
        ("scene{source}_x{n}_y0", True),
        ("slide{source} [x={n},y=512,w=512]", True),
        ("scene{source}/tile_row0_col{n}", True),
        ("img_00{source}{n}", False),
        ("patient{source}_{n}", False),
        ("kind{source}_jpg_{n}", False),
        ("kind{source}_x64x64_{n}", False),
        ("kind{source}_{n:032x}", False),
    ],
)
def test_names_join_unlike_images_only_if_they_name_a_source(pattern, is_hint):
    names = [pattern.format(source=source, n=n) for source in range(2) for n in range(3)]
    found = groups_of([texture(seed, 48, 48) for seed in range(6)], names)
    assert found == ([[0, 1, 2], [3, 4, 5]] if is_hint else alone(range(6)))


def test_a_source_name_that_too_many_files_share_is_no_hint():
    images = [np.full((1, 1, 3), level, np.uint8) for level in range(120)]
    assert len(groups_of(images, [f"image_jpg.rf.{n:032x}" for n in range(120)])) == 120


def test_group_numbers_ignore_the_order_of_the_images_and_the_folders_above_them():
    signatures = [signature(noisy(texture(n % 7, 64, 64), n)) for n in range(20)]
    names, order = [f"p{n}" for n in range(20)], np.random.default_rng(0).permutation(20)
    numbers = find_groups(signatures, names)
    assert numbers == [n % 7 for n in range(20)]
    moved = find_groups([signatures[n] for n in order], [f"/a_x1_y2/{names[n]}" for n in order])
    assert moved == [numbers[n] for n in order]


def test_images_without_detail_join_only_their_copies():
    images = [
        np.zeros((1, 1, 3), np.uint8),
        np.full((40, 40, 3), 10, np.uint8),
        np.full((40, 40, 3), 11, np.uint8),
        np.full((30, 30, 4), np.nan, np.float32),
        texture(0, 2, 3000),
    ]
    assert groups_of(images * 2) == [[n, n + 5] for n in range(5)]
    assert find_groups([], []) == []
