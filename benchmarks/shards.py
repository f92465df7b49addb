"""KFACOptimizer on many ranks: its cost under FSDP2, and each DDP rank's share of its arithmetic.

    torchrun --nproc-per-node 2 benchmarks/shards.py       # Times and memory beside AdamW's.
    python benchmarks/shards.py --computed                 # Worked out for Llama-3-8B.
    PYTHONPATH=tests python benchmarks/shards.py --replicas 4

The last counts the products of each DDP rank in turn, on the meta device, with nothing sent.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from kfac_train.optimizer.stacks import build_stacks
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.optimizer import binding
from kfac_train.optimizer.distributor import ReplicaDistributor, owners_in_rounds
from kfac_train.optimizer.ladder import PERIODS, flops_of
from kfac_train.optimizer.matrices import FACTORS, MOMENTS
from kfac_train.optimizer.tensors import local
from kfac_train.runtime import console, distributed
from kfac_train.runtime.allocator import keep_freed_memory

PERIOD = PERIODS[0][1]
SMALL = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
MEDIUM = LlamaConfig(
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=12,
    num_attention_heads=12,
    use_cache=False,
)
LLAMA_3_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def state_bytes(optimizer: Any) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(getattr(local(value), "nbytes", 0) for value in values)


def build(arm: str, device: torch.device) -> tuple[Callable[[], None], Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SMALL).to(device)
    for part in (*model.model.layers, model):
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
    arms = {arm: build(arm, device) for arm in ("AdamW", "KFACOptimizer")}
    steps = {arm: step for arm, (step, _) in arms.items()}
    time_interleaved(steps, PERIOD)
    seconds = time_interleaved(steps, periods * PERIOD)
    rows = []
    for arm, (step, optimizer) in arms.items():
        whole = sum(getattr(v, "nbytes", 0) for s in optimizer.state.values() for v in s.values())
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
    """For the busiest rank, with 8,192 tokens on each."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_3_8B)
    layout, tokens = KFACOptimizer(model)._bind().layout, 8192
    weights = sum(parameter.numel() for parameter in model.parameters())
    passes = sum(6 * tokens * x.view_shape.numel() for x in layout.layers if not x.is_embedding)
    rows = []
    for ranks in (8, 64, 512):
        choice = layout.ladder.choose(dict.fromkeys(layout.layers, tokens * ranks))
        layout.set_rungs(layout.rungs_of(choice))
        stacks = build_stacks(layout.matrices.values(), layout.group_of, ranks)
        totals = [Counter[str]() for _ in range(ranks)]
        for owners in owners_in_rounds(stacks, ranks):
            for stack, owner in owners.items():
                packed = sum(stack.whole_like(name).nbytes for name in (FACTORS, MOMENTS))
                # The gradient and momentum come in bfloat16, and the direction goes back.
                totals[owner].update(flops=int(stack.flops), moved=6 * stack.elements + packed)
        most = {name: max(own[name] for own in totals) for name in ("flops", "moved")}
        matrices = layout.matrices.values()
        pieces = [pair for matrix in matrices for pair in zip(matrix.layers, matrix.pieces)]
        hooks = sum(flops_of(x, p.rule, 1024) - flops_of(x, p.rule, 0) for x, p in pieces)
        state = 4 * (weights + sum(sum(matrix.numbers.values()) for matrix in matrices))
        # At a refresh, every rank gets all statistics, and all factors of stacks that need probes.
        refresh = 4 * sum(side.numel for layer in layout.layers for side in layer.sides)
        refresh += sum(stack.whole_like(FACTORS).nbytes for stack in stacks if stack.has_probes)
        # FSDP2 gathers bfloat16 weights twice and scatters float32 gradients once.
        sharding = 8 * weights
        own_shards = sum(own["moved"] for own in totals) / ranks
        moved = sharding + most["moved"] + own_shards + refresh / PERIOD
        for arm, (held, traffic, flops) in {
            "AdamW": (8 * weights, sharding, passes),
            "KFACOptimizer": (state, moved, passes + most["flops"] + hooks),
        }.items():
            figures = held / ranks / 1e9, traffic / 1e9, flops / 1e12
            rows.append([ranks, arm, *(f"{figure:.3g}" for figure in figures)])
    header = ["ranks", "busiest rank", "state, GB", "GB moved per step", "TFLOP per step"]
    return table(header, rows)


def counted_flops(config: LlamaConfig, tokens: int, rank: int, ranks: int) -> tuple[float, str]:
    """One rank's products in the hooks and the step, with refreshes averaged in, and its rule."""
    from budget import count

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        batch = torch.zeros(tokens // ranks // 128, 128, dtype=torch.long)

    def products(*then: Callable[[], Any]) -> float:
        model.zero_grad()
        with count() as budget:
            model.lm_head(model.model(batch, use_cache=True)[0]).sin().mean().backward()
            for call in then:
                call()
        return budget.flops.total()

    passes, optimizer = products(), KFACOptimizer(model, update_freq=PERIOD)
    job = mock.Mock(rank=rank, world_size=ranks, sum_numbers=lambda own: own * ranks)
    with (
        mock.patch.object(binding, "ranks_of", return_value=job),
        mock.patch.object(binding, "compare_ranks", return_value=True),
        mock.patch.object(binding, "to_device", lambda values, *_: torch.tensor(values)),
        mock.patch.object(ReplicaDistributor, "_broadcast"),
    ):
        *_, refresh, plain = (products(optimizer.step) - passes for _ in range(4))
    return (refresh + (PERIOD - 1) * plain) / PERIOD, next(iter(optimizer.report().rules))


def replicas(ranks: int) -> str:
    rows = []
    for config, tokens in ((SMALL, 8192), (MEDIUM, 512), (MEDIUM, 4096), (MEDIUM, 32768)):
        tokens = max(tokens, 128 * ranks)
        one, rule = counted_flops(config, tokens, 0, 1)
        most = max(counted_flops(config, tokens, rank, ranks)[0] for rank in range(ranks))
        name = f"{config.num_hidden_layers} layers of width {config.hidden_size}"
        figures = f"{one / 1e9:.1f}", f"{most / 1e9:.1f}", f"{most / one:.2f}"
        rows.append([name, tokens, rule, *figures])
    header = ["Llama", "tokens a step", "main rule", "GFLOP in one process"]
    return table([*header, f"on the busiest of {ranks} ranks", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--computed", action="store_true")
    parser.add_argument("--replicas", type=int, metavar="RANKS")
    options = parser.parse_args()
    if options.computed or options.replicas:
        print(computed() if options.computed else replicas(options.replicas))
        return
    keep_freed_memory()
    device = distributed.choose_device(options.device)
    with distributed.process_group(device, None, 600):
        if distributed.world_size() == 1:
            parser.error("launch it with torchrun and at least two processes")
        console.say(f"{describe_machine(device)}\n{measured(options.periods, device)}")


if __name__ == "__main__":
    main()
