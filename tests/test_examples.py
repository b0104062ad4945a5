"""Every example script, on tiny data, and the notebook."""

import pickle
import re
import runpy
import shutil
import sys

import nbformat
import numpy as np
import pytest
from bs4 import BeautifulSoup
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image
from torchvision import datasets

from fastai_ext.data.synthetic import draw_scene
from tests.learners import contents, read_rows
from tests.models.stand_ins import write_checkpoints
from tests.processes import ROOT, run_ranks

SMALL = ["--resnet=18", "--epochs=1", "--size=48", "--bs=4"]


def run(script, out, *options):
    path, argv = ROOT / "examples" / f"{script}.py", sys.argv
    sys.argv = [str(path), "a", f"--out={out}", *SMALL, *map(str, options)]
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        sys.argv = argv
    assert (out / "models" / "a.pth").exists()
    return read_rows(out / "a.csv")


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # a ResNet's checkpoints are large


def test_the_segmentation_example_saves_a_model_that_reproduces_its_row(tmp_path, scenes):
    options = [f"--data={scenes}", "--width=8", "--workers=0", "--freeze-bn"]
    [row] = run("train_segmentation", tmp_path, *options)
    script = runpy.run_path(str(ROOT / "examples" / "train_segmentation.py"))
    args = script["make_parser"]().parse_args(["a", f"--out={tmp_path}", *SMALL, *options])
    learn = script["build_learner"](args, script["fx"].open_dataset(scenes)).load("a")
    loss, miou, *_ = learn.validate(callbacks=learn.callbacks[:1], metrics=[])
    assert (float(loss), miou) == (float(row["valid_loss"]), float(row["miou"]))


@pytest.mark.parametrize(
    "option", ["--data=absent", "--resnet=19", "--bs=99", "--lr=-1", "--load=x"]
)
def test_a_mistake_ends_with_a_message_and_spares_an_earlier_run(tmp_path, scenes, capsys, option):
    (tmp_path / "a.csv").write_text("earlier")
    with pytest.raises(SystemExit, match="2"):
        run("train_segmentation", tmp_path, f"--data={scenes}", "--width=8", option)
    assert "error: " in capsys.readouterr().err
    assert list(contents(tmp_path).values()) == [b"earlier"]


@pytest.mark.slow
def test_the_segmentation_example_on_two_ranks(tmp_path, scenes):
    options = [f"--data={scenes}", "--width=8", "--workers=0"]
    main, other = run_ranks(tmp_path, 2, run, "train_segmentation", tmp_path, *options)
    assert ("Best mIoU" in main.output, other.output) == (True, "")


@pytest.mark.slow
def test_the_unet_example(tmp_path, scenes, capsys):
    [row] = run("train_unet", tmp_path, f"--data={scenes}", "--size=32")
    assert 0 < float(row["miou"]) < 1
    own, shipped = map(float, re.findall(r"mIoU ([\d.]+) on 5 val", capsys.readouterr().out))
    assert shipped == pytest.approx(own, abs=0.11)
    assert (tmp_path / "a.html").exists()


def test_objects_and_parts_on_generated_scenes(tmp_path):
    [row] = run("train_objects_and_parts", tmp_path, "--scenes=8", "--width=8")
    assert 0 < float(row["part-P.A."]) < 1


@pytest.mark.slow
def test_objects_and_parts_from_files_and_published_weights(tmp_path):
    data = tmp_path / "data"
    for seed, split in enumerate(["train", "train", "val"]):
        for kind, pixels in zip(["images", "objects", "parts"], draw_scene(seed), strict=True):
            (data / kind / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(data / kind / split / f"{seed}.png")
    (data / "object.csv").write_text("number,name\n" + "0,thing\n" * 6)
    (data / "object_part_hierarchy.csv").write_text("object_label,part_labels\n1,0;1;2\n5,0;1;3")
    published = ["--published", *write_checkpoints(tmp_path)]
    [row] = run(
        "train_objects_and_parts", tmp_path, f"--data={data}", "--bs=2", "--lr=1e-5", *published
    )
    assert 0 <= float(row["object-P.A."]) < 1


def test_classes_from_folders(tmp_path, scenes):
    for split in ("train", "val"):
        for name, kind in (("photos", "images"), ("masks", "masks")):
            shutil.copytree(scenes / kind / split, tmp_path / "data" / split / name)
    [row] = run("train_classifier", tmp_path, f"--data={tmp_path / 'data'}", "--top-k=2")
    assert row["top2_accuracy"] == "1.0"


@pytest.mark.parametrize("n_classes", [10, 100])
def test_cifar(tmp_path, monkeypatch, n_classes):
    cifar = getattr(datasets, f"CIFAR{n_classes}")
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)  # our own files
    batch = {"data": np.random.randint(256, size=(4, 3072), dtype=np.uint8), "labels": [0, 1, 2, 3]}
    files = dict.fromkeys([name for name, _ in cifar.train_list + cifar.test_list], batch)
    files[cifar.meta["filename"]] = {cifar.meta["key"]: list(map(str, range(n_classes)))}
    (tmp_path / cifar.base_folder).mkdir()
    for name, content in files.items():
        (tmp_path / cifar.base_folder / name).write_bytes(pickle.dumps(content))
    [row] = run("train_classifier", tmp_path, f"--data={tmp_path}", f"--cifar={n_classes}")
    assert 1 <= float(row["mean_rank"]) <= n_classes


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", ())]


@pytest.mark.slow
def test_the_walkthrough_runs_in_a_kernel_and_is_stored_without_outputs(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples" / "walkthrough.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    [fit] = [cell for cell in cells if "fit_and_log" in cell.source]
    notebook.cells.append(again := nbformat.v4.new_code_cell(fit.source))
    tools = "learn.lr_find(num_it=3)\nlearn.show_results(rows=1)"  # the first leaves its bar
    notebook.cells.append(stock := nbformat.v4.new_code_cell(tools))
    monkeypatch.delenv("MPLBACKEND")  # the kernel then draws inline
    monkeypatch.chdir(tmp_path)
    kernel = AsyncKernelManager(transport="ipc")
    NotebookClient(notebook, kernel).execute(cleanup_kc=True)

    assert sum(len(shown(cell, "image/png")) for cell in cells) == 2
    assert sum("<iframe" in page for cell in cells for page in shown(cell, "text/html")) == 2
    table = BeautifulSoup(shown(fit, "text/html")[-1], "html.parser")
    assert "miou" in [column.text for column in table("th")]
    assert len(table("tr")) == 1 + 6
    assert any("<progress" in page for page in shown(stock, "text/html"))
    assert len(shown(stock, "image/png")) == 1
    [summary] = shown(cells[cells.index(fit) + 1], "text/html")
    assert float(re.search(r"highest miou is ([\d.]+),", summary)[1]) > 0.7
    shipped, validated = map(float, re.findall(r"([\d.]+)%", cells[-1].outputs[-1].text))
    assert shipped == pytest.approx(validated, abs=0.11)
    assert any("is finished" in output.get("text", "") for output in again.outputs)
