"""An installed kfac-pytorch (0.4.2) behind `KFAC`'s interface, guarded where it breaks."""

import importlib
import importlib.machinery
import importlib.util
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kfac_train.curvature.capture.taps import Listener, tap
from kfac_train.curvature.wrappers import plain_name, unwrap
from kfac_train.preconditioner.settings import Settings
from kfac_train.runtime.errors import UsageError

HOME_PAGE = "https://github.com/gpauloski/kfac-pytorch"
TESTED_VERSION = "0.4.2"


def import_library() -> Any:
    # The unrelated package is told by its files, since importing it would start TensorFlow.
    spec = importlib.util.find_spec("kfac")
    try:
        if spec is None:
            problem = "it is not installed"
        elif importlib.machinery.PathFinder.find_spec(
            "preconditioner", list(spec.submodule_search_locations or ())
        ):
            return importlib.import_module("kfac")
        else:
            problem = "the `kfac` installed here is an unrelated package (PyPI's is for TensorFlow)"
    except ImportError as error:
        problem = f"it does not import ({error})"
    raise UsageError(
        f"--kfac-backend kfac-pytorch needs kfac-pytorch {TESTED_VERSION}, but {problem}. "
        f"Get it from {HOME_PAGE}, or use --kfac-backend native"
    )


def _unsupported(model: nn.Module) -> list[str]:
    """The layers that the library would take on, and then fail at."""
    idle = [
        part
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention | nn.AdaptiveLogSoftmaxWithLoss)
        for part in module.modules()
    ]
    return [
        name
        for name, m in model.named_modules()
        if (isinstance(m, nn.Linear) and (m in idle or max(m.weight.shape) > 16_384))
        or (
            isinstance(m, nn.Conv2d)
            and (m.groups > 1 or m.dilation != (1, 1) or isinstance(m.padding, str))
        )
    ]


class AdapterReport(NamedTuple):
    covered_weights: int
    trainable_weights: int
    left_out: list[str]

    @property
    def covered_share(self) -> float:
        return self.covered_weights / self.trainable_weights

    def summary(self) -> str:
        share = self.covered_share
        return f"kfac-pytorch covers {share:.1%} of {self.trainable_weights:,} trainable weights"

    def __str__(self) -> str:
        lines = [
            f"{name}: left to the optimizer: kfac-pytorch fails on it" for name in self.left_out
        ]
        return "\n".join([*lines, self.summary()])


class KFACPytorch:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: Settings,
        *,
        skip_layers: Sequence[str],
        grad_scaler: torch.amp.GradScaler | None,
        accumulation_steps: int,
    ) -> None:
        kfac = import_library()
        self._model = model = unwrap(model)
        self._left_out = _unsupported(model)
        strategy = (settings.strategy or "").upper().replace("-", "_")
        self._library = kfac.preconditioner.KFACPreconditioner(
            model,
            factor_update_steps=settings.factor_update_freq,
            inv_update_steps=settings.update_freq,
            damping=settings.damping,
            factor_decay=settings.factor_decay,
            kl_clip=settings.kl_clip,
            lr=lambda step: optimizer.param_groups[0]["lr"],
            accumulation_steps=accumulation_steps,
            compute_method=settings.method,
            grad_worker_fraction=settings.grad_worker_fraction
            or kfac.enums.DistributedStrategy[strategy],
            grad_scaler=grad_scaler and grad_scaler.get_scale,
            skip_layers=[*skip_layers, *(f"^{re.escape(name)}$" for name in self._left_out)],
            update_factors_in_hook=False,  # So that a bad batch can still be dropped.
        )
        self._layers: list[nn.Module] = list(self._library._layers)
        if not self._layers:
            raise UsageError("--kfac-backend kfac-pytorch supports no layer of this --model")
        self._solved_layers: dict[str, Any] | None = None
        self._handles = [handle for module in self._layers for handle in self._guard(module)]

    def _guard(self, module: nn.Module) -> list[Any]:
        for parameter in module.parameters():  # It views weights, which fails in channels_last.
            parameter.data = parameter.data.contiguous()
        # Its backward hook raises if the layer's output is changed in place. A tap does not.
        _, hook = module._backward_hooks.popitem()
        listener = Listener(lambda saved, grad: hook(module, (), (grad.contiguous(),)))
        return [
            module.register_forward_pre_hook(_prepare, prepend=True),
            module.register_forward_hook(partial(_observe, listener)),
        ]

    def step(self, num_terms: float | Tensor | None = None) -> bool:
        """The library has its own scale for the factors, so `num_terms` is not used."""
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        if not nn.utils.get_total_norm(grads).isfinite():
            self._library.reset_batch()
            self._model.zero_grad()
            return False
        decomposes = self._library.steps % self._library.inv_update_steps == 0
        self._library.step()
        if decomposes:
            self._solved_layers = self._library.state_dict()["layers"]
        return True

    def request_diagnostics(self) -> None:
        """The library offers none."""

    def diagnostics(self) -> dict[str, float]:
        return {}

    def report(self) -> AdapterReport:
        covered = {p for module in self._layers for p in module.parameters()}
        trainable = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        return AdapterReport(sum(p.numel() for p in covered), trainable, self._left_out)

    def state_dict(self) -> dict[str, Any]:
        state = self._library.state_dict()
        return {"steps": state["steps"], "layers": state["layers"], "solved": self._solved_layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Decomposes the factors that were last decomposed, and keeps today's settings."""
        self._solved_layers = self._load(
            state["steps"], state.get("solved") or state["layers"], True
        )
        self._load(state["steps"], state["layers"], False)

    def _load(self, steps: int, saved: dict[str, Any], decompose: bool) -> dict[str, Any]:
        device = next(self._model.parameters()).device
        layers = {
            plain_name(name).removeprefix("module."): {
                side: None if factor is None else factor.to(device) for side, factor in pair.items()
            }
            for name, pair in saved.items()
        }
        whole = all(factor is not None for pair in layers.values() for factor in pair.values())
        self._library.load_state_dict({"steps": steps, "layers": layers}, decompose and whole)
        return layers

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _prepare(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    # The library collects in train mode, and these layers compute the same in either.
    module.training = torch.is_grad_enabled()
    return (args[0].contiguous(),)


def _observe(listener: Listener, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return tap(output, output.new_empty(0), listener) if torch.is_grad_enabled() else output
