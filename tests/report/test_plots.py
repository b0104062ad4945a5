import numpy as np

import fastai_ext as fx

HISTORY = [
    {"epoch": 0, "train_loss": 2.0, "miou": None, "data_time_s": 1.0, "time": 4.0},
    {"epoch": 1, "train_loss": 1.0, "miou": 0.5, "data_time_s": 1.0, "time": 4.0},
]


def test_the_plots_show_their_numbers():
    [loss, miou, _] = fx.plot_history(HISTORY).axes
    assert [ax.lines[0].get_xydata().tolist() for ax in (loss, miou)] == [
        [[0, 2], [1, 1]],
        [[1, 0.5]],
    ]
    [bars] = fx.plot_class_iou(np.array([0.25, np.nan, 0.5]), "abc").axes
    assert [bar.get_width() for bar in bars.patches] == [50, 25]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["c", "a"]
    [matrix] = fx.plot_confusion(np.array([[1, 3], [0, 2]]), "ab").axes
    assert matrix.images[0].get_array().tolist() == [[25, 75], [0, 100]]
