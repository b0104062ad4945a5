"""What the hook adds to Python's start, and how soon --help and a second check answer."""

import re
import statistics
import subprocess
import sys

from benchmarks.measure import Setting, race, report


def python(*args: str) -> str:
    return subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, check=True
    ).stderr


def hook_milliseconds() -> float:
    [microseconds] = re.findall(r"(\d+) \| +_fastai_ext_hook", python("-X", "importtime", "-c", ""))
    return int(microseconds) / 1000


def run(setting: Setting) -> None:
    hook = statistics.median(hook_milliseconds() for _ in range(11))
    report("the hook", {"ours": hook, "limit": 2}, ("ours", "limit"), at_most=1)
    times = race({"ours": lambda: python("-m", "fastai_ext", "--help")}, 11)
    report("--help", {**times, "limit": 300}, ("ours", "limit"), at_most=1)
    rivals = {
        "ours": lambda: python("-m", "fastai_ext", "check", str(setting.data)),
        "importing torch": lambda: python("-c", "import torch"),
    }
    times = race(rivals, 3)
    report(
        "check on a set that it has seen", {**times, "limit": 1000}, ("ours", "limit"), at_most=1
    )
    report("the same, against torch's import", times, ("ours", "importing torch"))
