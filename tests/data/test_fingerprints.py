import cv2
import numpy as np
import pytest

from fastai_ext.data.fingerprints import fingerprint, is_among
from fastai_ext.data.relatives import signature
from fastai_ext.data.synthetic import draw_scene
from tests.data.test_relatives import VARIANTS, captioned, noisy, texture


def prints(images):
    return [fingerprint(signature(image)) for image in images]


def test_the_definition_is_the_one_that_runs_and_exports_have_stored():
    y, x, band = np.mgrid[:1100, :90, :3]
    image = ((y // 7) ** 2 * (band + 1) + x**3 // 5 + x * y // 11) % 256
    images = [
        image.astype(np.uint8),
        image[..., :2].astype(np.float32),
        np.ones((9, 9, 1), np.uint8),
    ]
    assert [it.hex() for it in prints(images)] == [
        "621c8cebff114ad6ec704bed08a3d9a4",
        "629c86ebcf124adec5704fe13b83d826",
        "2dde40a4e7d91536d72967931dadcc9b",
    ]


@pytest.mark.parametrize("kind", ["copy", "resized", "enlarged", "mirrored", "relit"])
def test_a_variant_of_a_seen_image_is_known_and_no_other(kind):
    images = [texture(seed) for seed in range(6)]
    found = is_among(prints(map(VARIANTS[kind], images)), prints(images[:3]))
    assert found == [True] * 3 + [False] * 3


def test_an_image_is_known_however_it_is_mirrored_turned_or_stored():
    image = texture(0)
    views = [np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4)]
    assert all(is_among(prints([*views, image / np.float32(65535)]), prints([image])))


def on_a_fixed_background(seed):
    centre = 20 + 24 * (seed % 10), 20 + 36 * (seed // 10)
    return noisy(cv2.circle(texture(0), centre, 14, (255, 0, 0), -1), seed)


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: draw_scene(seed).photo,
        captioned,
        on_a_fixed_background,
        lambda seed: np.full((32, 32, 3), seed, np.uint8),
        lambda seed: noisy(np.zeros((32, 32, 3)), seed) // 8,
        lambda seed: texture(seed, 2, 2),
    ],
)
def test_look_alikes_and_blank_images_match_only_themselves(draw):
    found = prints(map(draw, range(50)))
    assert is_among(found, found[:40]) == [True] * 40 + [False] * 10


def test_near_matches_are_found_among_thousands():
    rng = np.random.default_rng(0)
    bits = rng.random((10_000, 128)) < 0.5
    changed = bits ^ rng.permuted(np.tile(np.arange(128) < 5, (10_000, 1)), axis=1)
    seen, candidates = ([row.tobytes() for row in np.packbits(it, 1)] for it in (bits, changed))
    assert is_among(candidates, seen[:5000]) == [True] * 5000 + [False] * 5000
    assert is_among(candidates[:1], []) == [False]
    assert is_among([], seen) == []
