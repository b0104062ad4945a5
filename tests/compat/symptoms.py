"""What each patch is for, as a user's code. Nothing here imports fastai until it is called."""

import importlib
import io
import os
import shutil
import sys
import warnings
from contextlib import redirect_stdout
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.processes import LOOPBACK, free_port


def _learner(folder, **options):
    return importlib.import_module("tests.learners").tiny_learner(folder, **options)


def _lists(scenes):
    return importlib.import_module("tests.learners").stock_lists(scenes)


def _stock_learner(folder, scenes, **options):
    from fastai.vision import Learner, get_transforms

    data = _lists(scenes).transform(get_transforms(), size=16, tfm_y=True)
    data = data.databunch(path=folder, **{"bs": 4, "num_workers": 0, **options})
    return Learner(data, torch.nn.Conv2d(3, 6, 1))


def pkg_resources(folder, scenes):
    from fastai.core import have_min_pkg_version

    assert have_min_pkg_version("numpy", "1.0")
    assert not have_min_pkg_version("numpy", "999")
    left = sys.modules.get("pkg_resources")
    assert left is None or hasattr(left, "__file__")  # an old setuptools has the real one


def distributed_without_spacy(folder, scenes):
    sys.modules["spacy"] = None  # as if it weren't installed
    from fastai.distributed import DistributedTrainer

    assert DistributedTrainer._order == -20
    assert "fastai.text" not in sys.modules


def solve(folder, scenes):
    from fastai.vision.transform import _find_coeffs

    square = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    halved = _find_coeffs(square, [[2 * x, 2 * y] for x, y in square])
    torch.testing.assert_close(halved, torch.tensor([0.5, 0, 0, 0, 0.5, 0, 0, 0]))


def zero_grad(folder, scenes):
    from fastai.train import AccumulateScheduler

    learn = _learner(folder)
    learn.fit(1, callbacks=[AccumulateScheduler(learn, 2)])
    assert all(not parameter.grad.any() for parameter in learn.model.parameters())


def numpy_scalars(folder, scenes):
    learn = _learner(folder)
    learn.fit_one_cycle(1)
    learn.save("a")
    assert _learner(folder).load("a").opt.state_dict()["state"][0]["step"] == 4
    learn.lr_find(num_it=3)
    with pytest.raises(Exception, match="Weights only"):  # nothing changed for other callers
        torch.load(folder / "models" / "a.pth")
    torch.save({"weight": folder}, folder / "models" / "object.pth")
    with pytest.raises(Exception, match="Weights only"):
        learn.load("object")


def dropped_optimizer(folder, scenes):
    learn = _learner(folder)
    learn.fit(1, 1e-3)
    learn.save("a")
    learn.freeze()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.load("a")
    assert any("optimizer state doesn't fit" in str(warning.message) for warning in caught)


def load_learner(folder, scenes):
    from fastai.basic_train import load_learner

    learn = _stock_learner(folder, scenes)
    learn.purge().export()
    assert torch.equal(load_learner(folder).model.weight, learn.model.weight)


def load_data(folder, scenes):
    from fastai.basic_data import load_data

    _stock_learner(folder, scenes).data.save()
    assert load_data(folder, bs=2, num_workers=0).one_batch()[0].shape == (2, 3, 16, 16)


def load_empty(folder, scenes):
    from fastai.basic_data import DataBunch

    _stock_learner(folder, scenes).data.export()
    assert DataBunch.load_empty(folder).classes[0] == "sky"


def loader_options(folder, scenes):
    importlib.import_module("fastai.basic_data")
    options = {"persistent_workers": True, "prefetch_factor": 3, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        [5, 6], None, num_workers=1, generator=torch.Generator(), **options
    )
    assert list(loader) == [5, 6]
    assert not loader.pin_memory
    assert loader.init_kwargs["prefetch_factor"] == 3


def tta_workers(folder, scenes):
    from fastai.vision import ImageList, Learner, get_transforms

    photos = ImageList.from_folder(scenes / "images").split_by_folder("train", "val")
    labelled = photos.label_from_func(lambda path: int(path.stem[-1]) % 2)
    labelled = labelled.transform(get_transforms(), size=16)
    data = labelled.databunch(path=folder, bs=4, num_workers=1, persistent_workers=True)
    # With no ReLU, which may be dead for every input.
    learn = Learner(data, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2)))
    plain = learn.get_preds()[0]
    assert not any(torch.equal(plain, varied) for varied in learn.tta_only())
    assert torch.equal(plain, learn.get_preds()[0])


def barrier_without_group(folder, scenes):
    os.environ.update(WORLD_SIZE="2", RANK="0")
    learn = _learner(folder)
    learn.save("a")
    assert learn.load("a") is learn


def metrics_without_group(folder, scenes):
    os.environ.update(WORLD_SIZE="2", RANK="0")
    assert _learner(folder).validate(metrics=[lambda *batch: torch.tensor(3.0)])[1] == 3


def distributed_on_cpu(folder, scenes):
    assert importlib.import_module("fastai.distributed").TextLMDataBunch.create  # the real one
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if not torch.distributed.is_initialized():
        address = f"tcp://127.0.0.1:{free_port()}"
        torch.distributed.init_process_group("gloo", address, rank=0, world_size=1)
    learn = _learner(folder).to_distributed(0)
    learn.fit(1)
    assert len(learn.recorder.losses) == 4


def _images(scenes, cls="ImageList"):
    lists = getattr(importlib.import_module("fastai.vision"), cls)
    return lists.from_folder(scenes / "images" / "train", presort=True).split_by_idx([0, 1])


def _varying(path):
    return int(path.stem[-1]) % 2 + 1


def ragged_arrays(folder, scenes):
    tags = _images(scenes).label_from_func(lambda path: ["a", "b"][: _varying(path)])
    assert [tags.valid.y[index].data.tolist() for index in (0, 1)] == [[1, 0], [1, 1]]
    for point in (torch.tensor([24.0, 16.0]), torch.tensor([[24.0, 16.0]])):
        points = _images(scenes, "PointsItemList").label_from_func(lambda path, point=point: point)
        assert points.databunch(bs=2, num_workers=0).one_batch()[1].tolist() == [[[0, -0.5]]] * 2


def numpy_labels(folder, scenes):
    from fastai.data_block import _decode

    assert _decode(pd.DataFrame({"a": [1, 1], "b": [0, 1]})).tolist() == [["a"], ["a", "b"]]


def numpy_boxes(folder, scenes):
    from fastai.vision import bb_pad_collate

    for count in (_varying, lambda path: 2):
        boxes = _images(scenes, "ObjectItemList").label_from_func(
            lambda path, count=count: [[[0, 0, 24, 32]] * count(path), ["car"] * count(path)]
        )
        batch = boxes.databunch(bs=2, num_workers=0, collate_fn=bb_pad_collate).one_batch()
        assert batch[1][0][:, -1].tolist() == [[-1, -1, 0, 0]] * 2


def segmentation_interpretation(folder, scenes):
    from fastai.vision.interpret import SegmentationInterpretation

    from fastai_ext import DiceLoss

    learn = _stock_learner(folder, scenes)
    learn.loss_func = DiceLoss()
    assert len(SegmentationInterpretation.from_learner(learn).top_losses((16, 16))[0]) == 5


def class_colours(folder, scenes):
    from matplotlib import pyplot

    _stock_learner(folder, scenes).data.show_batch(rows=1)
    assert "road" in [text.get_text() for text in pyplot.gcf().legends[0].get_texts()]


def mixed_sizes(folder, scenes):
    learn = _learner(folder, plain=True)
    pairs = [(torch.rand(3, height, 4), torch.zeros(1, height, 4)) for height in (4, 5)]
    learn.data.valid_dl.dl = torch.utils.data.DataLoader(pairs)
    assert [scores.shape[1] for scores in learn.get_preds()[0]] == [4, 5]


def tta_masks(folder, scenes):
    learn = _stock_learner(folder, scenes)
    torch.testing.assert_close(learn.TTA(scale=1)[0], learn.get_preds()[0])


def unet_sizes(folder, scenes):
    from fastai.vision.models.unet import DynamicUnet

    encoder = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3, 2, 1) for _ in range(2)))
    assert DynamicUnet(encoder, 2, img_size=(8, 8))(torch.rand(2, 3, 9, 11)).shape[2:] == (9, 11)


def summary_weights(folder, scenes):
    importlib.import_module("fastai.callbacks.hooks")
    learn = _stock_learner(folder, scenes)
    learn.model = torch.nn.Sequential(learn.model)
    learn.model.scale = torch.nn.Parameter(torch.ones(1000))
    assert "Total params: 1,024" in str(learn.summary())


def new_folders(folder, scenes):
    learn, new = _stock_learner(folder, scenes), f"new{len(list(folder.iterdir()))}"
    learn.export(f"{new}/export.pkl")
    assert learn.save(f"{new}/weights", return_path=True).exists()


def half_exports(folder, scenes):
    from fastai.basic_train import load_learner

    learn = _stock_learner(folder, scenes).to_fp16()
    learn.export()
    assert load_learner(folder).predict(learn.data.valid_ds.x[0])[2].shape == (6, 16, 16)


def tracker_directions(folder, scenes):
    from fastai.callbacks import EarlyStoppingCallback

    from tests.learners import Scripted

    column = Scripted(learn := _learner(folder), [3, 2, 1.9, 0], "cost")
    column.higher_is_better = False
    learn.fit(4, callbacks=[column, EarlyStoppingCallback(learn, "cost", min_delta=0.5)])
    assert len(learn.recorder.val_losses) == 3


def normalize_after_adapter(folder, scenes):
    from fastai.vision import DatasetType

    from fastai_ext import UperNetAdapter

    data = _stock_learner(folder, scenes, dl_tfms=[UperNetAdapter(resize="never")]).data
    adapted = data.one_batch(DatasetType.Valid, denorm=False)[0]
    data.normalize(([1.0] * 3, [2.0] * 3))
    torch.testing.assert_close(
        data.one_batch(DatasetType.Valid, denorm=False)[0], (adapted - 1) / 2
    )


def categorify(folder, scenes):
    from fastai.tabular.transform import Categorify

    train, test = pd.DataFrame({"a": ["y", "x"]}), pd.DataFrame({"a": ["z", "y"]})
    step = Categorify(["a"], [])
    step(train)
    step(test, test=True)
    assert (train.a.cat.codes.tolist(), test.a.cat.codes.tolist()) == ([1, 0], [-1, 1])


def own_gpu(folder, scenes):
    """The GPUs are mocked, which is enough to see which one is chosen."""
    from fastai.basic_data import DataBunch

    def chosen_for(device):
        loaders = [torch.utils.data.DataLoader([0])] * 3
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCAL_RANK", "1")
            patch.setattr(torch.cuda, "device_count", lambda: 2)
            patch.setattr(torch.cuda, "set_device", (chosen := []).append)
            DataBunch(*loaders, device=torch.device(device), no_check=True)
        return chosen

    assert [chosen_for(device) for device in ("cuda", "cuda:0", "cpu")] == [[1], [], []]


def dates(folder, scenes):
    from fastai.tabular.transform import add_datepart

    row = add_datepart(pd.DataFrame({"date": ["2021-01-03"]}), "date").iloc[0]
    assert (row.Week, row.Dayofweek, row.Elapsed) == (53, 6, 1_609_632_000)


def _printed_by_early_stop(folder, terminal):
    from fastai.callback import Callback
    from fastprogress import fastprogress

    class Stop(Callback):
        def on_batch_end(self, **kwargs):
            return {"stop_epoch": True}

    fastprogress.stdout = output = io.StringIO()
    output.isatty = lambda: terminal
    with redirect_stdout(output):
        _learner(folder).fit(1, callbacks=[Stop()])
    return output.getvalue()


def glued_rows(folder, scenes):
    assert _printed_by_early_stop(folder, terminal=True).split("\r")[-1].startswith("0   ")


def bars_in_logs(folder, scenes):
    rows = _printed_by_early_stop(folder, terminal=False).splitlines()
    assert [row[:5] for row in rows] == ["epoch", "0    "]


def exported_adapter(folder, scenes):
    from fastai.basic_train import load_learner

    from fastai_ext import UperNetAdapter

    learn = _stock_learner(folder, scenes, dl_tfms=[UperNetAdapter(resize="never")])
    learn.export()
    image = learn.data.valid_ds.x[0]
    np.testing.assert_array_equal(load_learner(folder).predict(image)[2], learn.predict(image)[2])


def tensor_from_scalars(folder, scenes):
    from fastai.torch_core import tensor

    one, doubles = np.float64(1), np.ones(2)
    singles = [tensor(one), tensor(one, one), tensor([[one, 2]]), tensor(pd.Series(doubles))]
    assert {made.dtype for made in singles} == {torch.float32}
    kept = [tensor(doubles), tensor([doubles]), tensor(one, torch.tensor(1.0).double())]
    assert {made.dtype for made in kept} == {torch.float64}
    assert tensor([np.int64(1)]).dtype == torch.int64


def wrapping_optimizers(folder, scenes):
    from tests.compat.lookaheads import Listing

    learn = _learner(folder, opt_func=Listing)
    learn.fit(1)
    assert learn.opt.state_dict()["state"][0]["step"] == 4


def multi_top_losses(folder, scenes):
    from fastai.vision import ClassificationInterpretation, Learner, plt

    scores = torch.tensor([[0.25, 0.75]] * 3)
    for labels, truth, losses in [
        ("aba", [0, 1, 0], [1.0, 9, 2]),
        ([["a"], ["a", "b"], ["a"]], [[1, 0], [1, 1], [1, 0]], [5.0, 1, 9, 9, 0, 2]),
    ]:
        lists = _images(scenes).train.split_by_idx([0, 1, 2])
        data = lists.label_from_lists(list(labels), list(labels)).databunch(no_check=True)
        learn = Learner(data, torch.nn.Identity(), path=folder)
        found = ClassificationInterpretation(learn, scores, *map(torch.tensor, (truth, losses)))
        wrong = found.plot_multi_top_losses(1, figsize=(1, 1), save_misclassified=True)
        assert [image.data.sum() for image in wrong] == [
            data.valid_ds.x[index].data.sum() for index in (2, 0)
        ]
        assert plt.gca().get_title("left").split() == [
            *("Predicted:", "b", "Actual:", "--", "a", "Loss:", "2.0", "Probability:", "0.75")
        ]


def deferred_doc(folder, scenes):
    for name in [name for name in sys.modules if name.startswith(("fastai.gen_", "fastai.basics"))]:
        del sys.modules[name]
    assert callable(importlib.import_module("fastai.basics").doc)
    assert "fastai.gen_doc" not in sys.modules


def show_doc(folder, scenes):
    from fastai.basics import Learner, doc
    from fastai.gen_doc.nbdoc import page, show_doc

    assert "<code>fit</code>(**`epochs`**" in show_doc(Learner.fit, markdown=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "page", (shown := []).append)  # only a notebook has a pager for HTML
        doc(Learner.freeze)
    assert "Show in docs" in shown[0]["text/html"]
    assert sys.modules["IPython.core.display"] is sys.modules["IPython.core"].display


def mlflow_tracker(folder, scenes):
    """MLflow is no dependency, so this client stands for that of MLflow 3."""
    params, values = {}, {}
    client = SimpleNamespace(
        get_experiment_by_name=lambda name: None,
        create_experiment=lambda name: "7",
        create_run=lambda experiment_id: SimpleNamespace(info=SimpleNamespace(run_id="run")),
        log_param=lambda run_id, key, value: params.update({(run_id, key): value}),
        log_metric=lambda run_id, key, value, step: values.update({(key, step): value}),
        log_artifact=lambda run_id, local_path: None,
        set_terminated=lambda run_id: None,
    )
    mlflow = ModuleType("mlflow")
    mlflow.tracking = SimpleNamespace(MlflowClient=lambda uri: client)
    sys.modules.update({"mlflow": mlflow, "mlflow.tracking": mlflow.tracking})
    from fastai.callbacks.mlflow import MLFlowTracker

    learn = _learner(folder)
    learn.fit(1, callbacks=[MLFlowTracker(learn, "trial", {"bs": 4}, "", uri=str(folder))])
    assert params == {("run", "bs"): 4}
    assert values["valid_loss", 0] == learn.recorder.val_losses[0]


def _texts():
    return importlib.import_module("tests.compat.texts")


def spacy_tokenizer(folder, scenes):
    from fastai.text import Tokenizer

    tokens = Tokenizer(n_cpus=1).process_all(["xxbos Don't row."])
    assert tokens == [["xxbos", "xxmaj", "do", "n't", "row", "."]]


def text_arrays(folder, scenes):
    from fastai.text import OpenFileProcessor, SortishSampler, TextList

    (folder / "texts").mkdir(exist_ok=True)
    (folder / "texts" / "a.txt").write_text("two\nlines")
    files = TextList.from_folder(folder / "texts", processor=OpenFileProcessor())
    assert files.process().items.tolist() == ["two\nlines"]
    order = list(SortishSampler(range(11), key=int, bs=4))
    assert (order[:4], sorted(order)) == ([10, 9, 8, 7], list(range(11)))
    given, wanted = _texts().language_data(folder).one_batch()
    assert torch.equal(given[:, 1:], wanted[:, :-1])


def sentencepiece_paths(folder, scenes):
    """SentencePiece is no dependency. This trainer splits its options as the real one does."""
    from fastai.text.data import train_sentencepiece

    def train(line):
        options = dict(option.split("=") for option in line.split(" "))
        shutil.copy(options["--input"], options["--model_prefix"] + ".model")

    trainer = SimpleNamespace(Train=train)
    sys.modules["sentencepiece"] = SimpleNamespace(SentencePieceTrainer=trainer)
    assert train_sentencepiece(["red"], folder / "my texts") == folder / "my texts" / "tmp"
    assert (folder / "my texts" / "tmp" / "spm.model").read_text() == "red"


def transformer_masks(folder, scenes):
    for arch in ("Transformer", "TransformerXL"):
        model = _texts().language_learner(folder, arch).model.eval()
        logits = model(torch.tensor([[2, 9, 10], [2, 9, 11]]))[0]
        assert (logits[0] == logits[1]).all(1).tolist() == [True, True, False]  # no look ahead


def intrinsic_attention(folder, scenes):
    from fastai.text import TextClassificationInterpretation

    found = TextClassificationInterpretation.from_learner(_texts().classifier(folder, "lstm"))
    tokens, weights = found.intrinsic_attention("one two")
    assert (tokens.text, weights.shape, weights.max()) == ("xxbos one two", (3,), 1)


def pretrained_text(folder, scenes):
    source = _texts().language_learner(folder, "lstm")
    source.fit_one_cycle(1)
    source.save("weights")
    source.data.vocab.save(folder / "models" / "words.pkl")
    target = _texts().language_learner(folder, "lstm", pretrained_fnames=["weights", "words"])
    words = torch.tensor([[2, 9, 10]])
    assert torch.equal(*(learn.model.eval()[0](words)[1][-1] for learn in (target, source)))


def beam_search_on_gpu(folder, scenes):
    """The meta device stands for a GPU. It has no values, so the search stops after one word."""

    def stop(beams):
        raise InterruptedError(beams.device.type)

    learn = _texts().language_learner(folder, "Transformer")
    batch = [part.to("meta") for part in learn.data.one_item("one")]
    learn.data.device, learn.data.one_item = torch.device("meta"), lambda text: batch
    learn.model.to("meta")[0].select_hidden = stop
    with pytest.raises(InterruptedError, match="meta"):
        learn.beam_search("one", 1, top_k=2)


def connected_learner(folder, scenes):
    import fastai_ext as fx

    learn = _learner(folder, loss_func=fx.CrossEntropyLoss())
    learn.data.ignore_index = 2
    for dataset in (learn.data.train_ds, learn.data.valid_ds):
        dataset.masks.fill_(2)
    assert learn.validate()[0] == 0


def adapter_loaders(folder, scenes):
    import fastai_ext as fx

    data = _learner(folder, n_val=5, loader={"dl_tfms": [fx.UperNetAdapter()]}).data
    assert [tuple(images.shape) for images, _ in data.valid_dl] == [(4, 3, 8, 8), (1, 3, 8, 8)]


def qrnn_kernels(folder, scenes):
    """The GPU is mocked, and there is no compiler."""
    importlib.import_module("fastai.text")
    sys.modules.pop("fastai.text.models.qrnn", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        layer = importlib.import_module("fastai.text.models.qrnn").QRNNLayer(2)
    assert layer(torch.ones(1, 3, 2))[0].shape == (1, 3, 2)
    assert importlib.import_module("torch.utils.cpp_extension").__file__


def qrnn_layers(folder, scenes):
    from fastai.text.models.qrnn import QRNN

    assert torch.autograd.gradcheck(
        QRNN(2, 2, bidirectional=True).double(), torch.rand(1, 3, 2).double().requires_grad_()
    )
