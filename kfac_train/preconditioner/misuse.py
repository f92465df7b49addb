"""Warnings for uses of `KFAC` that would otherwise train badly without any error."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.report import Report

# Normalisation layers and biases are well below this share of any model.
MAX_SHARE_LEFT_OUT = 0.2
MAX_MEMORY_OVER_ADAMW = 8
HARMLESS_BYTES = 1 << 26
ORDER = (
    "The order is: every backward pass, scaler.unscale_, any clipping, KFAC.step(), "
    "optimizer.step(), zero_grad(). If a framework runs the loop, use KFACOptimizer"
)
DERIVATIVES = (
    "The loss seems to contain derivatives of the model's output, as a gradient penalty or a "
    "physics-informed loss does. K-FAC's factors miss those terms, so KFAC may train worse than "
    "Adam. Use Adam or KFACOptimizer instead."
)
WRONG_ORDERS = {
    "twice": "KFAC.step() is preconditioning a gradient that it has already rewritten, as happens "
    "when it is called for each micro-batch",
    "empty": "KFAC.step() found no gradients, so it did nothing. Perhaps zero_grad() came first",
    "never": "The optimizer stepped without KFAC.step(), so its gradients were not preconditioned",
    "changed": "The gradients were changed after KFAC.step(), which had already set their length. "
    "Clipping or unscaling them at that point shrinks the step",
}


class CallOrderCheck:
    """Warns once if the training loop makes its calls in the wrong order.

    It follows one rewritten gradient from `KFAC.step` to the optimizer's step.
    """

    def __init__(self, optimizer: Any, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._has_warned = False
        self._has_compared = False
        self._first_values: Tensor | None = None
        self._has_stepped = False
        self._rewritten: tuple[Tensor, weakref.ref[Tensor], int] | None = None
        while not hasattr(optimizer, "_optimizer_step_pre_hooks"):  # Unwrap a framework's wrapper.
            if (optimizer := getattr(optimizer, "optimizer", None)) is None:
                self._handles = []
                return
        self._handles = [
            optimizer.register_step_pre_hook(self._before_optimizer),
            optimizer.register_step_post_hook(self._after_optimizer),
        ]

    def _warn_once(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{WRONG_ORDERS[what]}. {ORDER}.", stacklevel=2)

    def _rewritten_gradient(self) -> Tensor | None:
        if self._rewritten and (grad := self._rewritten[0].grad) is self._rewritten[1]():
            return grad
        return None

    def before_step(self, has_gradients: bool) -> None:
        if not has_gradients:
            self._warn_once("empty")
        elif self._handles and self._rewritten_gradient() is not None:
            self._warn_once("twice")

    def after_step(self) -> None:
        self._has_stepped, self._rewritten = True, None
        for weight in self.weights:
            if weight.grad is not None:
                self._rewritten = weight, weakref.ref(weight.grad), weight.grad._version
                if self._handles and not (self._has_compared or weight.grad.is_sparse):
                    self._first_values = weight.grad.clone()
                break

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._rewritten and (grad := self._rewritten_gradient()) is not None:
            # GradScaler sets `grad_scale` on a fused optimizer if the gradients are still scaled.
            is_scaled = getattr(optimizer, "grad_scale", None) is not None
            # Unscaling does not bump the version counter, so the first step compares values.
            if self._first_values is not None and self._first_values.shape == grad.shape:
                is_scaled |= not torch.equal(self._first_values, grad)
            self._has_compared, self._first_values = True, None
            if is_scaled or grad._version != self._rewritten[2]:
                self._warn_once("changed")

    def _after_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._has_stepped and any(weight.grad is not None for weight in self.weights):
            self._warn_once("never")
        self._has_stepped, self._rewritten = False, None

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def warn_of_memory(report: Report) -> None:
    adamw_bytes = 8 * report.trainable_weights
    if report.memory_bytes > max(HARMLESS_BYTES, MAX_MEMORY_OVER_ADAMW * adamw_bytes):
        warnings.warn(
            f"K-FAC will take {report.memory_bytes / 1e9:.2f} GB of memory, where AdamW takes "
            f"{adamw_bytes / 1e9:.2f} GB. Thin matrices, such as LoRA's, have factors much larger "
            "than their weights. Lower max_factor_dim, or use KFACOptimizer.",
            stacklevel=2,
        )


def warn_of_coverage(report: Report) -> None:
    """Warn if many weights are not preconditioned, other than those that the user excluded."""
    chosen = ("frozen", "not in the optimizer", "matches skip_layers")
    left = [r for r in report.layers if not (r.preconditioned or r.treatment.startswith(chosen))]
    left = [entry for entry in left if entry.treatment != "normalisation layer"]
    if sum(entry.weights for entry in left) > MAX_SHARE_LEFT_OUT * report.trainable_weights:
        largest = sorted(left, key=lambda entry: entry.weights, reverse=True)[:3]
        parts = "; ".join(
            f"{r.name or 'the model'} ({r.weights:,}: {r.treatment})" for r in largest
        )
        warnings.warn(
            f"K-FAC covers only {report.covered_share:.0%} of the trainable weights. The largest "
            f"parts left to the optimizer are {parts}. KFACOptimizer covers every matrix.",
            stacklevel=2,
        )
