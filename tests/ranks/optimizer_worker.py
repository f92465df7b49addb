"""KFACOptimizer on real gloo ranks, replicated and sharded, against one process.

Each check that passes prints its name. Later jobs load the checkpoints of earlier ones.
"""

import copy
import gc
import math
from typing import NamedTuple
from unittest import mock

import pytest
import relation_checks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from budget import count
from forking import on_ranks
from optimizer_runs import held_bytes
from oracles import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from kfac_train import KFAC, KFACOptimizer
from kfac_train.optimizer import ladder

BATCH, STEPS, SAVED_AT, BAD_STEP = 13, 9, 6, 3
SETTINGS = {"max_rows": None, "update_freq": 4}


class Case(NamedTuple):
    rung: str = "top"
    lr: float | None = 0.01
    dtype: torch.dtype = torch.float64

    def __str__(self):
        return f"{self.rung}-{self.lr}-{self.dtype}"


EXACT = [Case("top", 0.01), Case("low", None)]
ROUNDED = [Case("top", None, torch.float32), Case("low", 0.01, torch.bfloat16)]


class Block(nn.Module):
    """Sizes that no number of ranks divides, a fused weight, and one that is found by its use."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix = nn.Parameter(torch.randn(width, width) / width)
        self.conv = nn.Conv1d(5, 5, 3, padding=1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return x + self.conv((q.tanh() * k.sigmoid() + v) @ self.mix)


def new_model(dtype=torch.float64, depth=1, width=13):
    torch.manual_seed(0)
    blocks = [Block(width) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(23, width), *blocks, nn.Linear(width, 2)).to(dtype)


def alone(model):
    return model


def sharded(model, mesh=None, **settings):
    for part in (*model[1:-1], model):
        fully_shard(part, mesh=mesh, **settings)
    return model


def let_batches_pay_for(rung):
    """It stands for a very large batch, or a very small one."""
    ladder.RANKS, ladder.FLOPS_ALWAYS_ALLOWED, ladder.FLOPS_PER_RANK = (3, 2), 0, 1
    ladder.SHARE_OF_PASSES = math.inf if rung == "top" else 0


def build(case, wrap=alone, by_parameters=False, **settings):
    let_batches_pay_for(case.rung)
    model = wrap(new_model(case.dtype))
    first = model.parameters() if by_parameters else model
    return model, KFACOptimizer(first, case.lr, **SETTINGS | settings)


def whole(tensor):
    return getattr(tensor, "full_tensor", tensor.clone)().detach()


def weights(model):
    return [whole(parameter) for parameter in model.parameters()]


def train(parts, steps, share=None, bad_step=BAD_STEP):
    """`share` is (this rank's part of each batch, the number of parts)."""
    model, optimizer = parts
    rank, ranks = share or (dist.get_rank(), dist.get_world_size())
    for step in steps:
        tokens = torch.randint(23, (BATCH, 5), generator=torch.Generator().manual_seed(step))
        own = tokens.tensor_split(ranks)[rank]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(own).flatten(0, 1), own.roll(1, 1).flatten() % 2)
        spoilt = math.nan if step == bad_step and rank == ranks - 1 else 1
        (loss * spoilt * len(own) * ranks / BATCH).backward()
        optimizer.step()
    return weights(model)


def save(parts, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*parts))), checkpoint_id=folder)


def load(parts, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(*parts)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return parts


def for_another_batch(case):
    return case._replace(rung="low" if case.rung == "top" else "top")


def assert_as_one_process(found, case):
    expected = torch.load(f"{case}.pt")
    if case.dtype == torch.float64:
        assert_close(found, expected, rtol=0, atol=1e-6)
        return
    moves = [
        torch.cat([(a.double() - b).flatten() for a, b in zip(own, weights(new_model(case.dtype)))])
        for own in (found, expected)
    ]
    tolerance = 0.01 if case.dtype == torch.float32 else 0.25
    assert (moves[0] - moves[1]).norm() < tolerance * moves[1].norm()


def assert_same_on_all_ranks(value):
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), value)
    for other in everyones:
        assert_same(other, value)


def passed(name):
    if dist.get_rank() == 0:
        print(f"passed: {name}")


def one_process():
    for case in EXACT + ROUNDED:
        torch.save(train(parts := build(case), range(STEPS)), f"{case}.pt")
        assert any(rule.startswith("rank") for rule in parts[1].report().rules) == (
            case.rung == "low"
        )


def check_job(case, wrap, name):
    """It takes one process's steps, and each kind of checkpoint resumes it exactly."""
    folder, parts = f"{name}-{case}", build(case, wrap)
    train(parts, range(SAVED_AT))
    save(parts, folder)
    options = StateDictOptions(full_state_dict=True)
    full = copy.deepcopy(get_state_dict(*parts, options=options))
    unbroken = train(parts, range(SAVED_AT, STEPS))
    assert_as_one_process(unbroken, case)
    states = parts[1].state_dict()["state"].values()
    values = [whole(v) if torch.is_tensor(v) else v for own in states for v in own.values()]
    assert_same_on_all_ranks([unbroken, values])
    if case.dtype == torch.float32:  # It is saved just as float64 is.
        return

    resumed = load(build(for_another_batch(case), wrap, by_parameters=True), folder)
    assert_same(train(resumed, range(SAVED_AT, STEPS)), unbroken)
    resumed = build(for_another_batch(case), wrap)
    options.broadcast_from_rank0 = True
    full = full if dist.get_rank() == 0 else ({}, {})
    set_model_state_dict(resumed[0], full[0], options=options)
    set_optimizer_state_dict(*resumed, full[1], options=options)
    assert_same(train(resumed, range(SAVED_AT, STEPS)), unbroken)


def check_resumes_from(name, wrap):
    for case in EXACT:
        resumed = load(build(for_another_batch(case), wrap), f"{name}-{case}")
        assert_as_one_process(train(resumed, range(SAVED_AT, STEPS)), case)


def check_rank_0_saves_alone():
    case = EXACT[1]
    train(parts := build(case, DistributedDataParallel), range(SAVED_AT))
    if dist.get_rank() == 0:
        torch.save([part.state_dict() for part in parts], "rank-0.pt")
        str(parts[1].report())
    dist.barrier()
    resumed = build(case, DistributedDataParallel)
    for part, state in zip(resumed, torch.load("rank-0.pt", weights_only=True)):
        part.load_state_dict(state)
    assert_same(*(train(own, range(SAVED_AT, STEPS)) for own in (resumed, parts)))


def check_diagnostics_name_every_layer(own_group):
    found = []
    for wrap, group, share in ((alone, own_group, (0, 1)), (DistributedDataParallel, None, None)):
        parts = build(EXACT[0], wrap, process_group=group)
        train(parts, [0], share)
        if dist.get_rank() == 0:
            parts[1].request_diagnostics()
        train(parts, [1], share)
        found.append({k: v for k, v in parts[1].diagnostics().items() if "seconds" not in k})
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def check_stacks_of_several_weights(own_group):
    let_batches_pay_for("low")
    model = new_model(depth=3)
    optimizer = KFACOptimizer(model, process_group=own_group, **SETTINGS)
    expected = train((model, optimizer), range(3), (0, 1))
    for wrap in (DistributedDataParallel, sharded):
        model = wrap(new_model(depth=3))
        found = train((model, KFACOptimizer(model, **SETTINGS)), range(3))
        assert_close(found, expected, rtol=0, atol=1e-8)


def check_unequal_gradients(own_group):
    """Each rank trains a model of its own, and they stop at different steps."""
    rank, case = dist.get_rank(), EXACT[1]
    found = []
    for group in (None, own_group):
        parts = build(case, process_group=group)
        train(parts, [0], (0, 1), bad_step=0)  # A gradient of NaN says nothing about the ranks.
        found.append(train(parts, range(1, 4 + 2 * rank), (rank, 2), bad_step=None))
    assert_same(*found)
    if rank == 0:
        model = new_model()
        preconditioner = KFAC(model, torch.optim.SGD(model.parameters()), process_group=own_group)
        model(torch.zeros(2, 5).long()).sum().backward()
        assert preconditioner.step()


def check_zero_redundancy():
    def new():
        let_batches_pay_for("low")
        model = DistributedDataParallel(new_model())
        return model, ZeroRedundancyOptimizer(model.parameters(), KFACOptimizer, **SETTINGS)

    train(parts := new(), range(SAVED_AT))
    parts[1].consolidate_state_dict()
    saved = [copy.deepcopy([part.state_dict() for part in parts]) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    unbroken = train(parts, range(SAVED_AT, STEPS))
    assert_same_on_all_ranks(unbroken)
    assert all((after != before).any() for after, before in zip(unbroken, weights(new_model())))
    for part, state in zip(resumed := new(), saved[0]):
        part.load_state_dict(state)
    assert_same(train(resumed, range(SAVED_AT, STEPS)), unbroken)


def step_budgets(wrap, depth, share=None, **settings):
    model = wrap(new_model(depth=depth, width=24))
    optimizer, budgets = KFACOptimizer(model, **SETTINGS | settings), []
    step = optimizer.step

    def counting():
        as_on_a_card = mock.patch("kfac_train.curvature.batching.is_on_host", lambda t: False)
        with as_on_a_card, count() as budget:
            step()
        budgets.append(budget)

    optimizer.step = counting
    train((model, optimizer), range(2), share, bad_step=None)
    return budgets, optimizer


def check_costs(own_group):
    let_batches_pay_for("top")
    one, optimizer = step_budgets(alone, 4, (0, 1), process_group=own_group)
    held, names = held_bytes(optimizer), ("alltoall_base_", "allreduce_", "broadcast_")
    for wrap in (DistributedDataParallel, sharded):
        (shallow, optimizer), (deep, _) = step_budgets(wrap, 4), step_budgets(wrap, 6)
        calls = [[own.by_name[name] for own in run for name in names] for run in (shallow, deep)]
        assert calls[0] == calls[1]
        assert not any(own.host_reads for own in deep[1:])
        shared, whole_job = (sum(own.flops.total() for own in run) for run in (shallow, one))
        assert shared < 0.4 * whole_job
    assert optimizer.report().memory_bytes == held_bytes(optimizer) < 0.4 * held


def check_other_placements():
    case = EXACT[0]
    offloaded = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    parts = build(case, lambda model: sharded(model, **offloaded))
    assert_as_one_process(train(parts, range(STEPS)), case)
    found = []
    for place in (None, lambda weight: Shard(int(weight.shape[1:2] == (8,)))):
        model = sharded(new_model(width=8), shard_placement_fn=place)
        found.append(train((model, KFACOptimizer(model, **SETTINGS)), range(3)))
    assert_close(*found)


def check_refusals():
    model = sharded(new_model())
    with pytest.raises(ValueError, match="KFACOptimizer with fully_shard"):
        KFAC(model, torch.optim.SGD(model.parameters()))
    # Offloaded weights lie on the host, while their mesh is of cards.
    on_cards = mock.patch.object(type(model[0].weight.device_mesh), "device_type", "cuda")
    with on_cards, pytest.raises(ValueError, match="CPU offload.*CPUOffloadPolicy"):
        KFACOptimizer(model)


def own_group():
    return [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]


def two_ranks():
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", sharded)):
        for case in EXACT + ROUNDED:
            check_job(case, wrap, name)
        passed(name)
    for check in (check_rank_0_saves_alone, check_zero_redundancy):
        check(), passed(check.__name__)
    for check in (
        check_other_placements,
        check_refusals,
        relation_checks.check_replicas_that_drift_apart_raise,
        relation_checks.check_join_is_refused,
    ):
        check(), passed(check.__name__)
    for check in (
        check_stacks_of_several_weights,
        check_unequal_gradients,
        relation_checks.check_clipping_strangers_work_alone,
        check_diagnostics_name_every_layer,
    ):
        check(own_group()), passed(check.__name__)


def three_ranks():
    relation_checks.check_zero_redundancy_takes_the_steps_of_ddp()
    check_resumes_from("fsdp", DistributedDataParallel)
    check_resumes_from("ddp", sharded)
    passed("other ranks")


def four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    for case in EXACT:
        check_job(case, lambda model: sharded(model, mesh), "hsdp")
    passed("hsdp")
    check_costs(own_group()), passed("check_costs")


def one_process_again():
    check_resumes_from("hsdp", alone)
    passed("one process")


if __name__ == "__main__":
    import torch._dynamo

    gc.freeze()  # Collecting garbage would copy all of the parent's memory into each rank.
    for ranks, job in enumerate([one_process, two_ranks, three_ranks, four_ranks], 1):
        on_ranks(ranks, job)
    on_ranks(1, one_process_again)
