"""Sharded runs on the same global batches, on one, two and three real ranks."""

import contextlib
import itertools
import math
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import free_port
from torch import nn
from torch.utils.data import TensorDataset
from toys import Flowing, SignalAt, fit

from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints import run_folder, sharded
from kfac_train.training.learner import Learner

OPTIMIZERS = ["adamw", "muon", "kfac"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(7), nn.Linear(7, 21), nn.Linear(7, 7)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.out(query * key.tanh() + value)


class Net(nn.Module):
    """No side divides by two or three, and the head is tied. tests/fixtures/format-2 holds one."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.blocks = nn.Sequential(Block(), Block())
        self.head.weight = self.tokens.weight
        self.register_buffer("positions", torch.arange(4.0)[:, None] / 4, persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        for block in self.blocks:
            nn.init.normal_(block.out.weight, std=0.01)

    def forward(self, tokens):
        spoiled = torch.where((tokens == 10).all(), math.nan, 1.0)
        return self.head(self.blocks(self.tokens(tokens) + self.positions)) * spoiled


def text(rows):
    tokens = torch.randint(10, (rows, 4), generator=torch.Generator().manual_seed(rows))
    return TensorDataset(tokens, (3 * tokens + 1) % 11)


def train(folder, optimizer, data=None, **settings):
    ranks, parts = distributed.planned_world_size(), 2 if optimizer == "adamw" else 1
    settings = {
        "parallel": "fsdp",
        "batch_size": 12 // ranks // parts,
        "batches_per_allreduce": parts,
        "val_batch_size": 1,
        "max_steps": 20,
        "lr": 0.02,
        "clip_grad_norm": 1.0,
        "ema_decay": 0.5,
        "criterion": "token_cross_entropy",
    } | settings
    model = lambda: Net().double()  # noqa: E731
    return fit(folder, model, data or text(96), text(2), optimizer=optimizer, **settings)


def everything(ranks):
    for name in OPTIMIZERS:
        train(f"{name}-{ranks}", name)
        if ranks == 2:
            with contextlib.suppress(SystemExit):
                stop = [SignalAt(10)] if distributed.rank() == 1 else []
                train(f"{name}-resumed-2", name, callbacks=stop)
            for other in (1, 3) if distributed.rank() == 0 else ():
                shutil.copytree(f"{name}-resumed-2", f"{name}-resumed-{other}")
        train(f"{name}-resumed-{ranks}", name)
    train(f"adamw-{ranks}", "adamw", eval_only=True)
    train(f"meta-{ranks}", "adamw", meta_init=True, activation_checkpointing=True, max_steps=2)
    train(f"stream-{ranks}", "adamw", Flowing(text(50)), max_steps=6)
    if ranks == 2:
        with pytest.raises(UsageError, match="streams differ"):
            train("dealt-twice", "adamw", Flowing(text(50 + distributed.rank())))
    spoiled = text(6)
    spoiled.tensors[0][5] = 10
    one_each = {"batch_size": 1, "batches_per_allreduce": 3 // ranks, "max_steps": 4}
    if ranks != 2:
        train(f"bad-{ranks}", "muon", spoiled, **one_each)


def killed_and_restarted(name):
    """Each attempt dies at the next of the places below, most of them in the middle of a save."""
    places = [(sharded.dcp, "save"), (sharded, "_checksum"), (sharded, "_link")]
    places += [(sharded.shutil, "rmtree"), (run_folder, "write_checkpoint"), (sharded, "_replace")]
    places += [(Learner, "step"), (Learner, "evaluate"), (run_folder, "remove"), (Path, "rename")]

    def attempt(owner, function):
        real, calls = getattr(owner, function), itertools.count(1)

        def deadly(*args, **keywords):
            result = real(*args, **keywords)
            if next(calls) == 2 and distributed.rank() == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(owner, function, deadly)
        finish()

    def finish():
        train("killed", name, max_steps=10, checkpoint_steps=1, val_steps=1, keep_checkpoints=1)

    for place in places:
        assert on_ranks(2, attempt, *place) == -signal.SIGKILL, place
    assert on_ranks(2, lambda: (finish(), train("spared", name, max_steps=10))) == 0


def on_ranks(ranks, work, *args):
    """Forking saves importing torch for each. Returns rank 0's status, and ends the others."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))

    def rank(number):
        os.environ["RANK"] = str(number)
        with distributed.process_group(torch.device("cpu"), None, 60):
            work(*args)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=rank, args=(number,)) for number in range(ranks)]
    for process in processes:
        process.start()
    processes[0].join()
    for process in processes[1:]:
        process.kill()
        process.join()
    return processes[0].exitcode


if __name__ == "__main__":
    import torch._dynamo
    import torch.utils.tensorboard

    # Whether a CPU rounds the orthogonalisation to bfloat16 is not under test.
    torch.cpu._is_avx512_bf16_supported = lambda: False
    for ranks in (2, 3, 1):
        assert on_ranks(ranks, everything, ranks) == 0
    killed_and_restarted(OPTIMIZERS[-1])
