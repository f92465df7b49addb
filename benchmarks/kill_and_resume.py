"""Kill a run with SIGKILL at random moments, and compare its end with the unbroken run's.

Every other kill is aimed at a checkpoint that is being written.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

STEPS_PER_KILL = 14


def launch(ranks: int, folder: Path, steps: int) -> list[subprocess.Popen[bytes]]:
    """The processes that torchrun would start, so that all of them can be killed at once."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--dataset digits --model resnet8 --batch-size 32 --max-steps {steps} --device cpu"
    command = [sys.executable, "-m", "kfac_train.cifar", *flags.split(), "--quiet"]
    command += ["--checkpoint-steps", "3", "--log-dir", str(folder)]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    return [
        subprocess.Popen(command, env=os.environ | job | {"RANK": str(r), "OMP_NUM_THREADS": "1"})
        for r in range(ranks)
    ]


def newest(folder: Path) -> Path | None:
    return max(folder.glob("checkpoint-0*.pt"), default=None)


def is_saving(folder: Path) -> bool:
    return any(folder.glob(".partial-*checkpoint*"))


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"the run ended with status {process.returncode} before it could be killed")
        time.sleep(0.0005)


def kill_once(ranks: int, folder: Path, steps: int, aim_at_save: bool) -> bool:
    """Returns whether a checkpoint was left half written."""
    before = newest(folder)
    processes = launch(ranks, folder, steps)
    try:
        wait_until(lambda: newest(folder) != before, processes[0])
        time.sleep(random.uniform(0, 0.06))
        if aim_at_save:
            wait_until(lambda: is_saving(folder), processes[0])
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL)
        for process in processes:
            process.wait()
    return is_saving(folder)


def run_to_end(ranks: int, folder: Path, steps: int) -> dict[str, torch.Tensor]:
    if any([process.wait() for process in launch(ranks, folder, steps)]):  # noqa: C419
        sys.exit("a run failed")
    return torch.load(str(newest(folder)), weights_only=True)["model"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    random.seed(0)
    steps = STEPS_PER_KILL * options.kills + 60
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as scratch:
            whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
            expected = run_to_end(ranks, whole, steps)
            saves = sum(kill_once(ranks, broken, steps, n % 2 == 1) for n in range(options.kills))
            actual = run_to_end(ranks, broken, steps)
        if not all(torch.equal(actual[name], expected[name]) for name in expected):
            sys.exit(f"{ranks} ranks: the weights differ")
        print(f"{ranks} ranks, {options.kills} kills, {saves} during a save: bit-equal")


if __name__ == "__main__":
    main()
