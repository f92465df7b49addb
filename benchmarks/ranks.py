"""Step time, traffic and memory of each strategy beside DDP with plain SGD, on ResNet-20.

    torchrun --nproc-per-node 2 benchmarks/ranks.py

Traffic is the payload of the collectives that a rank takes part in, which does not depend on the
backend's algorithm. With --computed it needs no launcher, and works the figures out for ResNet-50.
"""

import argparse

import torch
import torchvision
from step_cases import WARM_UP_STEPS, Step, build_case
from torch.nn.parallel import DistributedDataParallel

from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.curvature.layers.discovery import discover
from kfac_train.curvature.ranks import packed_numel
from kfac_train.curvature.stacks import group_alike
from kfac_train.preconditioner import settings
from kfac_train.preconditioner.placement import Placement, share_out
from kfac_train.preconditioner.stack import FactorStack
from kfac_train.runtime import console, distributed
from kfac_train.runtime.allocator import keep_freed_memory

STRATEGIES: tuple[settings.Strategy, ...] = ("comm-opt", "hybrid-opt", "mem-opt")
COLUMNS = ["MB sent per step", "factors, MB", "decompositions, MB"]


def measured(steps: int, device: torch.device) -> str:
    def build(arm: str, **kfac: str) -> Step:
        case = build_case("resnet20", 128, 0, device)
        return Step(case._replace(model=DistributedDataParallel(case.model)), arm, **kfac)  # type: ignore[arg-type]

    arms = {"DDP SGD": build("sgd")} | {name: build("kfac", strategy=name) for name in STRATEGIES}
    time_interleaved(arms, WARM_UP_STEPS)
    for arm in arms.values():
        if arm.preconditioner:
            arm.preconditioner._ranks.payload_bytes.clear()
    seconds = time_interleaved(arms, steps)
    rows = []
    for name, arm in arms.items():
        own = [float(sum(parameter.nbytes for parameter in arm.case.model.parameters())), 0, 0]
        if arm.preconditioner:
            report, sent = arm.preconditioner.report(), arm.preconditioner._ranks.payload_bytes
            own[0] += sum(sent.values()) / steps
            own[1:] = report.factor_bytes, report.decomposition_bytes
        most = [f"{max(column) / 1e6:.2f}" for column in zip(*distributed.gather_json(own))]
        ratio = seconds[name] / seconds["DDP SGD"]
        rows.append([name, f"{1e3 * seconds[name]:.0f}", f"{ratio:.2f}", *most])
    return table([f"{distributed.world_size()} ranks", "ms per step", "over SGD", *COLUMNS], rows)


def _bytes(stacks: list[FactorStack], as_triangles: bool) -> int:
    shapes = (shape for stack in stacks for shape in stack.decomposition_shapes)
    return 4 * sum(packed_numel(shape, as_triangles) for shape in shapes)


def computed() -> str:
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    layers = discover(model, (), join_bias=True, split_fused=False).layers
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    rows = [["any", "DDP SGD", f"{gradients / 1e6:.0f}", "0", "0"]]
    for ranks in (8, 64, 512):
        for strategy in STRATEGIES:
            teams = Placement(ranks, settings.Settings(strategy=strategy)).worker_group_count
            stacks = [FactorStack(alike, "inverse") for alike in group_alike(layers, parts=teams)]
            owners = share_out([stack.solve_cost for stack in stacks], ranks)
            held = [[s for s, o in zip(stacks, owners) if o % teams == t] for t in range(teams)]
            periodic = _bytes(stacks, as_triangles=True)
            if strategy != "mem-opt":
                periodic += max(_bytes(own, as_triangles=True) for own in held)
            sent = gradients + periodic / settings.UPDATE_FREQ
            if strategy != "comm-opt":
                sent += sum(p.nbytes for layer in layers for p in layer.parameters)
            sizes = sent, _bytes(stacks, False), max(_bytes(own, False) for own in held)
            rows.append([str(ranks), strategy, *(f"{size / 1e6:.0f}" for size in sizes)])
    return table(["ranks", "computed", *COLUMNS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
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
        console.say(f"{describe_machine(device)}\n{measured(options.steps, device)}")


if __name__ == "__main__":
    main()
