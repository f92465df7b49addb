"""One step of `KFACOptimizer`, top to bottom. It never waits for the device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import are_finite, to_device
from kfac_train.curvature.observer import Observer
from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.stacks import scaled_slots
from kfac_train.optimizer.adam import adam_step
from kfac_train.optimizer.homes import States
from kfac_train.optimizer.layout import Layout
from kfac_train.optimizer.shards import is_distributed, local
from kfac_train.optimizer.stack import MomentStack

# AdamW's steps have about this root mean square, in units of the rate.
STEP_RMS = 0.2


class Step:
    def __init__(
        self,
        observer: Observer,
        layout: Layout,
        groups: Sequence[dict[str, Any]],
        states: States,
        ranks: Ranks,
    ) -> None:
        self._layout, self._groups, self._states, self._ranks = layout, groups, states, ranks
        self._timer, self._statistics = observer.timer, observer.recorder.statistics
        self._constants: dict[Hashable, Tensor] = {}
        self.measures: dict[str, float] = {}
        grads = [local(p.grad) for p in layout.group_of if p.grad is not None]
        self.is_finite = are_finite(grads).all().to(ranks.device)
        if any(map(is_distributed, layout.group_of)):  # Replicas see one gradient; shards do not.
            self.is_finite = ranks.sum_numbers((~self.is_finite).float()) == 0

    def take(
        self, rule: Callable[..., Any], *, factor_decay: float | None, in_bfloat16: bool
    ) -> None:
        """With a `factor_decay`, the factors are refreshed."""
        layout, device = self._layout, self._ranks.device
        if factor_decay is not None:
            self._sum_statistics()
        for group, matrices, vectors in zip(self._groups, layout.matrices, layout.vectors):
            _decay([local(w) for w in matrices if w.grad is not None], group, self.is_finite)
            adam_step(vectors, self._states, group, self.is_finite)
        with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
            for home in layout.homes:
                grads = home.gradients()
                targets = home.targets(grads)
                for stack in home.stacks:
                    if any(layer.weight in grads for layer in stack.layers):
                        self._step_stack(stack, grads, targets, rule, factor_decay, in_bfloat16)
                home.deliver(targets)
        if self._timer.enabled:
            self.measures |= {f"seconds/{name}": s for name, s in self._timer.seconds.items()}

    def _sum_statistics(self) -> None:
        statistics = [self._statistics[layer] for layer in self._layout.layers]
        for own in statistics:
            self._states[own.layer.weight]["has_rows"] |= own.packed is not None
        with self._timer.phase("factors"):
            self._ranks.sum_packed(statistics)

    def _step_stack(
        self,
        stack: MomentStack,
        grads: Mapping[Tensor, Tensor],
        targets: Mapping[Tensor, Tensor],
        rule: Callable[..., Any],
        factor_decay: float | None,
        in_bfloat16: bool,
    ) -> None:
        if (key := (stack.group_index, stack.device, stack.dtype)) not in self._constants:
            self._constants[key] = _constants(self._groups[stack.group_index], *key[1:])
        betas, scale = self._constants[key][:2], self._constants[key][2]
        gradients, is_finite = stack.read(stack.views(grads)), self.is_finite.to(stack.device)
        if factor_decay is not None:
            statistics = [self._statistics[layer] for layer in stack.layers]
            with self._timer.phase("decomposition"):
                stack.refresh(statistics, gradients, is_finite, factor_decay, in_bfloat16)
        with self._timer.phase("preconditioning"):
            update = stack.advance(rule, gradients, betas, is_finite, in_bfloat16)
            torch._foreach_add_(*scaled_slots(stack.views(targets), update, scale))
        if self._timer.measures_layers:
            self.measures |= stack.measure(gradients, update, scale)


def _constants(group: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Both betas and the step's scale, as a tensor, so that a compiled step serves every rate."""
    rate = group["lr"]
    if not isinstance(rate, Tensor):
        return to_device([*group["betas"], -STEP_RMS * rate], device, dtype)
    constants = to_device([*group["betas"], -STEP_RMS], device, dtype)
    constants[2].mul_(rate.to(device, non_blocking=True).view(()))
    return constants


def _decay(weights: list[Tensor], group: dict[str, Any], is_finite: Tensor) -> None:
    if not group["weight_decay"]:
        return
    for device in {weight.device for weight in weights}:
        own = [weight for weight in weights if weight.device == device]
        dtype = torch.promote_types(own[0].dtype, torch.float32)
        shrink = is_finite.to(device, dtype) * group["lr"] * group["weight_decay"]
        torch._foreach_mul_(own, (1 - shrink).view(()))
