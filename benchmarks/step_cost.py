"""A ResNet-20 step at batch 128, interleaved with the fastest plain SGD step."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kfac_train import KFAC
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.models.resnet import CifarResNet
from kfac_train.runtime import distributed
from kfac_train.runtime.allocator import keep_freed_memory

# Past K-FAC's dense start, and a multiple of its period.
WARM_UP_STEPS = 10


def training_step(
    model: nn.Module,
    loss: Callable[[nn.Module], torch.Tensor],
    kfac: dict[str, Any] | None,
    lr: float = 0.01,
) -> tuple[Callable[[], torch.Tensor], KFAC | None]:
    """A bare SGD step that returns its loss. Unless `kfac` is `None`, K-FAC at its final period."""
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=5e-4, nesterov=True)
    preconditioner = None if kfac is None else KFAC(model, optimizer, update_freq=10, **kfac)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (value := loss(model)).backward()
        if preconditioner:
            preconditioner.step()
        optimizer.step()
        return value.detach()

    return step, preconditioner


def resnet20(device: torch.device) -> nn.Module:
    return CifarResNet(20).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def cifar_loss(device: torch.device, half: bool = False) -> Callable[[nn.Module], torch.Tensor]:
    images = torch.randn(128, 32, 32, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(10, (128,), device=device)

    def loss(model: nn.Module) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            return nn.functional.cross_entropy(model(images), labels)

    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--bf16", action="store_true", help="time plain SGD in bfloat16 instead")
    options = parser.parse_args()
    keep_freed_memory()
    device = distributed.choose_device(options.device)
    steps = {"SGD": training_step(resnet20(device), cifar_loss(device), None)[0]}
    if options.bf16:
        steps["SGD, bfloat16"] = training_step(resnet20(device), cifar_loss(device, True), None)[0]
    else:
        for name, settings in (("K-FAC", {}), ('K-FAC, method="eigen"', {"method": "eigen"})):
            steps[name] = training_step(resnet20(device), cifar_loss(device), settings)[0]
    time_interleaved(steps, 1 if options.bf16 else WARM_UP_STEPS)
    seconds = time_interleaved(steps, options.steps)
    print(describe_machine(device))
    rows = [[name, f"{1e3 * s:.1f}", f"{s / seconds['SGD']:.2f}"] for name, s in seconds.items()]
    print(table(["", "ms per step", "over SGD"], rows))


if __name__ == "__main__":
    main()
