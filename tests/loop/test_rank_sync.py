import numpy as np
import pytest
import torch

import fastai_ext as fx
from tests.learners import (
    assert_same_run,
    assert_same_weights,
    read_rows,
    saved_weights,
    tiny_learner,
)
from tests.loop import ranks
from tests.processes import free_port, output_of, run_ranks, start_ranks, torchrun


def assert_one_process_computes_the_same(path, world_size, **options):
    for n_val in (25, 3):
        learn = ranks.measured_learner(path / str(n_val), n_val, **options).load("run_1")
        row = read_rows(learn.path / "run.csv")[1]
        assert [float(cell) for cell in list(row.values())[2:-1]] == pytest.approx(
            list(map(float, learn.validate())), rel=1e-6
        )
        for rank in range(world_size):
            np.testing.assert_array_equal(
                np.load(learn.path / f"matrix{rank}.npy"), learn.callbacks[0].matrix
            )


@pytest.mark.slow
def test_three_ranks_under_torchrun_count_every_sample_once(tmp_path):
    output = output_of(torchrun("-m", ranks.__name__, tmp_path, ranks=3))
    assert output.count("train_loss") == 2  # one header for each fit
    assert_one_process_computes_the_same(tmp_path, 3)


@pytest.mark.slow
def test_two_nodes_need_only_torchruns_flags(tmp_path):
    port = free_port()
    nodes = [
        torchrun("-m", ranks.__name__, tmp_path, port=port, nodes=2, node=node, ranks=1)
        for node in (0, 1)
    ]
    assert ["train_loss" in output_of(node) for node in nodes] == [True, False]
    assert_one_process_computes_the_same(tmp_path, 2)


@pytest.mark.cuda
def test_nccl_ranks_count_every_sample_once(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    output_of(torchrun("-m", ranks.__name__, tmp_path, "cuda"))
    assert_one_process_computes_the_same(tmp_path, 2, device="cuda")


def test_two_ranks_match_one_process_at_twice_the_batch_size(tmp_path):
    run_ranks(tmp_path, 2, ranks.three_ways, tmp_path)
    ranks.plain_fit(tmp_path, 8)
    for way in ("driver", "accumulated", "to_distributed"):
        assert_same_weights(
            *(
                saved_weights(folder / "models" / "run_1.pth")
                for folder in (tmp_path, tmp_path / way)
            ),
            1e-6,
        )
    ranks.plain_fit(tmp_path / "whole sum", 8, "summed")
    sums = [
        saved_weights(tmp_path / name / "models" / "run_1.pth") for name in ("whole sum", "summed")
    ]
    assert_same_weights(*sums, 1e-6)
    losses = [
        float(read_rows(folder / "run.csv")[1]["train_loss"])
        for folder in (tmp_path, tmp_path / "driver")
    ]
    assert losses[0] == pytest.approx(losses[1])


def test_the_callback_alone_shares_sizes_and_not_augmentations(tmp_path):
    main, other = run_ranks(tmp_path, 2, ranks.without_the_driver, tmp_path)
    assert ("train_loss" in main.output, "train_loss" in other.output) == (True, False)


@pytest.mark.slow
def test_a_killed_rank_resumes_to_identical_weights_and_another_count_says_so(tmp_path):
    run_ranks(tmp_path, 3, ranks.resumable, tmp_path / "whole")
    assert all(
        rank.wait() for rank in start_ranks(tmp_path, 3, ranks.resumable, tmp_path / "broken", True)
    )
    assert len(read_rows(tmp_path / "broken" / "run.csv")) == 1
    run_ranks(tmp_path, 3, ranks.resumable, tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")

    (tmp_path / "broken" / "models" / "run_2.pth").unlink()
    with pytest.warns(UserWarning, match="no longer bit-identical"):
        ranks.resumable(tmp_path / "broken")
    assert len(read_rows(tmp_path / "broken" / "run.csv")) == 3


def test_all_ranks_hold_and_validate_the_average_that_is_saved(tmp_path):
    run_ranks(tmp_path, 2, ranks.averaged, tmp_path)
    best = min(float(row["valid_loss"]) for row in read_rows(tmp_path / "run.csv"))
    assert tiny_learner(tmp_path).load("run").validate()[0] == pytest.approx(best, rel=1e-6)


@pytest.mark.slow
def test_groups_are_joined_and_left_again_and_again(tmp_path):
    run_ranks(tmp_path, 3, ranks.many_fits, tmp_path)
    assert len(list(tmp_path.glob("*/bestmodel.csv"))) == 15


@pytest.mark.slow
def test_stops_and_failures_are_decided_together(tmp_path):
    run_ranks(tmp_path, 2, ranks.decided_together, tmp_path)
    assert len(read_rows(tmp_path / "nan" / "run.csv")) == 1


def test_the_helpers_across_ranks_and_alone(tmp_path):
    main, other = run_ranks(tmp_path, 2, ranks.helpers, tmp_path)
    assert [("plain" in rank.output, "forced" in rank.output) for rank in (main, other)] == [
        (True, True),
        (False, True),
    ]
    assert (fx.is_dist_avail_and_initialized(), fx.get_rank(), fx.get_world_size()) == (False, 0, 1)
    assert fx.reduce_dict({"a": 1}) == {"a": 1}
