from itertools import count

import pytest

from fastai_ext.callbacks import time_left as estimate
from tests.learners import tiny_learner


@pytest.mark.parametrize(("seconds", "text"), [(41.2, "41 s"), (750, "12 min"), (12_600, "3.5 h")])
def test_a_duration_is_rounded(seconds, text):
    assert estimate.duration(seconds) == text


def test_the_time_left_is_told_once(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(estimate, "perf_counter", count(0, 6).__next__)  # 6 s for each batch
    learn = tiny_learner(tmp_path)
    learn.fit(3, callbacks=[estimate.TimeLeft(learn)])
    left = 3 * len(learn.data.train_dl) - 2
    told = [line for line in capsys.readouterr().out.splitlines() if "Time left" in line]
    assert told == [f"Time left: about {6 * left} s for {left} batches, plus validation."]
