"""KFACOptimizer under tensor, expert and pipeline parallelism on gloo ranks, against one process.

With `--all`, every layout is run with both kinds of rate, and one with three axes on eight ranks.
"""

import contextlib
import gc
import sys
import tempfile
from unittest import mock

import pytest
import split_recipe_checks
import torch
import torch.distributed as dist
from budget import count
from forking import on_ranks
from meshes import Layout, Llama, backward, laid_out, tokens_of
from optimizer_runs import held_bytes
from optimizer_worker import let_batches_pay_for, load, own_group, passed, save, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import KFACOptimizer
from kfac_train.optimizer import sizes
from kfac_train.optimizer.near_duplicates import PROBES, RESERVOIR_ROWS
from kfac_train.optimizer.radial import GROWTH
from kfac_train.optimizer.repeats import SKETCH
from kfac_train.optimizer.scales import SCALES, Scales
from kfac_train.optimizer.simhashes import BITS, VIEWS

STEPS, SAVED_AT = 30, 24
# The rung, and the rate.
CASES = {"named": ("top", 0.01), "automatic": ("low", None)}
LAYOUTS = {
    "tensor": Layout(tensor=2),
    "sequence": Layout(tensor=2, sequence=True),
    "experts": Layout(shards=2, experts=4, expert_ranks=2),
    "uneven experts": Layout(tensor=2, experts=5),
    "4 sequence": Layout(tensor=4, sequence=True),
    "fsdp tensor": Layout(shards=2, tensor=2),
    "fsdp sequence": Layout(shards=2, tensor=2, sequence=True),
    "hsdp sequence": Layout(replicas=2, tensor=2, sequence=True),
    "fsdp experts": Layout(shards=4, experts=4, expert_ranks=2),
    "hsdp cut experts": Layout(replicas=2, shards=2, experts=2, expert_ranks=2),
    "fsdp tensor experts": Layout(shards=2, tensor=2, experts=4),
    "three axes": Layout(replicas=2, shards=2, tensor=2, sequence=True),
}
QUICK = [
    ("tensor", "named"),
    ("experts", "named"),
    ("uneven experts", "automatic"),
    ("fsdp sequence", "automatic"),
    ("fsdp experts", "automatic"),
    ("hsdp cut experts", "named"),
]
# Each rank estimates these from a sample of its own part of the output, so they vary with the mesh.
SAMPLED = (
    "output_variance",
    "needed_variance",
    "logit_share",
    "logit_slope",
    "margin",
    "variance_evidence",
)
COLLECTIVES = "alltoall", "allreduce", "allgather", "broadcast", "all_reduce", "all_gather"


def build(layout, case, depth=1, **settings):
    rung, lr = CASES[case]
    let_batches_pay_for(rung)
    model = laid_out(layout, depth)
    return model, KFACOptimizer(model, lr, update_freq=7, total_steps=STEPS, **settings)


def train(parts, layout, steps):
    model, optimizer = parts
    for step in steps:
        optimizer.zero_grad()
        backward(model, layout, step)
        optimizer.step()
    return weights(model)


def outcome(parts, layout, steps):
    """The weights, and all that the automatic step follows from."""
    train(parts, layout, steps[:-1])
    [sketch] = [own[SKETCH].clone() for own in parts[1].state.values() if SKETCH in own]
    found, states = train(parts, layout, steps[-1:]), list(parts[1].state.values())
    table = torch.stack([own[SCALES] for own in states if SCALES in own])
    scales = {k: v for k, v in Scales(*table.unbind(1))._asdict().items() if k not in SAMPLED}
    assert sketch.any() and not any(own[SKETCH].any() for own in states if SKETCH in own)
    assert parts[1].param_groups[0]["lr_is_named"] or scales["growth"].abs().max() > 0.01
    return found, scales, sketch, parts[1].rate_in_use()


def one_process():
    for experts in {layout.experts for layout in LAYOUTS.values()}:
        for case in CASES:
            parts = build(layout := Layout(experts=experts), case)
            torch.save(outcome(parts, layout, range(STEPS)), f"{experts}-{case}.pt")


def assert_as_one_process(parts, layout, case, first_step):
    found = outcome(parts, layout, range(first_step, STEPS))
    expected = torch.load(f"{layout.experts}-{case}.pt")
    if dist.get_rank() == 0:
        worst = max((a - b).abs().max().item() for a, b in zip(found[0], expected[0]))
        print(f"{layout!r}, {case}: the weights differ by at most {worst:.1e}")
    assert_close(found, expected, rtol=1e-6, atol=1e-6)


def check_layout(name, case):
    parts = build(layout := LAYOUTS[name], case)
    train(parts, layout, range(SAVED_AT))
    save(parts, f"{name}-{case}")
    assert_as_one_process(parts, layout, case, SAVED_AT)
    report = parts[1].report()
    assert "its own gradient" not in str(report)
    assert report.memory_bytes == held_bytes(parts[1])


def check_resumes(saved, name, case):
    layout = LAYOUTS.get(name, Layout(experts=LAYOUTS[saved].experts))
    parts = load(build(layout, case), f"{saved}-{case}")
    assert_as_one_process(parts, layout, case, SAVED_AT)


def costs(layout, depth, **settings):
    """Of a refresh and of a plain step, as they would be on a card. The hooks must send nothing."""
    model, optimizer = build(layout, "named", depth, **settings)
    budgets = []
    for step in range(4):
        optimizer.zero_grad()
        backward(model, layout, step)
        ranks = optimizer._bind().ranks
        sent = ranks.payload_bytes["matrices"] if ranks else 0
        if step < 2:
            optimizer.step()
            continue
        with (
            mock.patch("kfac_train.curvature.batching.is_on_host", lambda t: False),
            count() as own,
        ):
            optimizer.step()
        own.sent = ranks.payload_bytes["matrices"] - sent if ranks else 0
        own.collectives = sum(n for name, n in own.by_name.items() if name.startswith(COLLECTIVES))
        budgets.append(own)
    assert not any(own.host_reads for own in budgets)
    return budgets


def check_costs(own_group, name="fsdp sequence"):
    layout = LAYOUTS[name]
    shallow, deep = (costs(layout, depth) for depth in (1, 2))
    assert [own.collectives for own in shallow] == [own.collectives for own in deep]
    alone = costs(Layout(experts=layout.experts), 2, process_group=own_group)
    # In a refresh every rank compares the examples' SimHashes, whatever the model's size.
    fixed = 2 * VIEWS * BITS * PROBES * (RESERVOIR_ROWS + PROBES), 0
    triples = zip(deep, alone, fixed)
    shares = [(own.flops.total() - n) / (whole.flops.total() - n) for own, whole, n in triples]
    dist.all_reduce(most := torch.tensor(shares), dist.ReduceOp.MAX)
    passed(f"{name}: {deep[1].collectives} collectives, and {most} of the arithmetic")
    assert (most < 1.6 / dist.get_world_size()).all()


def check_whole_experts_send_nothing():
    few, many = (
        costs(LAYOUTS["experts"]._replace(experts=n), 1, skip_layers="router") for n in (4, 8)
    )
    assert [own.sent for own in few] == [own.sent for own in many]


def check_an_idle_rank_keeps_the_same_growth():
    torch.manual_seed(0)
    experts = distribute_tensor(torch.randn(2, 8, 4) / 3, init_device_mesh("cpu", (2,)), [Shard(0)])
    model = nn.ParameterDict({"experts": nn.Parameter(experts), "head": nn.Linear(8, 3)})
    optimizer = KFACOptimizer(model, total_steps=40)
    for step in range(22):
        x, is_idle = torch.randn(16, 4), dist.get_rank() == 1 and step % 3 == 2
        routed = 0 if is_idle else (x @ model["experts"].to_local()[0].T).tanh()
        optimizer.zero_grad()
        F.cross_entropy(model["head"](x.repeat(1, 2) + routed), x[:, :3].argmax(1)).backward()
        for parameter in model["head"].parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    growths = [None, None]
    dist.all_gather_object(growths, optimizer.state[model["experts"]][GROWTH].item())
    assert growths[0] == growths[1] != 0


def check_hooks_send_nothing():
    layout, found = LAYOUTS["sequence"], []
    model = laid_out(layout)
    for optimizer in (lambda: None, lambda: KFACOptimizer(model)):
        model.zero_grad()
        attached = optimizer()
        with CommDebugMode() as mode:
            backward(model, layout, 0)
        found.append(mode.get_comm_counts())
    assert found[0] == found[1]
    assert attached._bind().attachment.observer.recorder.parts


def check_peers_pick_the_same_samples():
    """With fewer rows than a batch has, and micro-batches that thin them."""
    model = laid_out(layout := LAYOUTS["tensor"])
    optimizer = KFACOptimizer(model, 0.01, max_rows=24)
    for step in range(3):
        backward(model, layout, step)
    parts = optimizer._bind().attachment.observer.recorder.parts
    [calls] = [own.kept.calls for own in parts.values() if own.layer.name.endswith(".q")]
    optimizer.step()
    assert sum(call.inputs.shape[1] for call in calls) <= 24
    assert sum(call.weight * call.inputs.shape[1] for call in calls) == pytest.approx(3 * 64)
    dist.broadcast(first := torch.cat([call.inputs for call in calls], 1), 0)
    assert torch.equal(first, torch.cat([call.inputs for call in calls], 1))


def check_pipeline(own_group):
    """A stage takes a named rate, which it does not lengthen."""
    let_batches_pay_for("top")

    def loss(logits, tokens):
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())

    def stages():
        model = Llama()
        return nn.Sequential(model.tokens, model.blocks), nn.Sequential(model.norm, model.head)

    whole, rank = nn.Sequential(*stages()), dist.get_rank()
    optimizer = KFACOptimizer(whole, 0.01, process_group=own_group)
    with mock.patch.object(sizes, "MAX_LENGTHENING", 1):
        for step in range(6):
            optimizer.zero_grad()
            loss(whole(tokens_of(step)), tokens_of(step)).backward()
            optimizer.step()
    module = stages()[rank]
    schedule = ScheduleGPipe(PipelineStage(module, rank, 2, torch.device("cpu")), 2, loss)
    optimizer = KFACOptimizer(module, 0.01)
    for step in range(6):
        optimizer.zero_grad()
        schedule.step(target=tokens_of(step)) if rank else schedule.step(tokens_of(step))
        optimizer.step()
    assert_close(weights(module), weights(whole[rank]))
    with pytest.raises(ValueError, match="pipeline stage.*Name a rate"):
        KFACOptimizer(module).step()


def check_refusals():
    model, mesh = laid_out(layout := LAYOUTS["tensor"]), init_device_mesh("cpu", (2,))
    with torch.no_grad():  # As experts would that are dealt out by hand, as plain tensors.
        model.head.weight += dist.get_rank()
    optimizer = KFACOptimizer(model)
    backward(model, layout, 0)
    with pytest.raises(ValueError, match="is not sharded over all.*differ"):
        optimizer.step()
    model.head.weight = nn.Parameter(DTensor.from_local(model.head.weight.data, mesh, [Partial()]))
    with pytest.raises(ValueError, match="'head.weight' is placed as"):
        KFACOptimizer(model)


def job(cases):
    ranks = dist.get_world_size()
    for name, case in cases:
        if LAYOUTS[name].batch_parts * LAYOUTS[name].tensor == ranks:
            check_layout(name, case)
    if ranks == 4:
        for name in dict(cases) if "--all" in sys.argv else ["fsdp sequence"]:
            if LAYOUTS[name].batch_parts * LAYOUTS[name].tensor == ranks:
                check_costs(own_group(), name)
        split_recipe_checks.begin()
    if ranks == 2:
        check_resumes("fsdp sequence", "sequence", "automatic")
        check_resumes("fsdp experts", "experts", "automatic")
        check_whole_experts_send_nothing()
        check_an_idle_rank_keeps_the_same_growth()
        check_hooks_send_nothing()
        check_peers_pick_the_same_samples()
        check_pipeline(own_group())
        check_refusals()
        split_recipe_checks.go_on()
    if ranks == 1:
        check_resumes("fsdp sequence", "one process", "automatic")
        check_resumes("uneven experts", "one process", "automatic")
        split_recipe_checks.finish()
    passed(f"{ranks} ranks")


if __name__ == "__main__":
    import torch._dynamo
    import torch.utils.tensorboard

    gc.freeze()  # Collecting garbage would copy all of the parent's memory into each rank.
    wants_all = "--all" in sys.argv
    cases = [(name, case) for name in LAYOUTS for case in CASES] if wants_all else QUICK
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        on_ranks(1, one_process)
        for ranks in (8, 4, 2, 1) if wants_all else (4, 2, 1):
            on_ranks(ranks, job, cases)
