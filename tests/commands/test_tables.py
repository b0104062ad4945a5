from fastai_ext.commands.evaluate import score_table


def test_class_names_that_look_like_numbers_stay_text():
    scores = {"images": 3, "miou": 0.5, "miou_interval": [0.4, 0.6], "pixel_acc": 1, "mean_acc": 0}
    scores |= {"mean_dice": 0.5, "mean_boundary_f1": None, "boundary_tolerance": 2.0, "caveats": []}
    scores |= dict.fromkeys(["object", "threshold", "best_threshold", "objects", "verdicts"])
    keys = "name", "iou", "dice", "precision", "recall", "boundary_f1"
    rows = ("1e3", 1.0, 1.0, 0.5, 0.05, 0.25), ("007", 0.0, 0.0, None, 0.0, None)
    scores["per_class"] = [dict(zip(keys, row, strict=True)) for row in rows]
    assert score_table(scores).splitlines() == [
        "class    IoU   Dice  precision  recall  boundary F1",
        "1e3    100.0  100.0       50.0     5.0         25.0",
        "007      0.0    0.0          -     0.0            -",
        "",
        "mIoU 50.0 (95% interval 40.0 to 60.0, over 3 images)",
        "pixel accuracy 100.0, mean accuracy 0.0",
        "mean Dice 50.0, mean boundary F1 - (within 2 px)",
    ]
