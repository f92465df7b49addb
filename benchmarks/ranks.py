"""Step time, traffic and memory of each strategy beside DDP with plain SGD, on ResNet-20.

    torchrun --nproc-per-node 2 benchmarks/ranks.py

Traffic is the payload of the collectives that a rank takes part in, which does not depend on the
backend's algorithm. With --computed it needs no launcher, and works the figures out for ResNet-50.
"""

import argparse

import torch
import torchvision
from step_cost import WARM_UP_STEPS, cifar_loss, resnet20, training_step
from torch.nn.parallel import DistributedDataParallel

from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.preconditioner import settings
from kfac_train.preconditioner.layers.discovery import discover
from kfac_train.preconditioner.parallel.exchange import packed_numel
from kfac_train.preconditioner.parallel.placement import Placement
from kfac_train.preconditioner.report import memory_bytes
from kfac_train.runtime import console, distributed
from kfac_train.runtime.allocator import keep_freed_memory

STRATEGIES: tuple[settings.Strategy, ...] = ("comm-opt", "hybrid-opt", "mem-opt")
COLUMNS = ["MB sent per step", "factors, MB", "decompositions, MB"]


def measured(steps: int, device: torch.device) -> str:
    arms = {
        name: training_step(DistributedDataParallel(resnet20(device)), cifar_loss(device), kfac)
        for name, kfac in [("DDP SGD", None), *((s, {"strategy": s}) for s in STRATEGIES)]
    }
    contenders = {name: step for name, (step, _) in arms.items()}
    time_interleaved(contenders, WARM_UP_STEPS)
    for _, preconditioner in arms.values():
        if preconditioner:
            preconditioner._exchange.payload_bytes.clear()
    seconds = time_interleaved(contenders, steps)
    gradients = sum(parameter.nbytes for parameter in resnet20(device).parameters())
    rows = []
    for name, (_, preconditioner) in arms.items():
        own = [float(gradients), 0, 0]
        if preconditioner:
            report, sent = preconditioner.report(), preconditioner._exchange.payload_bytes
            own[0] += sum(sent.values()) / steps
            own[1:] = report.factor_bytes, report.decomposition_bytes
        most = [f"{max(column) / 1e6:.2f}" for column in zip(*distributed.gather_json(own))]
        ratio = seconds[name] / seconds["DDP SGD"]
        rows.append([name, f"{1e3 * seconds[name]:.0f}", f"{ratio:.2f}", *most])
    return table([f"{distributed.world_size()} ranks", "ms per step", "over SGD", *COLUMNS], rows)


def computed() -> str:
    model = torchvision.models.resnet50()
    layers = discover(model, (), settings.MAX_FACTOR_DIM).layers
    gradients = sum(parameter.nbytes for parameter in model.parameters())
    triangles = {
        layer: sum(4 * packed_numel(side.shape, True) for side in layer.sides) for layer in layers
    }
    rows = [["any", "DDP SGD", f"{gradients / 1e6:.0f}", "0", "0"]]
    for ranks in (8, 64, 512):
        for strategy in STRATEGIES:
            placement = Placement(layers, ranks, settings.Settings(strategy=strategy))
            held = [[x for x in layers if placement.holds(rank, x)] for rank in range(ranks)]
            periodic = sum(triangles.values())
            if strategy != "mem-opt":
                periodic += max(sum(triangles[layer] for layer in own) for own in held)
            sent = gradients + periodic / settings.UPDATE_FREQ
            if strategy != "comm-opt":
                sent += sum(p.nbytes for layer in layers for p in layer.parameters)
            factors = sum(memory_bytes(layer, "inverse")[0] for layer in layers)
            most = max(sum(memory_bytes(layer, "inverse")[1] for layer in own) for own in held)
            rows.append([str(ranks), strategy, *(f"{n / 1e6:.0f}" for n in (sent, factors, most))])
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
