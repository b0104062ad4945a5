"""Train fastai's own `unet_learner`, and get a profile, a report and an ONNX file.

    python examples/train_unet.py NAME --data DIR --out DIR [--pretrained] [--bs 8] ...

DIR holds images/{train,val}, 8-bit grey masks/{train,val} as PNG, and classes.txt.
The ONNX file needs the `onnx` extra.
"""

import argparse
from pathlib import Path

from fastai.layers import CrossEntropyFlat
from fastai.vision import SegmentationItemList, get_transforms, imagenet_stats, models, unet_learner

import fastai_ext as fx


def train(args: argparse.Namespace) -> None:
    checked = fx.open_dataset(args.data)  # names any bad file before fastai meets it
    images, masks = args.data / "images", args.data / "masks"
    data = (
        SegmentationItemList.from_folder(images, presort=True)
        .split_by_folder("train", "val")
        .label_from_func(
            lambda path: masks / path.relative_to(images).with_suffix(".png"),
            classes=checked.classes,
        )
        .transform(get_transforms(), size=args.size, tfm_y=True)
        .databunch(bs=args.bs, num_workers=2)
        .normalize(imagenet_stats)
    )
    learn = unet_learner(
        data,
        getattr(models, f"resnet{args.resnet}"),
        pretrained=args.pretrained,  # fastai then freezes the encoder
        train_bn=False,
        loss_func=CrossEntropyFlat(axis=1, ignore_index=checked.ignore_index),
        callback_fns=[fx.SegmentationMetrics, fx.DataTime, *[fx.BnFreeze] * args.pretrained],
        path=args.out,
    )
    options = ("save", "epochs", "start_epoch", "lr", "wd", "load", "no_one_cycle", "pct_start")
    profile = fx.StepProfile(learn)
    given = {name: getattr(args, name) for name in options}
    fx.fit_and_log(learn, "miou", callbacks=[profile], **given)
    print(profile)

    learn.load(args.save)  # the best epoch
    evaluation = fx.evaluate(learn)
    print(evaluation, "See", evaluation.report(args.out / f"{args.save}.html"))
    path = fx.Predictor.from_learner(learn).export_onnx(args.out / f"{args.save}.onnx")
    print(f"{path}:", fx.evaluate(fx.Predictor.load(path), checked["val"]))


if __name__ == "__main__":
    parser = fx.basic_train_parser()
    parser.add_argument("--data", type=Path, required=True, help="the data set's folder")
    parser.add_argument("--out", type=Path, required=True, help="where the CSV and the models go")
    parser.set_defaults(bs=8, lr=1e-3)
    arguments = parser.parse_args()
    if not hasattr(models, f"resnet{arguments.resnet}"):
        parser.error(f"fastai has no resnet{arguments.resnet}; choose 18, 34, 50, 101 or 152")
    try:
        train(arguments)
    except fx.FastaiExtError as error:
        parser.exit(2, f"error: {error}\n")
