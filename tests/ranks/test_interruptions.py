"""Signals and deaths, with real processes."""

import json
import os
import signal
from pathlib import Path

import pytest
from oracles import assert_same
from processes import (
    DIGITS,
    ROOT,
    checkpoints,
    final_weights,
    finish,
    free_port,
    launcher,
    python,
    start,
    wait_for,
)
from torch.distributed.run import get_args_parser

from kfac_train import cifar, imagenet, lm, preference
from kfac_train.runtime.errors import UsageError

RECIPE = ["-m", "kfac_train.cifar", *DIGITS, "--max-steps", 60, "--checkpoint-steps", 5]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def workers_of(agent):
    tasks = Path(f"/proc/{agent.pid}/task").glob("*/children")
    return [int(pid) for task in tasks for pid in task.read_text().split()]


def test_sigkill_at_random_moments():
    output, _ = python(ROOT / "benchmarks/kill_and_resume.py", "--kills", 2, "--ranks", 1)
    assert "bit-equal" in output


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds workers through /proc")
def test_two_nodes_stop_and_resume_and_torchrun_restarts_by_itself():
    def two_nodes():
        common = launcher(1, free_port()) + ["--nnodes", 2, "--node-rank"]
        return [start(*common, node, *RECIPE, "--log-dir", "nodes") for node in (0, 1)]

    first, second = two_nodes()
    wait_for(lambda: checkpoints("nodes"), first)
    second.send_signal(signal.SIGTERM)
    assert "stopped by a signal" in finish(first, None)[1]
    finish(second, None)
    outputs = [finish(node)[0] for node in two_nodes()]
    assert "Done" in outputs[0] and outputs[1] == ""
    assert 5 <= summary("nodes")["resumed_from_step"] < 60

    agent = start(*launcher(2), "--max-restarts", 1, *RECIPE)
    wait_for(lambda: list(Path().glob("runs/*/checkpoint-0*")), agent)
    os.kill(workers_of(agent)[-1], signal.SIGKILL)
    finish(agent)
    [folder] = Path("runs").iterdir()
    assert 5 <= summary(folder)["resumed_from_step"] < 60
    assert_same(final_weights(folder), final_weights("nodes"))


def test_a_rank_that_goes_silent_ends_the_others():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    flags = [*RECIPE, "--max-steps", 9999, "--log-dir", "run", "--dist-timeout", 15]
    first, second = (start(*flags, RANK=rank, **job) for rank in "01")
    try:
        wait_for(lambda: checkpoints("run"), first)
        with pytest.raises(UsageError, match="in use by another run"):
            cifar.RECIPE.run([*DIGITS, "--log-dir", "run"])
        second.send_signal(signal.SIGSTOP)
        finish(first, None)
        assert first.returncode != 0
    finally:
        for process in (first, second):
            process.kill()


@pytest.mark.parametrize("module", [cifar, imagenet, lm, preference])
def test_torchrun_lets_every_flag_through(module):
    flags = list(module.RECIPE.parser()._option_string_actions)
    assert get_args_parser().parse_args(["-m", "recipe", *flags]).training_script_args == flags
