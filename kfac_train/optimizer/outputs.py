"""Measuring the model's output and the gradient at it, in the steps that refresh the factors.

The output is whatever the last layers give, frozen ones included. A call of a layer is last if no
other layer lies between it and the loss. So a model may have several heads, may compute its own
loss, and may end in a head that the loss does not use.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kfac_train.curvature.capture.hidden_hooks import HiddenHooks
from kfac_train.curvature.capture.hooks import Capture
from kfac_train.curvature.capture.taps import Listener, can_tap, tap, tap_unsaved
from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.tensors import working_dtype

SAMPLED_VALUES = 4096
# A call is known by the `id` of its module, or of the weight that it uses. This stands for neither.
_NO_MODULE = 0


def _is_layer(module: nn.Module) -> bool:
    inner = [child for name, child in module.named_children() if name != "parametrizations"]
    is_leaf = not any(True for child in inner for _ in child.parameters())
    is_called = not isinstance(module, torch.jit.ScriptModule | nn.ModuleDict | nn.ModuleList)
    return is_leaf and is_called and any(True for _ in module.parameters())


def _is_measurable(output: Tensor) -> bool:
    has_values = output.ndim > 0 and output.numel() > 0
    return has_values and output.requires_grad and output.is_floating_point()


def _sample(output: Tensor) -> Tensor:
    """A few whole vectors of the output, as (vectors, values). A single value gives one vector."""
    output = output.detach()
    flat = output.reshape(-1, output.shape[-1]) if output.shape[-1] > 1 else output.reshape(1, -1)
    return flat[:: max(1, flat.numel() // SAMPLED_VALUES // 4) | 1][:64].clone()


class Output(NamedTuple):
    """Sums over a step's batches and ranks, with g the gradient at the model's output."""

    # Σ g², and the same with each batch's weighted by the output's variance.
    energy: Tensor
    weighted_variance: Tensor
    # Σ |g|
    magnitude: Tensor


class _Position(NamedTuple):
    """The node of the autograd graph that is running, and the number of its backward pass."""

    node: Any
    backward_pass: int

    @classmethod
    def current(cls) -> "_Position":
        return cls(torch._C._current_autograd_node(), torch._C._current_graph_task_id())


class OutputMeter:
    """Takes the sums of `Output`, and notes which calls are last."""

    def __init__(self, model: nn.Module, capture: Capture, have_gradients: Callable[[], bool]):
        self._capture, self._have_gradients = capture, have_gradients
        self._mark = object()  # Our key in the metadata of autograd's nodes.
        self._marks_without_node: dict[object, Any] = {}
        self._hooks = HiddenHooks()
        self.restart()
        for module in filter(_is_layer, model.modules()):
            listener = Listener(partial(self._add, id(module), None))
            self._hooks.after(module, partial(self._after, listener))
        capture.uses.after_use = self._after_use  # As for `x @ embedding.weight.T`.

    def restart(self) -> None:
        # Passes that compute only some gradients, such as `autograd.grad`, are kept apart.
        self._sums: dict[bool, list[tuple[int, Tensor]]] = defaultdict(list)
        self._backward_pass: int | None = None

    def close(self) -> None:
        self._hooks.remove()
        self._capture.uses.after_use = None

    def totals(self, device: torch.device) -> Tensor:
        """The fields of `Output`, as one vector."""
        sums = [own for _, own in self._calls()] or [
            torch.zeros(len(Output._fields), device=device)
        ]
        return torch.stack([own.to(device, sums[0].dtype) for own in sums]).sum(0)

    def are_heads(self, matrices: Sequence[Layer]) -> list[bool]:
        """Whether each gives the output. A module with several matrices does not say which does."""
        last = {call for call, _ in self._calls()}
        counts = Counter(id(layer.kind.module) for layer in matrices)
        last -= {module for module, count in counts.items() if count > 1}
        return [not last.isdisjoint([id(x.kind.module), id(x.weight)]) for x in matrices]

    def _calls(self) -> list[tuple[int, Tensor]]:
        return self._sums[True] or self._sums[False]

    def _after(self, listener: Listener, module: nn.Module, args: Any, _: Any, output: Any) -> Any:
        if not (self._capture.gathers_all and can_tap(output) and _is_measurable(output)):
            return None
        if torch.compiler.is_compiling():
            return tap(output, _sample(output), listener)
        return self._tap(id(module), output)

    def _after_use(self, layers: Sequence[Layer], output: Tensor) -> Tensor:
        return self._tap(id(layers[0].weight) if layers else _NO_MODULE, output)

    def _tap(self, layer: int, output: Tensor) -> Tensor:
        if not _is_measurable(output):
            return output
        # Reentrant checkpointing runs layers again inside a node, and has a graph of its own there.
        outer = _Position.current()
        add = partial(self._add, layer, outer if outer.node else None, _sample(output))
        return tap_unsaved(output, add)

    def _add(self, layer: int, outer: _Position | None, sample: Tensor, grad: Tensor) -> None:
        """Backward reaches later calls first, so a call is last if none has marked its node."""
        own = _Position.current()
        if self._is_behind_output(own, layer) or (
            outer and self._is_behind_output(outer, _NO_MODULE)
        ):
            return
        self._mark_from(own, layer)
        if outer:
            self._mark_from(outer, _NO_MODULE)
        is_whole_pass = torch.autograd._is_checkpoint_valid()
        backward_pass = (outer or own).backward_pass
        if is_whole_pass and self._backward_pass != backward_pass:
            self._backward_pass = backward_pass
            if not self._have_gradients():  # An earlier pass was thrown away.
                self._sums[True].clear()
        dtype = working_dtype(grad.dtype)
        energy = torch.linalg.vector_norm(grad, dtype=dtype).square()
        variance = sample.to(dtype).var(1, correction=0).mean()
        sums = Output(energy, energy * variance, torch.linalg.vector_norm(grad, 1, dtype=dtype))
        self._sums[is_whole_pass].append((layer, torch.stack(list(sums))))

    def _is_behind_output(self, position: _Position, layer: int) -> bool:
        """A compiled graph is a single node, so the first layer that it reports stands for all."""
        marked_in, marked_by = self._metadata(position).get(self._mark, (None, None))
        return marked_in == position.backward_pass and marked_by != layer

    def _metadata(self, position: _Position) -> dict[object, Any]:
        """Compiled autograd runs a whole pass with no nodes."""
        return position.node.metadata if position.node else self._marks_without_node

    def _mark_from(self, position: _Position, layer: int) -> None:
        """Mark a node and all that it depends on. Each is visited once in a backward pass."""
        self._metadata(position)[self._mark] = position.backward_pass, layer
        nodes, mark = [position.node] if position.node else [], (position.backward_pass, None)
        while nodes:
            for node, _ in nodes.pop().next_functions:
                if node and node.next_functions and node.metadata.get(self._mark) != mark:
                    node.metadata[self._mark] = mark
                    nodes.append(node)
