"""Measuring the model's output and the gradient at it, in the steps that refresh the factors.

The output is whatever the last layers give, frozen ones included. A call of a layer is last if no
other layer's input depends on it, so a model may have several heads, and may compute its own loss.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.curvature.capture.hidden_hooks import HiddenHooks
from kfac_train.curvature.capture.hooks import Capture
from kfac_train.curvature.capture.taps import Listener, can_tap, tap, tap_unsaved
from kfac_train.optimizer.tensors import working_dtype

SAMPLED_VALUES = 4096
_MARK = "kfac_train.output"


def _is_layer(module: nn.Module) -> bool:
    inner = [child for name, child in module.named_children() if name != "parametrizations"]
    is_leaf = not any(True for child in inner for _ in child.parameters())
    is_called = not isinstance(module, torch.jit.ScriptModule | nn.ModuleDict | nn.ModuleList)
    return is_leaf and is_called and any(True for _ in module.parameters())


def _sample(output: Tensor) -> Tensor:
    """A few whole vectors of the output, as (vectors, values). A single value gives one vector."""
    output = output.detach()
    flat = output.reshape(-1, output.shape[-1]) if output.shape[-1] > 1 else output.reshape(1, -1)
    return flat[:: max(1, flat.numel() // SAMPLED_VALUES // 4) | 1][:64].clone()


class _Call:
    is_last = True


class OutputMeter:
    """Sums the squared gradient at the output, and the output's variance weighted by it."""

    def __init__(self, model: nn.Module, capture: Capture, has_gradients: Callable[[], bool]):
        self._capture, self._has_gradients = capture, has_gradients
        self._hooks = HiddenHooks()
        self.restart()
        for module in filter(_is_layer, model.modules()):
            self._hooks.after(module, partial(self._after, Listener(partial(self._add, module))))

    def restart(self) -> None:
        # Passes that compute only some gradients, such as `autograd.grad`, are kept apart.
        self._sums: dict[bool, list[Tensor]] = defaultdict(list)
        self._backward_pass: int | None = None
        self._first_reached: nn.Module | None = None
        self._saw_forward_call = False

    def close(self) -> None:
        self._hooks.remove()

    def totals(self, device: torch.device) -> Tensor:
        sums = self._sums[True] or self._sums[False] or [torch.zeros(2, device=device)]
        return torch.stack([own.to(device, sums[0].dtype) for own in sums]).sum(0)

    def _after(self, listener: Listener, module: nn.Module, args: Any, _: Any, output: Any) -> Any:
        if not self._capture.gathers_all or not can_tap(output):
            return None
        if not (output.requires_grad and output.ndim and output.is_floating_point()):
            return None
        if not output.numel():
            return None
        if torch.compiler.is_compiling():
            return tap(output, _sample(output), listener)
        # Activation checkpointing runs layers again during backward, with nothing after them.
        is_repeat = torch._C._current_graph_task_id() != -1
        if is_repeat and self._saw_forward_call:
            return None
        self._saw_forward_call |= not is_repeat
        _mark_earlier_calls(output.grad_fn)
        call, sample = _Call(), _sample(output)
        output = tap_unsaved(
            output, lambda grad: self._add(None, sample, grad) if call.is_last else None
        )
        output.grad_fn.metadata[_MARK] = call
        return output

    def _add(self, module: nn.Module | None, sample: Tensor, grad: Tensor) -> None:
        if module is not None:  # A compiled graph cannot be walked, so one layer stands for all.
            self._first_reached = self._first_reached or module
            if module is not self._first_reached:
                return
        is_whole_pass = torch.autograd._is_checkpoint_valid()
        if is_whole_pass and self._backward_pass != torch._C._current_graph_task_id():
            self._backward_pass = torch._C._current_graph_task_id()
            if not self._has_gradients():  # An earlier pass was thrown away.
                self._sums[True].clear()
        dtype = working_dtype(grad.dtype)
        energy = torch.linalg.vector_norm(grad, dtype=dtype).square()
        variance = sample.to(dtype).var(1, correction=0).mean()
        self._sums[is_whole_pass].append(torch.stack([energy, energy * variance]))


def _mark_earlier_calls(node: Any) -> None:
    """Walk back through the autograd graph. Each node is visited once in a forward pass."""
    nodes = [node]
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions:
            continue
        if (mark := node.metadata.get(_MARK)) is None:
            node.metadata[_MARK] = _Call()
            nodes += [earlier for earlier, _ in node.next_functions]
        else:
            mark.is_last = False
