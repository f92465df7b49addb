"""Covered weights, memory and step cost of K-FAC, at `update_freq=10`, on unmodified models.

Each model takes 11 steps on one random batch; the last 10 are one whole period and are timed.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from step_cost import WARM_UP_STEPS, training_step
from torch import Tensor, nn

from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved
from kfac_train.runtime import distributed
from kfac_train.runtime.allocator import keep_freed_memory

Case = tuple[nn.Module, Callable[[Any], Tensor], str]


class UNet(nn.Module):
    def __init__(self, inputs: int = 3, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.down = self.block(inputs, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth > 1 else None
        if self.inner:
            self.widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.up = self.block(2 * width, width)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for channels in (inputs, width):
            layers += [
                nn.Conv2d(channels, width, 3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(True),
            ]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.inner:
            x = self.up(torch.cat([x, self.widen(self.inner(nn.functional.max_pool2d(x, 2)))], 1))
        return x


def image_case(model: nn.Module, batch: int, size: int, labels: Tensor) -> Case:
    images = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2)
    model.to(memory_format=torch.channels_last)
    return model, lambda m: nn.functional.cross_entropy(m(images), labels), f"{batch} x {size}²"


def build(name: str, batch: int) -> Case:
    if name == "unet":
        model = nn.Sequential(UNet(), nn.Conv2d(32, 4, 1))
        return image_case(model, batch, 96, torch.randint(4, (batch, 96, 96)))
    if name == "distilgpt2":
        from transformers import AutoModelForCausalLM

        tokens = torch.randint(50_000, (batch, 64))
        language_model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        return language_model, lambda m: m(tokens, labels=tokens).loss, f"{batch} x 64 tokens"
    return image_case(torchvision.models.get_model(name), batch, 224, torch.randint(1000, (batch,)))


def measure(name: str, batch: int, device: torch.device) -> list[str]:
    torch.manual_seed(0)
    with device:
        model, loss, shape = build(name, batch)
    plain, _ = training_step(copy.deepcopy(model), loss, None, lr=0.002)
    step, preconditioner = training_step(model, loss, {}, lr=0.002)
    assert preconditioner is not None
    plain()
    plain()  # The second step is the first with momentum, and loads kernels of its own.
    losses = [step()]
    preconditioner.load_state_dict(preconditioner.state_dict() | {"steps": WARM_UP_STEPS})
    seconds = time_interleaved({"sgd": plain, "kfac": lambda: losses.append(step())}, 10)
    report = preconditioner.report()
    return [
        name,
        shape,
        f"{report.covered_share:.1%} of {report.trainable_weights / 1e6:.1f} M",
        f"{report.memory_bytes / 1e6:.0f}",
        f"{1e3 * seconds['sgd']:.0f}",
        f"{seconds['kfac'] / seconds['sgd']:.2f}",
        f"{losses[0]:.2f} to {losses[-1]:.2f}",
    ]


def main() -> None:
    names = ["resnet50", "mobilenet_v3_large", "convnext_tiny", "vit_b_32", "unet", "distilgpt2"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=names)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    keep_freed_memory()
    device = distributed.choose_device(options.device)
    print(describe_machine(device))
    header = ["model", "batch", "covered weights", "K-FAC MB", "SGD step, ms", "over SGD", "loss"]
    print(table(header, [measure(name, options.batch, device) for name in options.models]))


if __name__ == "__main__":
    main()
