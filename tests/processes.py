"""Running real processes."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
DIGITS = ["--dataset", "digits", "--model", "resnet8", "--batch-size", "32", "--device", "cpu"]
PATIENCE_SECONDS = 300


def start(*arguments, **environment):
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """Wait, check the exit status unless it is `None`, and return (stdout, stderr)."""
    try:
        output = process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.terminate()
    assert status in (None, process.returncode), (process.returncode, *output)
    return output


def python(*arguments, status=0, **environment):
    return finish(start(*arguments, **environment), status)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(ranks, port=None):
    loopback = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", *loopback, "--nproc-per-node", ranks]


def torchrun(ranks, *arguments, status=0):
    return python(*launcher(ranks), *arguments, status=status)


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoint-0*.pt"))


def final_weights(folder):
    return torch.load(checkpoints(folder)[-1], weights_only=True)["model"]
