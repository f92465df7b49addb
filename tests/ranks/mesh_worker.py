"""KFACOptimizer under tensor and expert parallelism on real gloo ranks, against one process."""

import torch
import torch.distributed as dist
from meshes import Layout, backward, laid_out
from optimizer_runs import held_bytes
from optimizer_worker import let_batches_pay_for, load, save, weights
from torch.testing import assert_close

from kfac_train import KFACOptimizer

STEPS, SAVED_AT = 30, 24
# The rung, and the rate.
CASES = {"named": ("top", 0.01), "automatic": ("low", None)}
LAYOUTS = {
    "tensor": Layout(tensor=2),
    "sequence": Layout(tensor=2, sequence=True),
    "experts": Layout(shards=2, experts=4, expert_ranks=2),
    "uneven experts": Layout(tensor=2, experts=5),
    "4 sequence": Layout(tensor=4, sequence=True),
    "4 fsdp tensor": Layout(shards=2, tensor=2),
    "4 fsdp sequence": Layout(shards=2, tensor=2, sequence=True),
    "4 three axes": Layout(replicas=2, tensor=2, sequence=True),
    "4 fsdp experts": Layout(shards=4, experts=4, expert_ranks=2),
    "4 hsdp cut experts": Layout(replicas=2, shards=2, experts=2, expert_ranks=2),
    "4 fsdp tensor experts": Layout(shards=2, tensor=2, experts=4),
}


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


def one_process():
    for experts in {layout.experts for layout in LAYOUTS.values()}:
        for case in CASES:
            parts = build(layout := Layout(experts=experts), case)
            found = train(parts, layout, range(STEPS)), parts[1].rate_in_use()
            torch.save(found, f"{experts}-{case}.pt")


def assert_as_one_process(parts, layout, case, first_step):
    found = train(parts, layout, range(first_step, STEPS)), parts[1].rate_in_use()
    expected = torch.load(f"{layout.experts}-{case}.pt")
    if dist.get_rank() == 0:
        worst = max((a - b).abs().max().item() for a, b in zip(found[0], expected[0]))
        print(f"{layout}, {case}: the weights differ by at most {worst:.1e}")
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
