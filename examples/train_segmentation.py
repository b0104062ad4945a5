"""Train a UPerNet, with the pack's pieces attached to a stock fastai Learner by hand.

    python examples/train_segmentation.py NAME --data DIR --out DIR [--pretrained] [--bs 8] ...

DIR holds images/{train,val}, masks/{train,val} and classes.txt; 255 in a mask is unlabelled.
It runs on CUDA where there is one, and unchanged under `torchrun --nproc-per-node N`.
"""

import argparse
from pathlib import Path

from fastai.basic_data import DataBunch
from fastai.basic_train import Learner

import fastai_ext as fx


def make_parser() -> argparse.ArgumentParser:
    parser = fx.basic_train_parser()
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the data set's folder")
    add("--out", type=Path, required=True, help="where NAME.csv and models/NAME.pth go")
    add("--width", type=int, default=256, help="channels of the decoder")
    add("--val-size", type=int, help="shorter side in validation, if not that of training")
    add("--freeze-bn", action="store_true", help="keep the backbone's batch-norm statistics")
    add("--workers", type=int, default=2, help="loader processes")
    add("--seed", type=int, default=0, help="seed of the weights, the order and the sizes")
    add("--resume", action="store_true", help="continue from the newest checkpoint")
    return parser


def build_learner(args: argparse.Namespace, dataset: fx.SegmentationData) -> Learner:
    n_classes, void = len(dataset.classes), dataset.ignore_index
    fx.seed_everything(args.seed)
    model = fx.UPerNet(
        n_classes, f"resnet{args.resnet}", width=args.width, pretrained=args.pretrained
    )

    # timm's weights expect their own normalisation, and not the adapter's Caffe-style input.
    normalise = model.preprocessing if args.pretrained else fx.UperNetAdapter(resize="never")
    data = DataBunch.create(
        dataset["train"],
        dataset["val"],
        bs=args.bs,
        val_bs=1,
        num_workers=args.workers,
        dl_tfms=[normalise],
    )
    # Training scales the longer side, and validation the shorter: this shows objects equally large.
    height, width = dataset["train"][0][1].shape
    val_size = args.val_size or args.size * min(height, width) // max(height, width)
    fx.set_collates(
        data,
        train=fx.ScaleJitter(
            [round(args.size * scale) for scale in (0.875, 1, 1.125)], pad_label=void
        ),
        valid=fx.UperNetValResize(short_size=val_size, max_size=4 * val_size),
    )

    loss = fx.CrossEntropyLoss(ignore_index=void)  # resizes the logits to each mask's own size
    learn = Learner(data, model, loss_func=loss, layer_groups=model.layer_groups(), path=args.out)
    learn.callbacks += [
        fx.SegmentationMetrics(learn, n_classes, ignore_index=void),
        fx.DataTime(learn),
    ]
    if args.freeze_bn:
        learn.callbacks.append(fx.BnFreeze(model.backbone, all_layers=True))
    return learn


def train(args: argparse.Namespace) -> None:
    dataset = fx.open_dataset(args.data)  # reads every file now, rather than fail in epoch 3
    learn = build_learner(args, dataset)
    confusion = fx.ConfusionMatrixClbk(len(dataset.classes), ignore_index=dataset.ignore_index)
    result = fx.fit_and_log(
        learn,
        "miou",
        save=args.save,
        epochs=args.epochs,
        start_epoch=args.start_epoch,
        lr=args.lr,
        wd=args.wd,
        load=args.load,
        no_one_cycle=args.no_one_cycle,
        pct_start=args.pct_start,
        resume=args.resume,
        seed=args.seed,
        callbacks=[confusion],
    )
    if fx.is_main_process() and confusion.matrix.any():  # a finished run trains nothing
        print("IoU in the last epoch:")
        for name, iou in zip(dataset.classes, confusion.cm.iou, strict=True):
            print(f"  {name:<24}{100 * iou:5.1f}")
        print(f"Best mIoU {100 * result.best_score:.1f} in epoch {result.best_epoch}")
        print(f"The best model is {result.best_path}")


if __name__ == "__main__":
    parser = make_parser()
    args = parser.parse_args()
    if args.bs < 1 or args.size < 32 or args.workers < 0:
        parser.error("--bs must be 1 or more, --size 32 or more, and --workers 0 or more")
    try:
        with fx.process_group():  # keeps torchrun's ranks known after the fit, for the summary
            train(args)
    except fx.FastaiExtError as error:
        parser.exit(2, f"error: {error}\n")
