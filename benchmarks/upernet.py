"""UPerNet on a ResNet-18, forward and backward, beside segmentation_models_pytorch's."""

from functools import partial

import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

import fastai_ext as fx
from benchmarks.measure import Setting, peak_megabytes, race, report

N_CLASSES = 12
SPEED_TARGETS = {64: 1.4, 256: 2}  # by width
CASES = [  # width, batch shape, repeats
    (64, (4, 3, 256, 256), 5),
    (256, (4, 3, 64, 64), 5),
    (256, (4, 3, 256, 256), 3),
    (512, (4, 3, 256, 256), 1),
    (256, (1, 3, 1024, 2048), 1),
]


def step(model: nn.Module, images: Tensor) -> None:
    model(images).mean().backward()
    model.zero_grad()


def compare(width: int, shape: tuple[int, ...], repeats: int, device: torch.device) -> None:
    ours, plain = (fx.UPerNet(N_CLASSES, width=width).to(device) for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    plain.decoder.fusion.factored = False
    peer = smp.UPerNet(
        "tu-resnet18", encoder_weights=None, decoder_channels=width, classes=N_CLASSES
    )
    if shape[0] == 1:  # its pyramid's batch norm refuses a single value
        peer.decoder.psp.eval()

    # The peer's layers are in another order, so the answers are compared with our plain form.
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in (ours, peer)]
    np.testing.assert_allclose(*sizes, rtol=0.01)
    images = torch.randn(shape, device=device)
    with torch.no_grad():
        crop = images[..., :256, :256]
        torch.testing.assert_close(ours(crop), plain(crop), atol=1e-2, rtol=0)  # a GPU uses TF32

    models = {"smp": peer.to(device), "unfactored": plain, "ours": ours}
    steps = {name: partial(step, model, images) for name, model in models.items()}
    memory = {name: peak_megabytes(steps[name], device) for name in ("ours", "smp")}
    # Beside a CPU step of many seconds, a first call's extra work is lost in the noise.
    times = race(steps, repeats, warm_ups=int(repeats > 1 or device.type == "cuda"))
    case = f"width {width}, {'x'.join(map(str, shape))}"
    target = SPEED_TARGETS.get(width) if shape[-1] >= 256 else None
    report(case, times, ("smp", "ours"), at_least=target)
    report(case, times, ("unfactored", "ours"))
    report(case, memory, ("ours", "smp"), unit="MB", at_most=1 if target else None)


def run(setting: Setting) -> None:
    for case in CASES:
        compare(*case, setting.device)
