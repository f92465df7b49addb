"""Unmodified models with one random batch each, and a bare training step for each optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from kfac_train import KFAC, KFACOptimizer
from kfac_train.arms.options import UpdateOptions
from kfac_train.arms.registry import ARMS
from kfac_train.models.resnet import CifarResNet
from kfac_train.optimizer.schedule import PERIODS

# The steps between refreshes: KFACOptimizer's at the start of a run, and the recipes' for KFAC.
PERIOD, KFAC_PERIOD = PERIODS[0][1], 10
# Past the frequent refreshes of the first steps.
WARM_UP_STEPS = 10
# On a GPU it is also past the captures of graphs, of which the refresh's at step 39 is the last.
WARM_UP_STEPS_ON_A_CARD = 70
# Both are KFACOptimizer with only a length of run. The second uses no CUDA graphs.
OURS, WITHOUT_GRAPHS, TOTAL_STEPS = "kfac-optimizer", "kfac-optimizer-without-graphs", 1000
# "lora" is distilgpt2 with adapters. All have the shapes of the public models, and random weights.
TEXT_MODELS = ("gpt2", "distilgpt2", "lora", "minilm", "llama")
LLAMA: dict[str, Any] = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 12,
}


class Case(NamedTuple):
    model: nn.Module
    loss: Callable[[Any], Tensor]
    baseline: str


def _text_model(name: str) -> Any:
    import peft
    import transformers as hf

    if name == "minilm":
        shape = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        return hf.BertForSequenceClassification(hf.BertConfig(**shape))  # type: ignore[arg-type]
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, use_cache=False))
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=12 if name == "gpt2" else 6, use_cache=False))
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    return peft.get_peft_model(model, adapters) if name == "lora" else model


def build_case(name: str, batch: int, context: int, device: torch.device) -> Case:
    torch.manual_seed(0)
    if name in TEXT_MODELS:
        with device:  # A GPU draws the weights far sooner.
            text_model = _text_model(name)
        tokens = torch.randint(30_000, (batch, context), device=device)
        labels = tokens[:, 0] % 2 if name == "minilm" else tokens
        return Case(text_model, lambda m: m(tokens, labels=labels).loss, "adamw")
    if name == "mlp":
        hidden = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.ReLU())]
        x, y = torch.randn(batch, 256, device=device), torch.randint(10, (batch,), device=device)
        mlp = nn.Sequential(*hidden, nn.Linear(256, 10)).to(device)
        return Case(mlp, lambda m: nn.functional.cross_entropy(m(x), y), "adamw")
    size = 32 if name == "resnet20" else 224
    model = CifarResNet(20) if name == "resnet20" else torchvision.models.get_model(name)
    images = torch.randn(batch, size, size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(10, (batch,), device=device)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Case(model, lambda m: nn.functional.cross_entropy(m(images), labels), "sgd")


class Step:
    """One of the recipes' optimizers on a case, with nothing else around it."""

    def __init__(
        self,
        case: Case,
        arm: str,
        *,
        bfloat16: bool = False,
        compile: bool = False,
        accumulate: int = 1,
        **kfac: Any,
    ) -> None:
        self.case, self.bfloat16, self.accumulate = case, bfloat16, accumulate
        self.optimizer: torch.optim.Optimizer
        if arm in (OURS, WITHOUT_GRAPHS):
            graphs = None if arm == OURS else False
            self.optimizer = KFACOptimizer(case.model, total_steps=TOTAL_STEPS, cuda_graph=graphs)
        else:
            period = KFAC_PERIOD if arm == "kfac" else None
            options = UpdateOptions(
                lr=1e-4, muon_companion_lr=1e-4, kfac_update_freq=period, compile=compile
            )
            self.optimizer = ARMS[arm].build(case.model, options)
        self.preconditioner = None
        if arm == "kfac":
            self.preconditioner = KFAC(
                case.model, self.optimizer, update_freq=KFAC_PERIOD, compile=compile, **kfac
            )
        self.run = torch.compile(case.model) if compile else case.model
        self.phases = {"forward": self._forward, "backward": self._backward, "update": self._update}

    def _forward(self) -> None:
        device = next(self.case.model.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16):
            self.loss = self.case.loss(self.run)

    def _backward(self) -> None:
        self.loss.backward()

    def _update(self) -> None:
        if self.preconditioner and not self.preconditioner.step():
            raise RuntimeError("a batch was not finite, so the step is not a whole one")
        self.optimizer.step()
        self.optimizer.zero_grad()

    def __call__(self) -> None:
        for _ in range(self.accumulate):
            self._forward()
            self._backward()
        self._update()
