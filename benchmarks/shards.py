"""KFACOptimizer on many ranks: its cost under FSDP2, and that of large jobs on paper.

    torchrun --nproc-per-node 2 benchmarks/shards.py   # Times and memory beside AdamW's.
    python benchmarks/shards.py --computed             # Llamas of 8B and 70B weights.

The second shards a model without data over ranks that do not exist, and reads the real plan.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.curvature.capture.kept_samples import ROWS_OF_A_JOB
from kfac_train.curvature.factors import MAX_ROWS
from kfac_train.curvature.shards import local
from kfac_train.optimizer.job import Job, shard_count
from kfac_train.optimizer.matrices import FACTORS, NEURONS, SINGULAR_VECTORS
from kfac_train.optimizer.plan import Plan, Share, flops_of_weight
from kfac_train.optimizer.schedule import PERIODS
from kfac_train.optimizer.state import entries_of
from kfac_train.runtime import console, distributed
from kfac_train.runtime.allocator import keep_freed_memory
from kfac_train.training.tensor_parallel import split_layers

PERIOD = PERIODS[0][1]
SMALL = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
LLAMA_3_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
LLAMA_3_70B = LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
TOKENS_PER_RANK = 8192


class Cluster(NamedTuple):
    name: str
    config: LlamaConfig
    shards: int
    tensor: int


CLUSTERS = [
    Cluster("8B, FSDP2 over 64", LLAMA_3_8B, 64, 1),
    Cluster("70B, FSDP2 over 64, tensor-parallel over 8", LLAMA_3_70B, 64, 8),
]


def state_bytes(optimizer: Any) -> int:
    if isinstance(optimizer, KFACOptimizer):
        return optimizer.report().memory_bytes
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
        held = max(distributed.gather_json(state_bytes(optimizer)))
        ratio = f"{seconds[arm] / seconds['AdamW']:.2f}"
        rows.append(
            [
                arm,
                f"{1e3 * seconds[arm]:.0f}",
                ratio,
                f"{held / 1e6:.1f}",
                peak(step, device),
            ]
        )
    header = [
        "ms per step",
        "over AdamW",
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


def plan_of(cluster: Cluster) -> tuple[Plan, int]:
    """Rank 0's plan for float32 weights, and the most that a plain step allocates there.

    Rank 0 owns the dearest matrix. On the meta device, products are a card's bfloat16.
    """
    shape = cluster.shards, cluster.tensor
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("shards", "tensor"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(cluster.config)
    if cluster.tensor > 1:
        split_layers(model, mesh["tensor"])
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh["shards"])
    optimizer = KFACOptimizer(model)
    layout = optimizer._bind().layout
    choice = layout.ladder.choose(dict.fromkeys(layout.layers, TOKENS_PER_RANK * mesh.size()))
    for weight in layout.group_of:
        weight.grad = torch.empty_like(weight)
        optimizer.state[weight]["steps_taken"] = PERIOD + 1
    for weight, rung in layout.rungs_of(choice).items():
        optimizer.state[weight] |= rung._asdict() | {"is_planned": True}
    places = list(itertools.product(*map(range, shape)))
    meshes: Any = {weight.device_mesh for weight in layout.group_of}  # type: ignore[attr-defined]
    coordinates = {own: [place[: own.ndim] for place in places] for own in meshes}
    binding = optimizer._bind()
    binding.ranks, binding.knows_ranks = Job(None, layout.device, coordinates), True
    optimizer.step()
    with MemTracker() as tracker:
        optimizer.step()
    return binding.shared_plan, tracker.get_tracker_snapshot("peak")[layout.device]["Total"]  # type: ignore[return-value]


def _bytes_to_move(share: Share) -> tuple[float, float]:
    """To its owner and back, in a step with its part of a refresh. Samples are apart."""
    elements, kept = share.packing.size, share.sizes[NEURONS] + share.sizes[SINGULAR_VECTORS]
    back = 2 * elements + 4 * kept + 4 * share.sizes[FACTORS] / PERIOD
    # The gradient goes with the momentum, and at a refresh the weights do too.
    return back + 2 * elements + 2 * elements / PERIOD, back


def figures_of(cluster: Cluster, plan: Plan, peak: int) -> list[list[Any]]:
    """Each is that of the rank for which it is largest."""
    layout, ranks = plan.layout, cluster.shards * cluster.tensor
    rounds = [round for round in plan.rounds if round.shares]
    by_rank = list(zip(*(round.shares for round in rounds)))
    weights, samples = layout.weight_count, ROWS_OF_A_JOB * MAX_ROWS
    adamw = sum(8 * local(weight).numel() for weight in layout.group_of)
    state = sum(
        entry.shape.numel() * entry.dtype.itemsize / (shard_count(weight) if entry.follows else 1)
        for weight in layout.group_of
        for entry in entries_of(layout, weight, layout.matrices.get(weight)).values()
    )
    as_owner = [sum(r.owner_bytes(share) for r, share in zip(rounds, own)) for own in by_rank]

    # Inputs travel in bfloat16, and gradients in float32.
    widths = [(0 if x.is_embedding else 2 * x.inputs) + 4 * x.outputs for x in layout.layers]
    to_owners = sum(_bytes_to_move(share)[0] for own in by_rank for share in own)
    to_owners += samples * sum(widths) / PERIOD
    sent = to_owners / ranks + max(sum(_bytes_to_move(s)[1] for s in own) for own in by_rank)
    # FSDP2 gathers bfloat16 weights twice, and scatters float32 gradients once.
    sharding = 8 * weights / cluster.tensor * (1 - 1 / cluster.shards)

    flops = [[sum(flops_of_weight(m, samples) for m in s.matrices) for s in own] for own in by_rank]
    waited = sum(map(max, zip(*flops)))  # Each round lasts as long as its dearest share.
    layers = [layer for layer in layout.layers if not layer.is_embedding]
    passes = sum(6 * TOKENS_PER_RANK * layer.view_shape.numel() for layer in layers)
    rules = {piece.rule.name for matrix in layout.matrices.values() for piece in matrix.pieces}

    def row(name: str, ours: float, theirs: float, unit: float) -> list[Any]:
        return [name, f"{ours / unit:.4g}", f"{theirs / unit:.4g}", f"{ours / theirs:.3f}"]

    return [
        [f"**{cluster.name}**: {', '.join(sorted(rules))}, in {len(rounds)} rounds", "", "", ""],
        row("state, GB, beside AdamW's", state + max(as_owner), adamw, 1e9),
        row("the same on the mean rank", state + sum(as_owner) / ranks, adamw, 1e9),
        row("GB at a plain step's peak, beside weights and gradients", peak, adamw, 1e9),
        row("GB sent in a step, beside FSDP2's", sent, sharding, 1e9),
        row("TFLOP in a step, beside the passes'", max(map(sum, flops)), passes, 1e12),
        row("the same, with each round's dearest share", waited, passes, 1e12),
    ]


def computed() -> str:
    rows = []
    for cluster in CLUSTERS:
        ranks = cluster.shards * cluster.tensor
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        rows += figures_of(cluster, *plan_of(cluster))
        dist.destroy_process_group()
    return table(["on the busiest rank", "KFACOptimizer", "beside", "ratio"], rows)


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
