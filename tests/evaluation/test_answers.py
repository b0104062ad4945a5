"""Objects found, missed and invented, and the choice of a verdict rule."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import fastai_ext as fx
from fastai_ext.evaluation.tuning import with_verdicts
from fastai_ext.evaluation.verdicts import ImageScores, rate_interval
from tests.inference.test_objects import colour_predictor, picture


def pair(predicted, truth):
    return torch.from_numpy(picture(predicted)).permute(2, 0, 1), torch.from_numpy(truth)


def test_objects_are_matched_one_to_one_and_specks_are_learnt_to_be_noise():
    predicted, truth = np.zeros((2, 40, 60), np.int64)
    truth[:10, :10], predicted[2:12, :10] = 1, 1  # found
    truth[:4, 20:25], predicted[:4, 20:25] = 1, 2  # missed, and invented as another class
    truth[20:25, :10], truth[26:30, :10], predicted[20:30, :10] = 2, 2, 2  # two, seen as one
    truth[30:, 40:], predicted[33:36, 43:46] = 255, 1  # nobody knows
    predicted[15, 50:52] = 1  # a speck
    scores = fx.evaluate(colour_predictor(), [pair(predicted, truth)])

    def counts(scores, key):
        rows = scores.as_dict()["objects"][key]
        return [(row["found"], row["missed"], row["invented"]) for row in rows]

    assert counts(scores, "per_class") == [(1, 1, 1), (1, 1, 1)]
    assert counts(scores, "per_size") == [(0, 0, 1), (1, 2, 1), (1, 0, 0)]
    tuned = scores.with_best_min_area()
    assert 20 < tuned.card.min_area <= 50
    assert counts(tuned, "per_class") == [(1, 1, 0), (1, 1, 0)]

    predicted[38, :2] = truth[38, :2] = 1  # an object as small as the speck
    scores = fx.evaluate(colour_predictor(), [pair(predicted, truth)])
    assert scores.with_best_min_area().card.min_area == 0


def test_classes_that_fill_the_image_are_no_objects():
    labels = 1 - np.eye(8, dtype=np.int64)
    assert fx.evaluate(colour_predictor(), [pair(labels, labels)]).as_dict()["objects"] is None


@pytest.mark.parametrize("rate", [0, 0.05, 0.29, 0.9])
def test_no_threshold_rejects_fewer_sound_images_or_then_misses_fewer(rate):
    is_faulty = np.arange(150) < 100
    scores = ((np.random.randint(40, size=150) + 15 * is_faulty) / 55).astype(np.float32)

    def errors(threshold):
        return (scores[~is_faulty] >= threshold).sum(), (scores[is_faulty] < threshold).sum()

    best = min(it for it in map(errors, scores) if it[1] <= round(100 * rate))
    chosen = ImageScores(scores, is_faulty, ~is_faulty, np.arange(150)).threshold_for(rate)
    assert errors(chosen) == best


@pytest.mark.parametrize("wrong", [0, 3, 20])
def test_relatives_count_as_one_in_an_interval(wrong):
    groups = np.arange(20).repeat(6)
    assert rate_interval(groups < wrong, groups) == pytest.approx(
        binomtest(wrong, 20).proportion_ci()
    )


def marked(strength, label):
    image, mask = pair(np.zeros((8, 8), np.int64), np.zeros((8, 8), np.int64))
    image[:, strength % 8, strength % 7], mask[2, 2] = torch.tensor([128, strength, 0]), label
    return image, mask


def test_a_rule_is_marked_on_its_own_images_and_the_report_shows_its_miss(tmp_path):
    pairs = [*(marked(n, 1) for n in (60, 150, 171, 200)), *(marked(n, 0) for n in (81, 100, 180))]
    with pytest.warns(UserWarning, match="would take 11 unrelated"):  # 0.75 ** 11 < 0.05
        predictor = with_verdicts(colour_predictor(), pairs, max_miss_rate=0.25)
    assert [predictor.verdict(image).reject for image, _ in pairs] == [0, 1, 1, 1, 0, 0, 1]
    scores = fx.evaluate(predictor, pairs)
    rates = scores.as_dict()["verdicts"]
    assert (rates["miss_rate"], rates["false_reject_rate"], rates["chosen_on"]) == (1 / 4, 1 / 3, 7)
    page = scores.report(tmp_path / "a.html").read_text()
    assert "false rejects against misses" in page
    assert "image 0 (score" in page.partition("were missed (1 of 1)")[2]

    others = [(torch.randint(256, (3, 8, 8), dtype=torch.uint8), pairs[0][1])]
    rates = fx.evaluate(predictor, others).as_dict()["verdicts"]
    assert (rates["chosen_on"], rates["false_reject_rate"]) == (0, None)
    with pytest.raises(fx.InputError, match="is sound"):
        with_verdicts(predictor, others, max_miss_rate=0.25)
