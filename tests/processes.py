"""Run test code in other processes."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"

# Children fork from a server that has imported the slow libraries, but not fastai.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torchvision",
        "timm",
        "pandas",
        "scipy.stats",
        "matplotlib.pyplot",
        "pytest",
    ]
)


def _run(log, environment, seed, function, args):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    os.setpgid(0, 0)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args)


class Child:
    """`function(*args)` in a process of its own, with its output in the file `log`."""

    def __init__(self, log, function, *args, **environment):
        self.log = Path(log)
        environment = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], **environment}
        seed = random.getrandbits(32)  # another for each child, and the same in each run of a test
        self.process = _CONTEXT.Process(target=_run, args=(log, environment, seed, function, args))
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    def wait(self):
        self.process.join(240)
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
            raise AssertionError(f"The child hung:\n{self.output}")
        return self.process.exitcode

    def succeeds(self):
        assert self.wait() == 0, self.output
        return self


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(folder, world_size, function, *args):
    """Start ranks with torchrun's variables, but no agent that would end those that hang."""
    shared = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    return [
        Child(
            folder / f"rank{rank}.txt",
            function,
            *args,
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            **shared,
        )
        for rank in range(world_size)
    ]


def run_ranks(folder, world_size, function, *args):
    return [rank.succeeds() for rank in start_ranks(folder, world_size, function, *args)]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def python(*args, cwd=ROOT, **environment):
    """Start a new interpreter."""
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=280)
    assert process.returncode == 0, output
    return output


def torchrun(*args, port=None, nodes=1, node=0, ranks=2):
    return python(
        *("-m", "torch.distributed.run", f"--nnodes={nodes}", f"--node-rank={node}"),
        *(f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        f"--master-port={port or free_port()}",
        *args,
    )
