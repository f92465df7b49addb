"""What each step asks of a GPU: operations, waits of the host, and products. Exact on any machine.

    PYTHONPATH=tests python benchmarks/step_counts.py

The models run under bfloat16 autocast, and their stacks and inverses are as on a card.
"""

from typing import Any
from unittest import mock

import torch
import torchvision
from budget import count
from transformers import AutoModelForCausalLM, LlamaConfig

from kfac_train import KFAC, KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.curvature import stacks
from kfac_train.models.resnet import CifarResNet
from kfac_train.preconditioner import solver

PLAIN_STEP, REFRESH_STEP = 3, 4


def llama(layers: int) -> Any:
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=64, num_hidden_layers=layers, **shape)
    )


def counts(model: Any, inputs: torch.Tensor, door: str) -> list[object]:
    stepper: Any = KFACOptimizer(model, 1e-4, update_freq=10) if door == "KFACOptimizer" else None
    stepper = stepper or KFAC(model, torch.optim.SGD(model.parameters()), update_freq=10)
    budgets = []
    for _ in range(REFRESH_STEP + 1):
        model.zero_grad()
        with torch.autocast("cpu"):
            output = model(inputs)
        getattr(output, "logits", output).sin().mean().backward()
        with count() as budget:
            stepper.step()
        budgets.append(budget)
    stepper.close()
    plain, refresh = budgets[PLAIN_STEP], budgets[REFRESH_STEP]
    flops = [f"{plain.flops[dtype] / 1e9:.1f}" for dtype in (torch.bfloat16, torch.float32)]
    return [door, plain.operations, refresh.operations, refresh.host_reads, *flops]


def main() -> None:
    tokens, images = torch.arange(16)[None], torch.randn(2, 3, 32, 32)
    cases = {
        "Llama, 3 layers of width 32": (llama(3), tokens),
        "Llama, 12 layers of width 32": (llama(12), tokens),
        "ResNet-20": (CifarResNet(20), images),
        "ResNet-50": (torchvision.models.resnet50(), images),
    }
    with (
        mock.patch.object(stacks, "MAX_ELEMENTS_ON_CPU", stacks.MAX_ELEMENTS),
        mock.patch.object(solver, "is_on_host", return_value=False),
    ):
        rows = [
            [name, *counts(*case, door)]
            for name, case in cases.items()
            for door in ("KFAC", "KFACOptimizer")
        ]
    header = ["", "", "operations, plain step", "refresh step", "host reads"]
    print(table([*header, "GFLOP in a plain step, bfloat16", "float32"], rows))


if __name__ == "__main__":
    main()
