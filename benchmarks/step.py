"""A whole training step, and training from files, beside segmentation_models_pytorch's UPerNet.

On a GPU it is UPerNet-50 at 16x512x512 with 150 classes in bf16. On a CPU it is a toy, and then
the default step on CamVid's 11 classes.
Ours has the default loss, cross-entropy with Lovász, and the peer cross-entropy alone.
"""

import io
import os
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import fastai_ext as fx
from benchmarks.measure import Setting, peak_megabytes, race, report, seconds_of
from fastai_ext.base.devices import precision_on
from fastai_ext.data.synthetic import CLASSES, draw_scene

VOID = 255
BYTES_PER_IMAGE = 2_500_000_000  # an estimate, by which a small GPU gets a smaller batch


class Job(NamedTuple):
    backbone: str
    width: int
    batch_size: int
    size: int
    precision: str
    steps: int  # in an epoch, and repeats of each timing
    workers: int
    n_classes: int = 150


FULL = Job("resnet50", 512, 16, 512, "bf16", 40, min(os.cpu_count() or 1, 8))
SHRUNK = Job("resnet18", 32, 2, 64, "fp32", 3, 0)
DEFAULT = Job("resnet18", 64, 4, 256, "fp32", 3, 0, n_classes=11)


def write_pairs(root: Path, job: Job) -> Path:
    """Write JPEG scenes of ADE20K's proportions, whose few objects take any of the classes."""
    rng, n_train = np.random.default_rng(0), job.steps * job.batch_size
    for index in range(n_train + 2):
        scene = draw_scene(index, job.size, job.size * 4 // 3)
        labels = rng.integers(job.n_classes, size=len(CLASSES), dtype=np.uint8)[scene.objects]
        split = "train" if index < n_train else "val"
        for kind, pixels, suffix in (("images", scene.photo, "jpg"), ("masks", labels, "png")):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / kind / split / f"{index}.{suffix}")
    (root / "classes.txt").write_text("".join(f"class{label}\n" for label in range(job.n_classes)))
    return root


class Trainer:
    """A model, its loss and fused AdamW, in the layout and the precision that both rivals get."""

    def __init__(self, model: nn.Module, loss: Any, job: Job, device: torch.device) -> None:
        self.model, self.loss = model.to(device, memory_format=torch.channels_last), loss
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        self.autocast = partial(
            torch.autocast, device.type, torch.bfloat16, job.precision == "bf16"
        )

    def step(self, images: Tensor, masks: Tensor) -> None:
        with self.autocast():
            logits = self.model(images)
        self.loss(logits.float(), masks).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def loss_alone(self, logits: Tensor, masks: Tensor) -> None:
        self.loss(logits.detach().requires_grad_(), masks).backward()


def peer(job: Job, device: torch.device, compiled: bool) -> Trainer:
    model = smp.UPerNet(
        f"tu-{job.backbone}",
        encoder_weights=None,
        decoder_channels=job.width,
        classes=job.n_classes,
    )
    prepare = torch.compile if compiled else lambda function: function
    return Trainer(
        prepare(model), prepare(partial(F.cross_entropy, ignore_index=VOID)), job, device
    )


def config_for(job: Job, data: Path, device: torch.device, compiled: bool) -> Any:
    settings = {
        "data": f"{{batch_size: {job.batch_size}, size: {job.size}, workers: {job.workers}}}",
        "data.path": data,
        "data.cache_mb": 0,
        "augmentation.crop": job.size,
        "model": f"{{backbone: {job.backbone}, width: {job.width}, pretrained: false}}",
        "optimizer.lr": 1e-4,
        "epochs": 2,
        "precision": job.precision,
        "device": device,
        "compile": compiled,
    }
    return fx.load_config(None, [f"{key}={value}" for key, value in settings.items()])


def compare_steps(job: Job, config: Any, device: torch.device, scratch: Path, target: Any) -> None:
    learn, prepare = fx.build_learner(config, scratch), torch.compile if config.compile else None
    parts = [prepare(part) if prepare else part for part in (learn.model, learn.loss_func)]
    trainers = {"smp": peer(job, device, config.compile), "ours": Trainer(*parts, job, device)}
    images, masks = learn.data.one_batch(detach=False, denorm=False, cpu=False)
    images, masks = images.contiguous(memory_format=torch.channels_last), masks.squeeze(1)
    steps = {name: partial(trainer.step, images, masks) for name, trainer in trainers.items()}
    times = race(steps, job.steps, warm_ups=3)
    report("the step", times, ("smp", "ours"), at_least=target)
    memory = {name: peak_megabytes(step, device) for name, step in steps.items()}
    report(
        "its peak memory, beyond the weights and the optimizer", memory, ("ours", "smp"), unit="MB"
    )

    # A trained model's probabilities crowd into one bin, which is the hard case for the histogram.
    logits = torch.randn(len(masks), job.n_classes, *masks.shape[1:], device=device)
    logits.scatter_(1, masks.clamp(max=job.n_classes - 1).unsqueeze(1), 12.0)
    losses = {
        name: partial(trainer.loss_alone, logits, masks) for name, trainer in trainers.items()
    }
    for name, alone in race(losses, job.steps, warm_ups=3).items():
        report(
            f"the loss's fraction, {name}", {"loss": alone, "step": times[name]}, ("loss", "step")
        )


class PeerPairs(Dataset):
    """The files through albumentations, with about the augmentation of our defaults."""

    def __init__(self, root: Path, size: int) -> None:
        self.root, self.images = root, sorted((root / "images" / "train").iterdir())
        crop = A.RandomCrop(size, size, pad_if_needed=True, fill_mask=VOID)
        colour = A.ColorJitter(0.25, 0.2, 0.2, 0, p=1)
        steps = [A.RandomScale((-0.25, 0.33), p=1), crop, A.HorizontalFlip(), colour]
        self.transform = A.Compose([*steps, A.Normalize(), ToTensorV2()])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path = self.images[index]
        photo = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        labels = np.array(Image.open(self.root / "masks" / "train" / f"{path.stem}.png"))
        pair = self.transform(image=photo, mask=labels)
        return pair["image"], pair["mask"]


def peer_rate(job: Job, config: Any, device: torch.device) -> float:
    trainer, pairs = peer(job, device, config.compile), PeerPairs(config.data.path, job.size)
    loader = DataLoader(
        pairs,
        job.batch_size,
        shuffle=True,
        num_workers=job.workers,
        persistent_workers=job.workers > 0,
        pin_memory=device.type == "cuda",
    )

    def epoch() -> None:
        for images, masks in loader:
            images = images.to(device, non_blocking=True, memory_format=torch.channels_last)
            trainer.step(images, masks.to(device, non_blocking=True).long())

    epoch()
    return len(pairs) / seconds_of(epoch)


def own_rate(config: Any, out: Path) -> float:
    learn = fx.build_learner(config, out)
    learn.callback_fns.append(fx.ImagesPerSecond)
    with redirect_stdout(io.StringIO()), fx.ProgressBarCtx(show=False):
        return fx.fit_and_log(learn, **fx.fit_options(config, learn)).history[-1]["images_per_s"]


def run(setting: Setting) -> None:
    device, on_gpu = setting.device, setting.device.type == "cuda"
    job, target = (FULL, 1.5) if on_gpu else (SHRUNK, None)
    if on_gpu:
        fitting = torch.cuda.get_device_properties(device).total_memory // BYTES_PER_IMAGE
        job = job._replace(batch_size=max(min(job.batch_size, fitting), 2))
    data = write_pairs(setting.scratch / "step_data", job)
    for compiled in (False, True) if on_gpu else (False,):
        shape = f"{job.batch_size}x{job.size}x{job.size}"
        how = "both compiled" if compiled else "eager"
        print(f" {job.backbone}, width {job.width}, {shape}, {job.precision}, {how}", flush=True)
        config, out = config_for(job, data, device, compiled), setting.scratch / f"step_{compiled}"
        compare_steps(job, config, device, out, target)
        rates = {"ours": own_rate(config, out), "smp": peer_rate(job, config, device)}
        report("from files, second epoch", rates, ("ours", "smp"), unit="images/s", at_least=target)
    if not on_gpu:
        data = write_pairs(setting.scratch / "default_step_data", DEFAULT)
        for precision in dict.fromkeys(["fp32", precision_on(device, "auto")]):
            job = DEFAULT._replace(precision=precision)
            print(f" the default step, {precision}", flush=True)
            config = config_for(job, data, device, compiled=False)
            compare_steps(job, config, device, setting.scratch / "default_step", 1.5)
