"""KFACOptimizer beside AdamW under FSDP2: the step's cost and each rank's memory.

    torchrun --nproc-per-node 2 benchmarks/shards.py

With --computed it needs no launcher, and works the figures out for Llama-3-8B.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.optimizer import effort
from kfac_train.optimizer.homes import state_numel
from kfac_train.optimizer.shards import local
from kfac_train.preconditioner.placement import share_out
from kfac_train.runtime import console, distributed
from kfac_train.runtime.allocator import keep_freed_memory

PERIOD = 10
SMALL = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
LLAMA_3_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def state_bytes(optimizer: Any) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(getattr(local(value), "nbytes", 0) for value in values)


def build(arm: str, device: torch.device, shard: bool) -> tuple[Callable[[], None], Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SMALL).to(device)
    for part in (*model.model.layers, model) if shard else ():
        fully_shard(part)
    optimizer: Any = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if arm != "AdamW":
        optimizer = KFACOptimizer(model, 1e-4)
    tokens = torch.randint(256, (64, 128), device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step, optimizer


def measured(periods: int, device: torch.device) -> str:
    arms = {arm: build(arm, device, shard=True) for arm in ("AdamW", "KFACOptimizer")}
    steps = {arm: step for arm, (step, _) in arms.items()}
    time_interleaved(steps, PERIOD)
    seconds = time_interleaved(steps, periods * PERIOD)
    rows = []
    for arm, (step, optimizer) in arms.items():
        whole = 8 * sum(p.numel() for p in optimizer.param_groups[0]["params"])
        if arm != "AdamW":
            whole = build(arm, device, shard=False)[1].report().memory_bytes
        held = max(distributed.gather_json(state_bytes(optimizer)))
        ratio = f"{seconds[arm] / seconds['AdamW']:.2f}"
        rows.append(
            [
                arm,
                f"{1e3 * seconds[arm]:.0f}",
                ratio,
                f"{held / whole:.2f}",
                f"{held / 1e6:.1f}",
                peak(step, device),
            ]
        )
    header = [
        "ms per step",
        "over AdamW",
        "state over one process's",
        "state, MB",
        "peak beyond it, MB",
    ]
    return table([f"{distributed.world_size()} ranks", *header], rows)


def peak(step: Callable[[], None], device: torch.device) -> str:
    """Of the tensors made in one more step, activations included."""
    with MemTracker() as tracker:
        step()
    own = tracker.get_tracker_snapshot("peak")[device]["Total"]
    return f"{max(distributed.gather_json(own)) / 1e6:.0f}"


def computed() -> str:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_3_8B)
    layers = KFACOptimizer(model)._bind().layout.layers
    weights = sum(parameter.numel() for parameter in model.parameters())
    statistics = sum(side.numel for layer in layers for side in layer.sides)
    passes = effort.model_flops(dict.fromkeys(layers, 8192))
    rows = []
    for ranks in (8, 64, 512):
        totals = [Counter[str]() for _ in range(ranks)]
        for layer, owner in zip(layers, share_out([state_numel(x, True) for x in layers], ranks)):
            flops = effort.step_flops(layer) + effort.refresh_flops(layer) // PERIOD
            totals[owner].update(
                state=state_numel(layer, True), owned=layer.weight.numel(), flops=flops
            )
        most = {name: max(own[name] for own in totals) for name in ("state", "owned", "flops")}
        # FSDP2 gathers bfloat16 weights twice and scatters float32 gradients once.
        sharding = 8 * weights
        sent = sharding + 4 * (most["owned"] + weights / ranks + statistics / PERIOD)
        for arm, figures in {
            "AdamW": (8 * weights / ranks / 1e9, sharding / 1e9, passes / 1e12),
            "KFACOptimizer": (4 * most["state"] / 1e9, sent / 1e9, (passes + most["flops"]) / 1e12),
        }.items():
            rows.append([ranks, arm, *(f"{figure:.3g}" for figure in figures)])
    return table(["ranks", "busiest rank", "state, GB", "GB sent per step", "TFLOP per step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--computed", action="store_true")
    options = parser.parse_args()
    if options.computed:
        print(computed())
        return
    keep_freed_memory()
    device = distributed.choose_device(options.device)
    with distributed.process_group(device, None, 600):
        if distributed.world_size() == 1:
            parser.error("launch it with torchrun and at least two processes")
        console.say(f"{describe_machine(device)}\n{measured(options.periods, device)}")


if __name__ == "__main__":
    main()
