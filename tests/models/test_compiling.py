"""The models and the losses under torch.compile, torch.export and torch.jit.trace."""

import copy
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import fastai_ext as fx

TABLE = {1: [0, 2], 2: [0, 1, 2]}
SLIM = {"width": 8, "backbone_options": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def default_loss():
    cross_entropy = fx.CrossEntropyLoss(weight=[1.0, 2.0, 0.5])
    return fx.WeightedSum((1, cross_entropy), (1.5, fx.LovaszLoss(bins=1024)))


def one_task(**options):
    return fx.UPerNet(3, **SLIM, **options), default_loss(), 1


def several_tasks():
    heads = {"object": 3, "part": 5, "material": 3}
    loss = fx.MultiTaskLoss(fx.PartTable(TABLE, n_objects=3), tasks=list(heads))
    return fx.MultiTaskUPerNet({**heads, "scene": 2}, **SLIM, precise_pooling=True), loss, 3


def assert_compiles(model, loss, n_targets, backend):
    images, targets = torch.randn(2, 3, 64, 96).double(), torch.randint(3, (n_targets, 2, 64, 96))
    model.double()

    def step(model):
        return loss(model(images), *targets)

    found = torch.compile(step, backend=backend, fullgraph=True)(model)
    wanted = step(model)
    torch.testing.assert_close(found, wanted)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [
        torch.autograd.grad(value, weights, materialize_grads=True) for value in (found, wanted)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("task", [one_task, lambda: one_task(precise_pooling=True), several_tasks])
@pytest.mark.slow
def test_a_model_and_its_loss_are_one_graph(task):
    assert_compiles(*task(), "aot_eager")


@pytest.mark.skipif(not shutil.which("c++"), reason="inductor needs a C++ compiler")
@pytest.mark.slow
def test_inductor_generates_the_same_step():
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # builds faster
        assert_compiles(*one_task(), "inductor")


def test_the_other_losses_are_one_graph():
    mined = fx.CrossEntropyLoss(label_smoothing=0.1, hardest=0.5)
    terms = [mined, fx.DiceLoss(), fx.FocalLoss(alpha=0.3), fx.LovaszLoss()]
    loss = fx.WeightedSum(*enumerate(terms, 1))
    assert_compiles(torch.nn.Conv2d(3, 3, 4, stride=4), loss, 1, "aot_eager")


@pytest.mark.slow
def test_images_of_many_sizes_share_a_graph():
    model, counter = one_task(precise_pooling=True)[0].eval(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for size in ((250, 301), (270, 330), (333, 410)):
            images = torch.randn(2, 3, *size)
            torch.testing.assert_close(compiled(images), model(images), atol=1e-4, rtol=0)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace", [lambda model, x: torch.export.export(model, (x,)).module(), torch.jit.trace]
)
def test_tracing_gives_the_same_logits_and_leaves_the_model_as_it_was(trace):
    model, images = one_task(precise_pooling=True)[0].eval(), torch.randn(1, 3, 64, 96)
    wanted = copy.deepcopy(model)(images)
    torch.testing.assert_close(trace(model, images)(images), wanted)
    torch.testing.assert_close(model(images), wanted)


def test_precise_pooling_trains_under_autocast():
    model = fx.UPerNet(3, "test_convnext", width=8, precise_pooling=True)
    images, stem = torch.randn(2, 3, 64, 96), next(model.parameters())
    [exact] = torch.autograd.grad(model(images).square().mean(), stem)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(images)
    [rough] = torch.autograd.grad(logits.float().square().mean(), stem)
    assert torch.cosine_similarity(exact.flatten(), rough.flatten(), 0) > 0.9
