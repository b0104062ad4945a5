import pytest
import torch
from PIL import Image

import fastai_ext as fx
from fastai_ext.base.files import claim, write_csv
from fastai_ext.data.splits import CustomSplit
from fastai_ext.errors import InputError
from fastai_ext.report.score_files import evaluate, score_files, write_run_report
from tests.report.test_plots import HISTORY


def test_a_table_of_scores_is_ours_until_a_column_is_added(tmp_path):
    header = ["image", "miou", "pixel_acc", "mean_dice", "mean_boundary_f1", "iou/é", 'iou/"a", b']
    write_csv(tmp_path / "image_scores.csv", [header], bom=True)
    claim(score_files(tmp_path))
    write_csv(tmp_path / "image_scores.csv", [[*header, "notes"]])
    with pytest.raises(InputError, match="is there already"):
        claim(score_files(tmp_path))


def test_a_runs_report_has_its_table_its_picture_and_its_page(tmp_path):
    red = torch.eye(3)[0].view(3, 1, 1).expand(3, 2, 2)
    pairs = CustomSplit([(red, torch.tensor([[0, 0], [0, 1]]))], 3, 255)
    predictor = fx.Predictor(torch.nn.Identity(), "rgb")
    evaluation = evaluate(predictor, pairs)
    dataset = fx.SegmentationData({"val": pairs}, list("rgb"))
    write_run_report(tmp_path, "", evaluation, dataset, history=HISTORY, best_epoch=1)
    header, first, *_ = (tmp_path / "class_scores.csv").read_text().splitlines()
    assert header == "id,name,pixels,iou,dice,precision,recall,boundary_f1"
    assert first.startswith("0,r,3,0.75,")
    assert Image.open(tmp_path / "predictions.png").format == "PNG"
    assert "<b>1</b>best of epochs 0 to 1" in (tmp_path / "report.html").read_text()
