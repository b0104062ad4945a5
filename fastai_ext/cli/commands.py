"""What each command does. Only those that train import fastai."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

from fastai_ext.cli.tables import (
    CHECK_HEADER,
    check_row,
    comparison_table,
    machine_table,
    score_table,
)
from fastai_ext.data.convert import check_destination, write_dataset
from fastai_ext.data.synthetic import write_scenes
from fastai_ext.devices import cuda_fault
from fastai_ext.doctor.machine import describe_machine
from fastai_ext.errors import ConfigError, DataError, InputError
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.config import load_config
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.schema import Config
from fastai_ext.experiment.scoring import compare_runs, evaluate_run
from fastai_ext.inference.batch import plan_outputs, predict_files
from fastai_ext.report.dataset import describe, summarise
from fastai_ext.report.pictures import write_overlay_sheet

__all__ = ["COMMANDS"]

_DEMO_SETTINGS = (
    *("model.backbone=resnet10t", "model.pretrained=false", "model.width=32", "epochs=8"),
    *("data.batch_size=8", "augmentation.crop=96", "optimizer.lr=6e-3"),
)


def _show(
    args: Namespace, work: Callable[[], dict[str, Any]], as_text: Callable[[Any], str]
) -> None:
    """Print the result of `work`. With --json, nothing else reaches standard output."""
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = work()
    print(json.dumps(result, indent=2) if args.json else as_text(result))


def _prediction_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("flip", "scales", "window", "overlap", "size")}


def _data_settings(args: Namespace) -> list[str]:
    return [word if word.startswith("data.") else f"data.{word}" for word in args.settings]


def _scoring_options(args: Namespace) -> dict[str, Any]:
    return {
        "data": args.data,
        "settings": _data_settings(args),
        "split": args.split,
        "device": args.device,
        **_prediction_options(args),
    }


def check(args: Namespace) -> None:
    def work() -> dict[str, Any]:
        dataset = open_data(load_config(None, _data_settings(args)), root=args.data)
        if args.overlays:
            if args.overlays.exists() and args.overlays.resolve().is_relative_to(
                dataset.root.resolve()
            ):
                raise InputError(f"{args.overlays} is among the data. Name a file elsewhere.")
            write_overlay_sheet(args.overlays, dataset[next(iter(dataset))], dataset.palette)
            print(f"Wrote {args.overlays}")
        return summarise(dataset)

    try:
        _show(args, work, describe)
    except DataError as error:
        if args.json:
            print(json.dumps({"faults": [fault._asdict() for fault in error.faults]}, indent=2))
        raise


def convert(args: Namespace) -> None:
    out = args.out.expanduser()
    check_destination(out, [args.data.expanduser()])  # before the scan, which may take minutes
    dataset = open_data(load_config(None, _data_settings(args)), root=args.data)
    print(dataset)
    print(f"Wrote {write_dataset(dataset, out)} image(s), their masks and classes.txt to {out}")


def _train(config: Config, out: Path) -> None:
    from fastai_ext.experiment.train import train

    if (evaluation := train(config, out)) is not None:
        folder = RunFolder(out)
        print(f"\n{score_table(evaluation.as_dict())}\n")
        print(f"CSV:         {folder.csv_path}")
        print(f"Best model:  {folder.best_path}, and as a predictor {folder.predictor_path}")
        print(f"Predictions: {folder.picture_path}")
        print(f"Report:      {folder.report_path}")


def train(args: Namespace) -> None:
    files = [word for word in args.settings if "=" not in word or Path(word).is_file()]
    if len(files) > 1:
        raise ConfigError(f"Expected one config file, and settings as key=value, but got {files}.")
    if files and Path(files[0]).is_dir():
        raise ConfigError(
            f"{files[0]} is a folder, not a config file. For data, write --data {files[0]}."
        )
    flags = {"data.path": args.data, "epochs": args.epochs, "data.size": args.size}
    settings = [f"{key}={value}" for key, value in flags.items() if value is not None]
    settings += [word for word in args.settings if word not in files]
    _train(load_config(files[0] if files else None, settings), args.out)


def demo(args: Namespace) -> None:
    print(
        "Generating street-like scenes. They are synthetic, so the scores say nothing of real ones."
    )
    data = write_scenes(args.out / "synthetic_scenes")
    _train(load_config(None, [f"data.path={data}", *_DEMO_SETTINGS]), args.out)


def evaluate(args: Namespace) -> None:
    _show(args, lambda: evaluate_run(args.run, **_scoring_options(args)), score_table)


def compare(args: Namespace) -> None:
    runs = [args.baseline, *args.others]
    _show(args, lambda: compare_runs(runs, **_scoring_options(args)), comparison_table)


def predict(args: Namespace) -> int:
    predictor = RunFolder(args.run).predictor(args.device)
    plan = plan_outputs(args.images, args.out, predictor.preprocessing.bands)
    failures = 0
    for fault in predict_files(predictor, plan, overlays=args.overlay, **_prediction_options(args)):
        print(f"error: {fault.file} {fault.finding}", file=sys.stderr)
        failures += 1
    print(f"Wrote {len(plan) - failures} of {len(plan)} mask(s) to {args.out}")
    return 1 if failures else 0


def export(args: Namespace) -> None:
    if args.file.is_dir():
        raise InputError(f"{args.file} is a folder. Name a file, such as model.safetensors.")
    if args.file.exists() and args.file.suffix != ".safetensors":
        raise InputError(f"{args.file} is there already. Remove it, or name another file.")
    print(f"Wrote {RunFolder(args.run).predictor('cpu').save(args.file)}")


def doctor(args: Namespace) -> int:
    found = describe_machine()
    if not args.json:
        print(machine_table(found, with_patches=not args.train), flush=True)
    if args.train:
        found |= _checkup(args)
    if args.json:
        print(json.dumps(found, indent=2))
    return int(any(row["result"] == "failed" for row in found.get("checks", ())))


def _checkup(args: Namespace) -> dict[str, Any]:
    from fastai_ext.doctor.checkup import Outcome, run_checks

    device, rows = choose_device(args.device), []
    fault = cuda_fault() if args.device == "auto" else None
    unusable = [Outcome("start CUDA", "failed", reason=fault)] if fault else []
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        print(f"\nChecking {device}. Compiling can take minutes for each precision.\n")
        print(CHECK_HEADER, flush=True)
        for outcome in chain(unusable, run_checks(device, debug=args.debug)):
            rows.append(outcome._asdict())
            print(check_row(rows[-1]), flush=True)
    return {"device": str(device), "checks": rows}


# By the names that `arguments` gives them. Each returns its exit status, or None for 0.
COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "check": check,
    "convert": convert,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "compare": compare,
    "demo": demo,
    "doctor": doctor,
}
