import re

import pytest
import torch

from benchmarks import step
from benchmarks.measure import Setting


@pytest.mark.slow
def test_the_gpu_benchmark_runs_shrunk_on_a_cpu(tmp_path, capsys):
    step.run(Setting(torch.device("cpu"), tmp_path, tmp_path))
    shrunk, default, *_ = capsys.readouterr().out.split("the default step")
    assert "the step: " in default
    ratios = dict(re.findall(r"^  (.+): .* = ([\d.]+)$", shrunk, re.MULTILINE))
    assert [name.split(",")[0] for name in ratios] == [
        "the step",
        "its peak memory",
        *["the loss's fraction"] * 2,
        "from files",
    ]
