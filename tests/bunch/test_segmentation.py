import albumentations
import matplotlib.pyplot as plt
import pytest
import torch
from fastai.basic_data import DatasetType
from fastai.basic_train import Learner, load_learner
from fastai.vision import open_image
from torchvision.transforms import v2

import fastai_ext as fx
from tests.data.cases import Case, make_samples, write_case

TRANSFORMS = {
    "none": None,
    "albumentations": albumentations.Compose(
        [albumentations.RandomCrop(40, 40), albumentations.GaussNoise(p=1)]
    ),
    "torchvision": v2.Compose([v2.RandomCrop(40), v2.ColorJitter(0.5)]),
}


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_batches_follow_from_seed_and_epoch_whatever_the_workers_and_the_cache(scenes, transform):
    def two_epochs(**options):
        data = fx.segmentation_bunch(
            fx.open_dataset(scenes), bs=4, transform=TRANSFORMS[transform], **options
        )
        return [batch for _ in range(2) for batch in data.train_dl]

    alone = two_epochs(seed=1, num_workers=0)
    torch.testing.assert_close(alone, two_epochs(seed=1, num_workers=2, cache_mb=1), atol=0, rtol=0)
    assert not torch.equal(alone[0][0], alone[2][0])
    assert not torch.equal(alone[0][0], two_epochs(seed=2, num_workers=0)[0][0])


def test_a_transform_works_in_the_models_pixels(scenes):
    still = fx.Augmentation(crop=(24, 32), scale=(1, 1), flip=0)
    options = {"bs": 8, "size": 24, "augmentation": still, "num_workers": 0, "seed": 0}
    plain, resized = (
        fx.segmentation_bunch(fx.open_dataset(scenes), transform=transform, **options).one_batch()[
            1
        ]
        for transform in (None, v2.Resize((24, 32)))
    )
    assert (plain == resized).float().mean() > 0.9


def test_your_own_pairs_are_named_and_checked():
    pairs = [(torch.zeros(3, 8, 8), torch.zeros(8, 8, dtype=torch.long))]
    data = fx.segmentation_bunch(fx.SegmentationData({"train": pairs, "valid": pairs}, ["a"]), bs=1)
    assert len(data.valid_ds) == 1
    with_axis = [(image, mask[None]) for image, mask in pairs]
    with pytest.raises(fx.InputError, match=r"Pair 0 .* \(1, 8, 8\)"):
        fx.segmentation_bunch(fx.SegmentationData({"train": with_axis}, ["a"]), bs=1)


def test_a_transform_that_normalises_is_refused(scenes):
    transform = albumentations.Compose([albumentations.Normalize()])
    data = fx.segmentation_bunch(fx.open_dataset(scenes), transform=transform, num_workers=0)
    with pytest.raises(fx.InputError, match="normalisation comes later"):
        data.one_batch()


def test_orientations_are_grouped_and_validation_keeps_whole_masks(tmp_path):
    root = write_case(Case("mixed", make_samples(sizes=[(48, 64), (64, 48)])), tmp_path)
    crops = fx.Augmentation(crop=(16, 24))
    data = fx.segmentation_bunch(
        fx.open_dataset(root),
        bs=2,
        size=24,
        augmentation=crops,
        group_by_orientation=True,
        num_workers=0,
    )
    data.batch_size = 3
    assert sorted(x.shape[2:] for x, _ in data.train_dl) == [(16, 24), (24, 16)]
    assert [(x.shape, y.shape) for x, y in data.valid_dl][:2] == [
        ((1, 3, 24, 32), (1, 1, 48, 64)),
        ((1, 3, 32, 24), (1, 1, 64, 48)),
    ]
    assert next(iter(data.train_dl.dl))[0].dtype == torch.uint8  # until it is on its device


def test_fastai_trains_shows_predicts_and_exports(tmp_path, scenes):
    dataset, path = fx.open_dataset(scenes), scenes / "images" / "val" / "scene_008.png"
    data = fx.segmentation_bunch(dataset, bs=4, size=24, num_workers=0, path=tmp_path)
    learn = Learner(data, torch.nn.Conv2d(3, data.c, 1))
    learn.fit(1)
    for show in (data.show_batch, learn.show_results):
        show(rows=1, ds_type=DatasetType.Valid)
        assert [shown.get_array().shape for shown in plt.gcf().axes[0].images] == [
            (24, 32, 3),
            (24, 32),
        ]
    probabilities = learn.predict(open_image(path))[2]
    torch.testing.assert_close(probabilities, learn.get_preds()[0][0], atol=0.01, rtol=0)
    torch.testing.assert_close(probabilities.sum(0), torch.ones(24, 32))
    learn.export()
    loaded = load_learner(tmp_path, test=[path], num_workers=0)
    assert loaded.data.classes == dataset.classes
    assert torch.equal(loaded.predict(open_image(path))[2], probabilities)
    assert torch.equal(loaded.get_preds(DatasetType.Test)[0][0], probabilities)
