"""Unmodified models with one random batch each, and a bare training step for each optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from kfac_train import KFAC
from kfac_train.arms.options import UpdateOptions
from kfac_train.arms.registry import ARMS
from kfac_train.models.resnet import CifarResNet

PERIOD = 10
# Past K-FAC's dense start, and a multiple of its period.
WARM_UP_STEPS = 10
GPT2_LAYERS = {"gpt2": 12, "distilgpt2": 6}


class Case(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]
    baseline: str


def build_case(name: str, batch: int, context: int, device: torch.device) -> Case:
    torch.manual_seed(0)
    if name in GPT2_LAYERS:
        from transformers import GPT2Config, GPT2LMHeadModel

        tokens = torch.randint(50_000, (batch, context), device=device)
        config = GPT2Config(n_layer=GPT2_LAYERS[name], use_cache=False)
        return Case(
            GPT2LMHeadModel(config).to(device), lambda m: m(tokens, labels=tokens).loss, "adamw"
        )
    size = 32 if name == "resnet20" else 224
    model = CifarResNet(20) if name == "resnet20" else torchvision.models.get_model(name)
    images = torch.randn(batch, size, size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(10, (batch,), device=device)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Case(model, lambda m: nn.functional.cross_entropy(m(images), labels), "sgd")


class Step:
    """One of the recipes' optimizers on a case, with nothing else around it."""

    def __init__(
        self, case: Case, arm: str, *, bfloat16: bool = False, compile: bool = False, **kfac: Any
    ) -> None:
        self.case, self.bfloat16 = case, bfloat16
        period = PERIOD if arm == "kfac" else ARMS[arm].flags.get("kfac_update_freq")
        options = UpdateOptions(
            lr=1e-4, muon_companion_lr=1e-4, kfac_update_freq=period, compile=compile
        )
        self.optimizer = ARMS[arm].build(case.model, options)
        self.preconditioner = None
        if arm == "kfac":
            self.preconditioner = KFAC(
                case.model, self.optimizer, update_freq=PERIOD, compile=compile, **kfac
            )
        self.run = torch.compile(case.model) if compile else case.model
        self.phases = {"forward": self._forward, "backward": self._backward, "update": self._update}

    def _forward(self) -> None:
        self.optimizer.zero_grad()
        device = next(self.case.model.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16):
            self.loss = self.case.loss(self.run)

    def _backward(self) -> None:
        self.loss.backward()

    def _update(self) -> None:
        if self.preconditioner and not self.preconditioner.step():
            raise RuntimeError("a batch was not finite, so the step is not a whole one")
        self.optimizer.step()

    def __call__(self) -> None:
        for phase in self.phases.values():
            phase()
