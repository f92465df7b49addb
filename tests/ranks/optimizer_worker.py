"""KFACOptimizer on real gloo ranks, replicated and sharded, against one process.

The first argument is a folder of checkpoints that a job of another size has written, or is to.
"""

import copy
import math
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from budget import count
from oracles import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from kfac_train import KFAC, KFACOptimizer

BATCH, STEPS, SAVED_AT, BAD_STEP = 13, 20, 7, 6


class Block(nn.Module):
    """Sizes that no number of ranks divides, a fused weight, and one that is found by its use."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix = nn.Parameter(torch.randn(width, width) / 3)
        self.conv = nn.Conv1d(5, 5, 3, padding=1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.conv((q.tanh() * k.sigmoid() + v) @ self.mix)


def new_model(depth=2, width=7):
    torch.manual_seed(0)
    blocks = [Block(width) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(11, width), *blocks, nn.Linear(width, 2)).double()


def sharded(model, mesh=None, **settings):
    for part in (*model[1:-1], model):
        fully_shard(part, mesh=mesh, **settings)
    return model


def with_optimizer(model, **settings):
    return model, KFACOptimizer(model, 0.03, max_rows=None, update_freq=5, **settings)


def train(parts, steps, group=None):
    model, optimizer = parts
    rank, ranks = (
        (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    )
    for step in steps:
        tokens = torch.randint(11, (BATCH, 5), generator=torch.Generator().manual_seed(step))
        own = tokens.tensor_split(ranks)[rank]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(own).flatten(0, 1), own.roll(1, 1).flatten() % 2)
        spoilt = math.nan if step == BAD_STEP and rank == ranks - 1 else 1
        (loss * spoilt * len(own) * ranks / BATCH).backward()
        optimizer.step()
    return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]


def save(parts, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*parts))), checkpoint_id=folder)


def load(parts, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(*parts)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return parts


def check_replicas(expected, rank, ranks):
    weights = train(with_optimizer(DistributedDataParallel(new_model())), range(STEPS))
    assert_close(weights, expected)
    dist.all_gather_object(everyones := [None] * ranks, weights)
    assert_same(everyones[0], everyones[-1])
    # Each rank trains a model of its own.
    own = [dist.new_group([member]) for member in range(ranks)][rank]
    assert_close(train(with_optimizer(new_model(), process_group=own), range(STEPS), own), expected)
    model = new_model()
    if rank == 0:
        preconditioner = KFAC(model, torch.optim.SGD(model.parameters()), process_group=own)
        model(torch.zeros(2, 5).long()).sum().backward()
        assert preconditioner.step()


def check_shards(expected, mesh, folder):
    parts = with_optimizer(sharded(new_model(), mesh))
    train(parts, range(SAVED_AT))
    save(parts, folder)
    options = StateDictOptions(full_state_dict=True)
    full = copy.deepcopy(get_state_dict(*parts, options=options))
    unbroken = train(parts, range(SAVED_AT, STEPS))
    assert_close(unbroken, expected)
    assert all(row.has_rows for row in parts[1].report().layers if row.preconditioned)
    resumed = load(with_optimizer(sharded(new_model(), mesh)), folder)
    assert_same(train(resumed, range(SAVED_AT, STEPS)), unbroken)
    resumed = with_optimizer(sharded(new_model(), mesh))
    set_state_dict(*resumed, model_state_dict=full[0], optim_state_dict=full[1], options=options)
    assert_same(train(resumed, range(SAVED_AT, STEPS)), unbroken)


def check_costs(ranks, whole_bytes):
    def collectives(depth):
        parts, counted = with_optimizer(sharded(new_model(depth))), []
        step = parts[1].step

        def counting():
            with count() as budget:
                step()
            names = budget.by_name
            counted.append(names["alltoall_base_"] + names["allreduce_"])
            assert budget.host_reads == (len(counted) == 1)

        parts[1].step = counting
        train(parts, range(4))
        return counted, parts[1]

    (shallow, _), (deep, optimizer) = collectives(2), collectives(8)
    assert shallow == deep == [5, 4, 4, 3]
    assert state_bytes(optimizer) <= 1.2 * whole_bytes / ranks


def state_bytes(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(getattr(getattr(v, "_local_tensor", v), "nbytes", 0) for v in values)


def check_refusals(ranks):
    model = sharded(new_model())
    with pytest.raises(ValueError, match="KFACOptimizer with fully_shard"):
        KFAC(model, torch.optim.SGD(model.parameters()))
    mesh = init_device_mesh("cpu", (ranks,))
    model = parallelize_module(nn.Linear(12, 12), mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="tensor-parallel.*works with fully_shard"):
        KFACOptimizer(model)


def main():
    expected = train(with_optimizer(new_model()), range(STEPS))
    train(deep := with_optimizer(new_model(8)), [0])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    if Path(sys.argv[1]).exists():
        resumed = load(with_optimizer(sharded(new_model())), sys.argv[1])
        assert_close(train(resumed, range(SAVED_AT, STEPS)), expected)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")) if ranks == 4 else None
    check_shards(expected, mesh, f"saved-on-{ranks}")
    check_costs(ranks, state_bytes(deep[1]))
    if ranks == 2:
        check_replicas(expected, rank, ranks)
        check_refusals(ranks)
        by_columns = {"shard_placement_fn": lambda p: Shard(int(p.shape[1:2] == (8,)))}
        wide = train(with_optimizer(sharded(new_model(width=8), **by_columns)), range(3))
        assert_close(wide, train(with_optimizer(sharded(new_model(width=8))), range(3)))
    dist.destroy_process_group()
    time.sleep(0.2)  # As in `distributed.process_group`.
    print("agreed")


if __name__ == "__main__":
    main()
