"""Run work in a process of its own, whose peak memory is that work's alone."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

# Importing fastai asks whether CUDA is available, which otherwise denies it to forked children.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Children fork from a server that has done the slow imports, and nothing else.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["fastai.vision", "fastai_ext.runs.training", "torch._dynamo"])


def _with_peak(work: Callable[..., Any], args: tuple) -> tuple[Any, float]:
    result, peak = work(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (2**20 if sys.platform == "darwin" else 2**10)


def alone(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the result of `work(*args)`, and its process's peak resident megabytes."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_with_peak, work, args).result()
