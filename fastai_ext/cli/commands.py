"""What each command does. Only those that train import fastai."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

from fastai_ext.base.devices import cuda_fault
from fastai_ext.base.files import atomic_write
from fastai_ext.cli import outputs
from fastai_ext.cli.tables import (
    CHECK_HEADER,
    audit_table,
    check_row,
    comparison_table,
    machine_table,
    rate_summary,
    score_table,
)
from fastai_ext.data.convert import check_destination, write_dataset
from fastai_ext.doctor.machine import describe_machine
from fastai_ext.errors import ConfigError, DataError, InputError, printable
from fastai_ext.experiment.audit import audit_run
from fastai_ext.experiment.comparison import compare_runs
from fastai_ext.experiment.components import choose_device
from fastai_ext.experiment.config import load_config
from fastai_ext.experiment.datasets import open_data
from fastai_ext.experiment.exporting import export_run
from fastai_ext.experiment.folder import RunFolder
from fastai_ext.experiment.scoring import evaluate_run
from fastai_ext.inference.batch import plan_outputs, predict_files
from fastai_ext.report.audit_files import AUDIT_FILES
from fastai_ext.report.dataset import describe, summarise
from fastai_ext.report.pictures import write_overlay_sheet
from fastai_ext.report.score_files import SCORE_FILES

__all__ = ["COMMANDS"]

_DEMO_SETTINGS = (
    *("model.backbone=resnet10t", "model.pretrained=false", "model.width=32", "epochs=8"),
    *("data.batch_size=8", "augmentation.crop=96", "optimizer.lr=6e-3"),
)


def _say(text: object) -> None:
    """Print text that may hold the user's names."""
    print(printable(str(text), keep="\n"))


def _show(
    args: Namespace, work: Callable[[], dict[str, Any]], as_text: Callable[[Any], str]
) -> None:
    """Print the result of `work`. With --json, nothing else reaches standard output."""
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = work()
    _say(json.dumps(result, indent=2) if args.json else as_text(result))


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
        "trust": args.trust,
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
            _say(f"Wrote {args.overlays}")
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
    _say(dataset)
    _say(f"Wrote {write_dataset(dataset, out)} image(s), their masks and classes.txt to {out}")


def _train(file: Path | None, overrides: list[str], out: Path, *, trust: bool = False) -> None:
    from fastai_ext.experiment.train import train

    if (evaluation := train(file, overrides, out, trust=trust)) is not None:
        folder = RunFolder(out)
        _say(f"\n{score_table(evaluation.as_dict())}\n")
        _say(f"CSV:         {folder.csv_path}")
        _say(f"Best model:  {folder.best_path}, and as a predictor {folder.predictor_path}")
        _say(f"Predictions: {folder.picture_path}")
        _say(f"Report:      {folder.report_path}")


def _data_override(path: Path) -> str:
    return f"data.path={os.path.abspath(path.expanduser())}"  # so "[a]" and "null" stay names


def _file_and_overrides(args: Namespace) -> tuple[Path | None, list[str]]:
    files = [word for word in args.settings if "=" not in word or os.path.isfile(word)]
    if len(files) > 1:
        raise ConfigError(f"Expected one config file, and settings as key=value, but got {files}.")
    if files and os.path.isdir(files[0]):
        raise ConfigError(
            f"{files[0]} is a folder, not a config file. For data, write --data {files[0]}."
        )
    flags = {"epochs": args.epochs, "data.size": args.size}
    overrides = [] if args.data is None else [_data_override(args.data)]
    overrides += [f"{key}={value}" for key, value in flags.items() if value is not None]
    overrides += [word for word in args.settings if word not in files]
    return Path(files[0]) if files else None, overrides


def train(args: Namespace) -> None:
    _train(*_file_and_overrides(args), args.out, trust=args.trust)


def find_lr(args: Namespace) -> None:
    def work() -> dict[str, Any]:
        from fastai_ext.experiment.rate_search import search_rates

        outputs.claim(path := args.out / "find_lr.png", outputs.is_curve, "choose another --out")
        search = search_rates(*_file_and_overrides(args), args.out, args.steps, trust=args.trust)
        with atomic_write(path) as file:
            search.plot().savefig(file, format="png", metadata={"Comment": outputs.CURVE_SIGNATURE})
        return {"suggested": search.suggestion(), "curve": str(path), **vars(search)}

    _show(args, work, rate_summary)


def demo(args: Namespace) -> None:
    print(
        "Generating street-like scenes. They are synthetic, so the scores say nothing of real ones."
    )
    data = outputs.demo_scenes(args.out / "synthetic_scenes")
    _train(None, [_data_override(data), *_DEMO_SETTINGS], args.out)


def evaluate(args: Namespace) -> None:
    if (out := args.out) is not None and RunFolder(out).is_run():
        raise InputError(f"{out} is a run, with a report of its own. Try --out {out / 'scores'}.")
    files = [] if out is None else outputs.claim_files(out, SCORE_FILES)
    options = {"tolerance": args.tolerance, "out": args.out, **_scoring_options(args)}
    options["precision"] = args.precision
    _show(args, lambda: evaluate_run(args.run, **options), score_table)
    if files and not args.json:
        _say(f"\nWrote {' and '.join(map(str, files))}")


def audit(args: Namespace) -> None:
    out = args.out or (args.run.parent if args.run.is_file() else args.run)
    files = outputs.claim_files(out, AUDIT_FILES)
    options = {"top": args.top, **_scoring_options(args)}
    _show(args, lambda: audit_run(args.run, out, **options), audit_table)
    if not args.json:
        _say(f"\nWrote {' and '.join(map(str, files))}")


def compare(args: Namespace) -> None:
    runs = [args.baseline, *args.others]
    _show(args, lambda: compare_runs(runs, **_scoring_options(args)), comparison_table)


def predict(args: Namespace) -> int:
    predictor = RunFolder(args.run, trust=args.trust).predictor(args.device)
    predictor.precision = args.precision or predictor.precision
    extras = {"confidence": args.confidence, "polygons": args.polygons}
    plan = plan_outputs(args.images, args.out, predictor.preprocessing.bands, **extras)
    areas, options = args.out / "areas.csv" if args.areas else None, _prediction_options(args)
    failures = 0
    for fault in predict_files(
        predictor, plan, overlays=args.overlay, areas=areas, **extras, **options
    ):
        print(printable(f"error: {fault.file} {fault.finding} {fault.remedy}"), file=sys.stderr)
        failures += 1
    _say(f"Wrote {len(plan) - failures} of {len(plan)} mask(s) to {args.out}")
    if areas:
        _say(f"Wrote {areas}")
    return 1 if failures else 0


def export(args: Namespace) -> None:
    outputs.claim(args.file, outputs.is_export, "name a file such as model.safetensors")
    options = {"threshold": args.threshold, "dtype": args.dtype, "trust": args.trust}
    _say(f"Wrote {export_run(args.run, args.file, **options)}")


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
    "find-lr": find_lr,
    "evaluate": evaluate,
    "audit": audit,
    "predict": predict,
    "export": export,
    "compare": compare,
    "demo": demo,
    "doctor": doctor,
}
