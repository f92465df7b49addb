"""What KFACOptimizer's step asks of a GPU, counted on the meta device, and so exact on any machine.

    PYTHONPATH=tests python benchmarks/step_counts.py

Products are those of `step()` and of the hooks, with a refresh in every 20 steps.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torchvision
from budget import count
from step_cases import LLAMA, PERIOD
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, LlamaConfig

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.optimizer.layout import Layout

# With these counted from 0, step 3 is a plain one and step 4 is a refresh.
STEPS = 5
# torch overcounts the backward pass of grouped convolutions, which would flatter us.
IMAGE_MODELS = ("resnet50", "vit_b_32")


def llama(tokens: int) -> tuple[Any, torch.Tensor]:
    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), attn_implementation="eager")
    return model, torch.zeros(tokens // 512, 512, dtype=torch.long)


def image_model(name: str) -> tuple[Any, torch.Tensor]:
    with torch.device("cpu"):
        model = torchvision.models.get_model(name)
    return model.to("meta"), torch.zeros(2, 3, 224, 224)


def counts(
    build: Callable[[Any], tuple[Any, torch.Tensor]], argument: Any, is_new: bool
) -> list[object]:
    """Weights without values count as new, so a pretrained model's rungs have to be asked for."""
    with torch.device("meta"):
        model, inputs = build(argument)

    def run_passes() -> None:
        model.zero_grad()
        output = model(inputs)
        getattr(output, "logits", output).sum().backward()

    # torch's counter knows convolutions, and ours knows the products in place that the hooks use.
    with FlopCounterMode(display=False) as own_passes:
        run_passes()
    optimizer, passes, steps = KFACOptimizer(model), [], []
    for _ in range(STEPS):
        with count() as during_passes:
            run_passes()
        with (
            count() as during_step,
            mock.patch.object(Layout, "is_new_on_a_card", lambda _: is_new),
        ):
            optimizer.step()
        passes.append(during_passes)
        steps.append(during_step)
    *_, plain, refresh = steps
    hooks = passes[-1].flops.total() - passes[-2].flops.total()
    flops = ((PERIOD - 1) * plain.flops.total() + refresh.flops.total() + hooks) / PERIOD
    report = optimizer.report()
    return [
        next(rule for rule in report.rules if rule != "embedding"),
        f"{report.covered_share:.1%}",
        f"{flops / own_passes.get_total_flops():.2f}",
        f"{report.memory_bytes / (8 * report.trainable_weights):.2f}",
        f"{plain.operations:,} / {refresh.operations:,}",
        f"{passes[-1].operations - passes[-2].operations:,}",
        plain.host_reads + refresh.host_reads,
    ]


def main() -> None:
    rows = [["New Llama, 4,096 tokens", *counts(llama, 4096, True)]]
    rows += [[f"Trained Llama, {n:,} tokens", *counts(llama, n, False)] for n in (512, 4096, 32768)]
    rows += [
        [f"Trained {name}, batch 2", *counts(image_model, name, False)] for name in IMAGE_MODELS
    ]
    header = ["Model", "Commonest rung", "Covered", "Our products / the passes'", "State / AdamW's"]
    print(table([*header, "Operations, plain / refresh", "In its hooks", "Waits"], rows))


if __name__ == "__main__":
    main()
