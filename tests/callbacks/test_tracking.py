"""Trackers get each row once, and pictures only where that is allowed. No test leaves the disk."""

import json
import os
import random
import struct
import sys
from types import ModuleType

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastai_ext as fx
from fastai_ext.loop import trackers
from tests.learners import (
    FailAt,
    Preempted,
    Scripted,
    assert_same_run,
    contents,
    tiny_learner,
)
from tests.loop import ranks
from tests.processes import run_ranks

COLUMN = "part-mIoU(bg)"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def fit(path, names, *callbacks, epochs=3, **options):
    learn = tiny_learner(path, n_train=8)
    callbacks = [Scripted(learn, range(9), COLUMN), *callbacks]
    options = {"resume": True, "seed": 0, "tracker_settings": {"data": {"root": path}}, **options}
    return fx.fit_and_log(
        learn, "valid_loss", "run", epochs, callbacks=callbacks, trackers=names, **options
    )


def broken_and_lengthened(path, name, **options):
    """Return the valid_loss of each epoch, by its number."""
    with pytest.raises(Preempted):
        fit(path, [name], FailAt(1), epochs=2, **options)
    result = fit(path, [name], **options)
    return [(row["epoch"], row["valid_loss"]) for row in result.history]


@pytest.fixture
def fake(monkeypatch):
    """The tracker "fake", which is remote, draws random numbers, and fails in its `bad_epochs`."""

    class Fake(trackers.Tracker):
        is_remote, runs, bad_epochs = True, {}, ()
        import_library = staticmethod(lambda: None)

        def __init__(self, files, run_id, next_epoch):
            self.run_id, self.next_epoch = run_id or str(len(self.runs)), next_epoch
            self.rows = self.runs.setdefault(self.run_id, [])

        def log_settings(self, settings):
            pass

        def log_epoch(self, epoch, values, picture):
            if epoch in self.bad_epochs:
                raise ConnectionError("no answer")
            random.random()
            self.rows.append((epoch, picture is not None))

        def close(self, *, failed):
            if self.bad_epochs:
                raise ConnectionError("no answer")

    monkeypatch.setitem(trackers.TRACKERS, "fake", Fake)
    return Fake


def test_a_tracker_that_fails_is_warned_of_once_and_catches_up(tmp_path, fake):
    fake.bad_epochs = (1, 2)
    with pytest.warns(UserWarning, match="fake failed .*no answer") as caught:
        assert len(fit(tmp_path, ["fake"]).history) == 3
    assert (len(caught), fake.runs) == (1, {"0": [(0, False)]})
    fake.bad_epochs = ()
    for _ in range(2):
        fit(tmp_path, ["fake"])
    assert fake.runs == {"0": [(0, False), (1, False), (2, False)]}


def test_a_new_run_is_new_to_the_tracker_and_may_ask_for_pictures(tmp_path, fake):
    fit(tmp_path, ["fake"], epochs=1)
    fit(tmp_path, ["fake"], epochs=1, resume=False, upload_pictures=True)
    assert fake.runs == {"0": [(0, False)], "1": [(0, True)]}


def test_a_tracker_changes_no_result(tmp_path, fake):
    for name, names in [("plain", []), ("tracked", ["fake"])]:
        learn = tiny_learner(tmp_path / name)
        learn.model.register_forward_hook(lambda model, inputs, out: out * (1 + random.random()))
        fx.fit_and_log(learn, "valid_loss", "run", 2, seed=0, trackers=names, upload_pictures=True)
    assert_same_run(tmp_path / "plain", tmp_path / "tracked")


@pytest.mark.parametrize("module", [None, ModuleType("wandb")], ids=["none", "a folder of runs"])
def test_a_missing_tracker_is_refused_before_anything_is_written(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "wandb", module)
    with pytest.raises(fx.InputError, match="pip install wandb"):
        fit(tmp_path, ["wandb"])
    assert contents(tmp_path) == {}


def test_tensorboard_gets_each_row_once_also_after_going_back(tmp_path):
    def logged():
        events = EventAccumulator(str(tmp_path / "run.tensorboard"), {"images": 0}).Reload()
        return events, [(event.step, event.value) for event in events.Scalars("valid_loss")]

    losses = broken_and_lengthened(tmp_path, "tensorboard", keep="all")
    events, found = logged()
    assert found == losses
    assert [(it.step, it.width / it.height) for it in events.Images("predictions")] == [
        (epoch, 1) for epoch in range(3)
    ]  # four samples, with four panels each
    text = events.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert f"data.root: {tmp_path}" in text
    again = fit(tmp_path, ["tensorboard"], resume=False, start_epoch=1, epochs=2)
    assert logged()[1] == [(row["epoch"], row["valid_loss"]) for row in again.history]


def test_only_rank_0_logs(tmp_path):
    run_ranks(tmp_path, 2, ranks.tracked, tmp_path)
    assert [path.parts[-3] for path in tmp_path.glob("*/run.tensorboard/*")] == ["0"]


@pytest.mark.parametrize(
    ("uri", "is_on_disk"),
    [
        *[(uri, True) for uri in ("/a/mlruns", "file:///a", "sqlite:///a.db", r"C:\a")],
        *[(uri, False) for uri in ("https://a", "s3://a", "mlflow-artifacts:/0", "databricks")],
    ],
)
def test_only_a_store_on_this_disk_counts_as_local(uri, is_on_disk):
    assert trackers._is_on_disk(uri) == is_on_disk


@pytest.mark.slow
def test_mlflow_continues_its_run_in_the_experiment_that_its_variable_names(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "roads")
    losses, client = broken_and_lengthened(tmp_path, "mlflow"), mlflow.MlflowClient()
    note = tmp_path / "run.trackers.json"  # as if a kill had come just after the last row
    note.write_text(note.read_text().replace('"next_epoch": 3', '"next_epoch": 2'))
    fit(tmp_path, ["mlflow"])

    [run] = client.search_runs([client.get_experiment_by_name("roads").experiment_id])
    history = client.get_metric_history(run.info.run_id, "valid_loss")
    assert [(it.step, it.value) for it in history] == losses
    assert run.data.metrics["part-mIoU_bg_"] == 2
    assert (run.data.params["data.root"], run.data.tags["epochs"]) == (str(tmp_path), "3")
    assert (run.info.run_name, run.info.status, mlflow.active_run()) == ("run", "FINISHED", None)
    assert len(client.list_artifacts(run.info.run_id, "predictions")) == 3

    with mlflow.start_run() as own:
        fit(tmp_path / "own", ["mlflow"], epochs=1)
        assert client.get_run(own.info.run_id).info.status == "RUNNING"
        assert "valid_loss" in client.get_run(own.info.run_id).data.metrics


def wandb_records(path):
    """Read an offline run's file, a LevelDB log that is short enough to be one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = path.read_bytes(), 7
    while start < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, start)
        assert kind == 1
        yield Record.FromString(content[start + 7 : (start := start + 7 + length)])


@pytest.mark.slow
@pytest.mark.parametrize("upload_pictures", [False, True])
def test_wandb_continues_its_run_and_gets_only_what_was_asked(
    tmp_path, monkeypatch, upload_pictures
):
    import wandb

    monkeypatch.setenv("WANDB_PROJECT", "roads")
    try:
        losses = broken_and_lengthened(tmp_path, "wandb", upload_pictures=upload_pictures)
    finally:
        wandb.teardown()
    files = sorted((tmp_path / "wandb").glob("offline-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    runs = {(it.run.run_id, it.run.project, it.run.display_name) for it in records if it.run.run_id}
    assert [run[1:] for run in runs] == [("roads", "run")]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in it.history.item}
        for it in records
        if it.HasField("history")
    ]
    assert [(row["_step"], row["valid_loss"]) for row in rows] == losses
    assert "data.root" in {item.key for it in records for item in it.config.update}
    sent = [path.suffix for path in tmp_path.glob("wandb/offline-*/files/**/*") if path.is_file()]
    assert sent == [".png"] * 3 * upload_pictures
    assert not {it.WhichOneof("record_type") for it in records} & {"output_raw", "stats"}
