"""Hooks into the trainer, and the one that owns the model."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from kfac_train.curvature.wrappers import unwrap
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.file import load_weights, model_weights
from kfac_train.training.meta_init import weights_on_meta
from kfac_train.training.options import TrainingOptions

logger = logging.getLogger(__name__)


class ModelHolder(Protocol):
    """What `ModelCallback` needs of a trainer."""

    model: nn.Module
    device: torch.device


class Callback:
    """Override the hooks that you need. All but `on_save_checkpoint` run on every rank.

    Each is given the `Trainer`.
    """

    def setup(self, trainer: Any) -> None:
        """The device is chosen, and the optimizer is not yet built."""

    def on_train_start(self, trainer: Any) -> None:
        """Before the first step, and again whenever training goes on after a validation."""

    def on_before_backward(self, trainer: Any, loss: Any) -> None:
        """With each batch's summed loss."""

    def on_step_end(self, trainer: Any) -> None:
        """After each optimizer step."""

    def on_validate_start(self, trainer: Any) -> None:
        """Before each validation."""

    def on_validate_end(self, trainer: Any, metrics: dict[str, float]) -> None:
        """With the metrics over all ranks."""

    def on_save_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """On rank 0: add tensors or plain values to the checkpoint."""

    def on_load_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Take back what `on_save_checkpoint` added."""


class ModelCallback(Callback):
    """Builds the model on the device, switches its mode, and saves and loads its weights."""

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        *,
        compile: bool = False,
        strict: bool = True,
    ) -> None:
        if not callable(model):
            raise ValueError(
                f"model must be a torch.nn.Module or a factory of one, not {type(model).__name__}"
            )
        self._source = model
        self.compile = compile
        self.strict = strict
        self._cuda_graphs = self._sharded = self._meta_init = False

    def follow(self, options: TrainingOptions) -> None:
        self.compile |= options.compile
        self._cuda_graphs = options.cuda_graphs
        self._sharded, self._meta_init = options.sharded, options.meta_init

    @property
    def builds_model(self) -> bool:
        """Whether it has a factory, whose weights the run's seed then decides."""
        return not isinstance(self._source, nn.Module)

    def build(self) -> nn.Module:
        with weights_on_meta() if self._meta_init else contextlib.nullcontext():
            model = self._source if isinstance(self._source, nn.Module) else self._source()
        if not isinstance(model, nn.Module):
            raise ValueError(f"the factory returned {type(model).__name__}, not a torch.nn.Module")
        return model

    def setup(self, trainer: ModelHolder) -> None:
        model = self.build()
        # Built on the CPU and then moved, so that a seed gives the same weights on any device.
        if not self._sharded:  # Sharding moves each rank's part.
            if any(weight.is_meta for weight in model.parameters()):
                raise UsageError("a model on the meta device needs --parallel fsdp")
            model.to(trainer.device)
        if mup := [name for name in dir(unwrap(model)) if name.startswith("mup_base_")]:
            settings = ", ".join(f"{name}={getattr(unwrap(model), name)}" for name in mup)
            logger.info("The model carries muP settings: %s", settings)
        mode = "reduce-overhead" if self._cuda_graphs else None
        trainer.model = cast(nn.Module, torch.compile(model, mode=mode)) if self.compile else model

    def on_train_start(self, trainer: ModelHolder) -> None:
        trainer.model.train()

    def on_validate_start(self, trainer: ModelHolder) -> None:
        trainer.model.eval()

    def on_before_backward(self, trainer: ModelHolder, loss: Any) -> None:
        if not isinstance(loss, Tensor):
            raise UsageError(f"--criterion must give a scalar loss, but gave {type(loss).__name__}")
        if loss.numel() != 1:
            raise UsageError(
                f"--criterion must give a scalar loss, but gave one of shape {tuple(loss.shape)}"
            )
        if not loss.requires_grad:
            raise UsageError("--criterion gave a loss that does not depend on the model's weights")

    def on_save_checkpoint(self, trainer: ModelHolder, checkpoint: dict[str, Any]) -> None:
        checkpoint["model"] = model_weights(trainer.model)

    def on_load_checkpoint(self, trainer: ModelHolder, checkpoint: dict[str, Any]) -> None:
        if not checkpoint.get("model"):
            raise UsageError("the checkpoint has no 'model' weights")
        load_weights(trainer.model, checkpoint["model"], strict=self.strict)
