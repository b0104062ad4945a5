"""The commands and their options."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fastai_ext import __version__
from fastai_ext.errors import printable

__all__ = ["parse_arguments"]


def size_or_native(text: str) -> int | str:
    return text if text == "native" else int(text)


def number_or_tuned(text: str) -> float | str:
    return text if text == "tuned" else float(text)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="run the code that a run's config names"
    )


def _add_prediction_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--flip", action="store_true", help="average with the mirror image")
    add(
        "--scales",
        type=float,
        nargs="+",
        default=[1.0],
        metavar="ZOOM",
        help="average over these zooms",
    )
    add("--window", type=int, metavar="SIDE", help="slide a square window over large images")
    add("--overlap", type=float, default=0.25, help="fraction by which windows overlap (0.25)")
    add("--size", type=size_or_native, metavar="N|native", help="shorter side, if not as trained")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    _add_trust(parser)


def _add_precision(parser: argparse.ArgumentParser) -> None:
    choices = ["auto", "fp32", "bf16", "fp16"]
    parser.add_argument("--precision", choices=choices, help="of prediction (the run's, or fp32)")


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="other data than the run's own")
    parser.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="data.KEY=VALUE",
        help="how to read it, as in a config",
    )


def _add_scoring_options(parser: argparse.ArgumentParser, split: str = "val") -> None:
    _add_data_options(parser)
    parser.add_argument("--split", help=f"train, val or test ({split})")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    _add_prediction_options(parser)


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(inline_settings=True)
    _add_trust(parser)
    add = parser.add_argument
    add(
        "settings",
        nargs="*",
        metavar="CONFIG.yaml | KEY.PATH=VALUE",
        help="a config, and changes to it",
    )
    add(
        "--data", type=Path, action="append", metavar="DIR", help="the data set; repeat it for more"
    )
    add("--epochs", type=int, metavar="N", help="number of epochs in all")
    add(
        "--size",
        type=size_or_native,
        metavar="N",
        help="shorter side at which the model sees images",
    )


def _parser() -> argparse.ArgumentParser:
    debug = {"action": "store_true", "help": "show the traceback of an error"}
    parser = argparse.ArgumentParser(
        prog="fastai-ext", description="Train and use segmentation models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--debug", **debug)  # type: ignore[arg-type]
    parser.set_defaults(settings=[], inline_settings=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        subparser.add_argument("--debug", default=argparse.SUPPRESS, **debug)  # type: ignore[arg-type]
        return subparser

    check = command("check", "read every file of a data set, and show what was understood")
    check.set_defaults(inline_settings=True)  # `key=value` words, without --set
    add = check.add_argument
    add("data", type=Path, metavar="DATA", help="a folder, or a list of pairs")
    add("settings", nargs="*", metavar="data.KEY=VALUE", help="how to read it, as in a config")
    add("--json", action="store_true", help="print only JSON")
    add(
        "--overlays", type=Path, metavar="FILE.png", help="write a sheet of masks over their images"
    )

    convert = command("convert", "write a data set as plain images, palette masks and classes.txt")
    convert.set_defaults(inline_settings=True)
    add = convert.add_argument
    add("data", type=Path, metavar="DATA", help="a folder, or a list of pairs")
    add("settings", nargs="*", metavar="data.KEY=VALUE", help="how to read it, as in a config")
    add("--out", type=Path, metavar="DIR", required=True, help="a new or empty folder")

    train = command("train", "train a model, or go on with the run that is in --out")
    _add_training_options(train)
    train.add_argument("--out", type=Path, metavar="RUN", required=True, help="the run's folder")
    add = train.add_argument
    add("--time", metavar="10m", help="end in this time, such as 90s, 10m or 1.5h")
    add("--unlabelled", type=Path, metavar="DIR", help="also learn from these images without masks")
    add("--teacher", type=Path, metavar="RUN", help="the run or exported file that labels them")
    train.add_argument("--profile", action="store_true", help="show where a step's time goes")

    find_lr = command("find-lr", "try rising learning rates, and suggest one")
    _add_training_options(find_lr)
    add = find_lr.add_argument
    add("--out", type=Path, metavar="RUN", default=Path(), help="folder for find_lr.png (.)")
    add("--steps", type=int, metavar="N", default=100, help="number of rates to try (100)")
    add("--json", action="store_true", help="print only JSON")

    add = command("suggest", "choose varied images to label").add_argument
    add("images", type=Path, metavar="DIR", help="a folder of images without masks")
    add("--count", type=int, metavar="N", default=20, help="number of images to choose (20)")
    add("--run", type=Path, metavar="RUN", help="a run or an exported file, to go on from")
    add("--out", type=Path, metavar="DIR", help="copy them into this folder")
    add("--backbone", metavar="NAME", help="the pretrained network that describes the images")
    add("--json", action="store_true", help="print only JSON")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    add("--trust", action="store_true", help="run the code that a run's config names")

    evaluate = command("evaluate", "score a run's best model at the masks' own size")
    evaluate.add_argument("run", type=Path, metavar="RUN", help="a run folder, or an exported file")
    add = evaluate.add_argument
    add("--out", type=Path, metavar="DIR", help="folder for a report and each image's scores")
    add("--tolerance", type=float, metavar="PIXELS", help="of boundary F1 (the run's, or 2)")
    _add_scoring_options(evaluate)
    _add_precision(evaluate)

    audit = command("audit", "rank the pairs whose labels are probably wrong")
    add = audit.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder, or an exported file")
    add("--out", type=Path, metavar="DIR", help="folder for audit.html and audit.csv (the run's)")
    add("--top", type=int, metavar="N", default=40, help="number of pairs on the page (40)")
    _add_scoring_options(audit, "train")

    predict = command("predict", "write a palette mask for each image")
    predict.add_argument("run", type=Path, metavar="RUN", help="a run folder, or an exported file")
    predict.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files or folders")
    predict.add_argument(
        "--out", type=Path, metavar="DIR", required=True, help="folder for the masks"
    )
    predict.add_argument("--overlay", action="store_true", help="also write STEM.overlay.jpg")
    add = predict.add_argument
    add("--confidence", action="store_true", help="also write STEM.confidence.png")
    add = predict.add_mutually_exclusive_group().add_argument
    add(
        "--drafts", choices=["coco", "labelme"], help="also write polygons, to correct in an editor"
    )
    add("--polygons", dest="drafts", action="store_const", const="labelme", help="--drafts labelme")
    add = predict.add_argument
    add("--areas", action="store_true", help="also write areas.csv, with each class's pixels")
    add("--objects", action="store_true", help="also write objects.csv, and any verdicts.csv")
    add("--min-area", type=int, metavar="N", help="least pixels of an object (as the run chose)")
    add("--pixel-size", metavar="LENGTH", help="such as 0.5mm, for the objects' areas")
    _add_prediction_options(predict)
    _add_precision(predict)

    export = command("export", "write a run's best model as one file")
    _add_trust(export)
    add = export.add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a run folder or a safetensors file; several are averaged",
    )
    add("file", type=Path, metavar="FILE", help="model.safetensors or model.onnx")
    add(
        "--threshold",
        type=number_or_tuned,
        metavar="P|tuned",
        help="for two classes, or classes that overlap: the probability from which a pixel has one",
    )
    add(
        "--max-miss-rate",
        type=float,
        metavar="SHARE",
        help="add a rule that rejects images, and misses at most this share of the faulty ones",
    )
    add("--int8", action="store_true", help="quantise an ONNX file, and compare its score and time")
    _add_data_options(export)
    export.set_defaults(split=None)
    add("--dtype", help="of an ONNX file's input: uint8, uint16, int16 or float32 (as trained)")

    compare = command("compare", "tell whether runs differ by more than noise")
    compare.add_argument(
        "baseline", type=Path, metavar="RUN", help="the baseline, whose data is used"
    )
    compare.add_argument(
        "others", type=Path, nargs="+", metavar="RUN", help="the runs to compare with it"
    )
    _add_scoring_options(compare)

    add = command("demo", "train a small model on synthetic scenes, with no network").add_argument
    add("--out", type=Path, metavar="DIR", required=True, help="folder for the scenes and the run")

    add = command("doctor", "show the versions, the device and the patches to fastai").add_argument
    add("--train", action="store_true", help="test the pack on this machine, with small real runs")
    add("--device", default="auto", help="for --train: auto, cpu, cuda, cuda:N or mps")
    add("--json", action="store_true", help="print only JSON")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line, whose `key=value` settings may come before or after its options."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and (not args.inline_settings or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    args.settings = [*args.settings, *rest]
    return args
