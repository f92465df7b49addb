"""Taps that read the model's output and the gradient at it.

The output is where the loss reaches a layer, frozen or not, with no other layer in between. So a
model may have several heads, may compute its own loss, and may end in a head that the loss does not
use. What a layer gives both to the loss and to a later layer counts with its direct gradient alone,
so a light second loss changes the readings little. Dot products of layers' outputs count as a layer
if an eager model returns them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from kfac_train.curvature.capture.direct_gradients import DirectGradients, norms
from kfac_train.curvature.capture.dot_products import ends_in_dot_products
from kfac_train.curvature.capture.rare_examples import confirmed
from kfac_train.curvature.capture.readings import DirectPart, Reading, Summary, summary_of, sums_of
from kfac_train.curvature.capture.taps import (
    Listener,
    can_tap,
    report_by_number,
    tap_unsaved,
    to_local,
)
from kfac_train.curvature.capture.unseen_head import logits_of, possible_heads
from kfac_train.curvature.shards import is_sharded, local

# A sample has about this many values, in a number of vectors between the other two.
SAMPLED_VALUES, MIN_VECTORS, MAX_VECTORS = 1 << 14, 16, 64


def is_layer(module: nn.Module) -> bool:
    inner = [child for name, child in module.named_children() if name != "parametrizations"]
    is_leaf = not any(True for child in inner for _ in child.parameters())
    is_called = not isinstance(module, torch.jit.ScriptModule | nn.ModuleDict | nn.ModuleList)
    is_leaf |= isinstance(module, nn.MultiheadAttention)  # It never calls its `out_proj`.
    return is_leaf and is_called and any(True for _ in module.parameters())


def _sample(output: Tensor) -> Tensor:
    """A few whole vectors of the output, as (vectors, values). A single value gives one vector."""
    width = output.shape[-1]
    flat = output.detach().reshape((-1, width) if width > 1 else (1, -1))
    stride = (
        max(1, flat.shape[0] * min(flat.shape[1], SAMPLED_VALUES // MIN_VECTORS) // SAMPLED_VALUES)
        | 1
    )
    return torch.slice_copy(flat, 0, 0, stride * MAX_VECTORS, stride)


class _Call:
    """A module whose output is tapped."""

    def __init__(self, taps: "OutputTaps", module: nn.Module) -> None:
        self.source = id(module)
        # The heads that may take its output unseen, by their width. A lookup is no hidden vector.
        self.heads: dict[int, list[nn.Module]] = {}
        for head in () if isinstance(module, nn.Embedding | nn.EmbeddingBag) else taps.heads:
            if head is not module:
                self.heads.setdefault(head._parameters["weight"].shape[1], []).append(head)  # type: ignore[union-attr]
        self.listener = Listener(partial(taps.report_from_graph, self))


class _Values:
    """What is kept of a call's output. It is kept whole only while it may be a head's input."""

    def __init__(self, sample: Tensor, whole: Tensor | None) -> None:
        self.sample, self.whole = sample, whole


class _Enclosing(NamedTuple):
    """A running node that has a backward pass of its own, as reentrant checkpointing does."""

    node: Any
    marks: DirectGradients
    backward_pass: int


class _TracedTap(torch.autograd.Function):
    """A compiled graph is one node, so its direct gradients are found while it is traced."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, values: Tensor, number: Tensor, owner: Tensor) -> Tensor:
        ctx.save_for_backward(values, number)
        ctx.owner = id(owner)
        return output.clone()  # The compiler removes this copy.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, number = ctx.saved_tensors
        node, parts = torch._C._current_autograd_node(), None
        if node is not None:
            parts = DirectGradients.of_current_pass(ctx.owner).reach_tap(node, grad)
        if parts is None:
            report = report_by_number(number.detach(), values, to_local(grad.detach()), [])
            return grad, None, report, None
        if not parts:
            return grad, None, None, None
        own = to_local(grad.detach())
        own = _sample(own if own.shape == values.shape else _sample(own))
        report = report_by_number(number.detach(), _sample(values), torch.stack(parts), [own])
        return grad, None, report, None


def _traced_tap(output: Tensor, values: Tensor, number: Tensor, owner: Tensor) -> Tensor:
    return _TracedTap.apply(output, values, number, owner)


class OutputTaps:
    """Gives each of `listeners` the readings of every backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self.listeners: list[Callable[[Reading], None]] = []
        self.heads = possible_heads(model)
        # Its `id` tells our marks from another model's, and needs no guard in a compiled graph.
        self._owner = torch.empty(1, device="cpu")
        self._latest: _Values | None = None
        self._pass_without_nodes = -1
        self._model_id = id(model)
        torch.compiler.allow_in_graph(_traced_tap)

    def add_call(self, module: nn.Module) -> _Call:
        return _Call(self, module)

    def begin_pass(self) -> None:
        """The latest call of the pass before keeps its output."""
        self._latest = None

    def tap_each(self, call: _Call, output: Any) -> Any:
        """For a layer that returns a tuple, such as an LSTM."""
        if type(output) is tuple:
            return tuple([self.tap_each(call, part) for part in output])
        return self.tap(call, output) if can_tap(output) else output

    def tap(self, call: _Call, output: Tensor) -> Tensor:
        if not _is_measurable(output):
            return output
        is_hidden = output.shape[-1] in call.heads and not is_sharded(output)
        if torch.compiler.is_compiling():
            values = output.detach() if is_hidden else _sample(to_local(output.detach()))
            return _traced_tap(output, values, call.listener.number, self._owner)
        return self._tap(call.source, call.heads[output.shape[-1]] if is_hidden else [], output)

    def after_model(self, output: Any) -> Any:
        """For what a model returns, where it is no layer itself."""
        tensors = [own for own in tree_leaves(output) if can_tap(own) and _is_measurable(own)]
        products = filter(ends_in_dot_products, tensors)
        tapped = {id(own): self._tap(self._model_id, [], own) for own in products}
        return tree_map(lambda own: tapped.get(id(own), own), output) if tapped else output

    def after_use(self, weight: Tensor | None, output: Tensor) -> Tensor:
        """For a function of a weight, such as `x @ embedding.weight.T`."""
        is_wanted = self.listeners and _is_measurable(output)
        return self._tap(id(weight), [], output) if is_wanted else output

    def _tap(self, source: int, heads: list[nn.Module], output: Tensor) -> Tensor:
        values = _Values(_sample(local(output)), output.data if heads else None)
        if self._latest:
            self._latest.whole = None
        self._latest, enclosing = values, None
        if (node := torch._C._current_autograd_node()) is not None:
            marks = DirectGradients.of_current_pass(id(self._owner))
            enclosing = _Enclosing(node, marks, torch._C._current_graph_task_id())
        return tap_unsaved(output, partial(self._reach, source, heads, values, enclosing))

    def _reach(
        self,
        source: int,
        heads: list[nn.Module],
        values: _Values,
        enclosing: _Enclosing | None,
        grad: Tensor,
    ) -> None:
        backward_pass = enclosing.backward_pass if enclosing else torch._C._current_graph_task_id()
        is_whole = torch.autograd._is_checkpoint_valid()
        send = partial(self._send, source, values.sample, grad, backward_pass, is_whole)
        whole, values.whole = values.whole, None
        if enclosing and not enclosing.marks.reach_inside(enclosing.node, grad.numel(), send):
            return
        if (node := torch._C._current_autograd_node()) is None:
            parts = None if self._is_first_without_nodes() else []
        else:
            parts = DirectGradients.of_current_pass(id(self._owner)).reach_tap(node, grad)
        if parts is None:
            self._send_last(source, heads, values.sample, whole, grad, backward_pass)
        elif parts:
            send(parts)

    def report_from_graph(self, call: _Call, values: Tensor, grad: Tensor, *mark: Tensor) -> None:
        """With a `mark`, which is a sample of the gradient, `grad` is a stack of direct parts."""
        backward_pass = torch._C._current_graph_task_id()
        heads = [] if mark else call.heads.get(grad.shape[-1], [])
        sample = _sample(values) if heads else values
        is_whole = torch.autograd._is_checkpoint_valid()
        send = partial(self._send, call.source, sample, (*mark, grad)[0], backward_pass, is_whole)
        if (node := torch._C._current_autograd_node()) is not None:
            marks = DirectGradients.of_current_pass(id(self._owner))
            if not marks.reach_inside(node, grad.numel(), send):
                return
        if mark:
            send(list(grad.clone()))  # A compiled graph reuses its buffers.
        else:
            self._send_last(call.source, heads, sample, values, grad, backward_pass)

    def _is_first_without_nodes(self) -> bool:
        """Compiled autograd runs a whole pass with no nodes, so its first call stands for all."""
        before, self._pass_without_nodes = (
            self._pass_without_nodes,
            torch._C._current_graph_task_id(),
        )
        return before != self._pass_without_nodes

    def _send_last(
        self,
        source: int,
        heads: list[nn.Module],
        sample: Tensor,
        whole: Tensor | None,
        grad: Tensor,
        backward_pass: int,
    ) -> None:
        norm, magnitude = norms(grad, (2, 1))
        of_grad = _sample_like(sample, grad)
        readings, summary = [], summary_of(sample, of_grad)
        summary = summary._replace(unevenness=confirmed(summary.unevenness, grad, magnitude))
        sums = sums_of(norm.square(), magnitude, summary, grad.sum(dtype=norm.dtype))
        is_open: Any = True
        for head in heads if whole is not None else ():
            if logits := logits_of(head, whole, grad):  # type: ignore[arg-type]
                fits = logits.fits & is_open
                summary = Summary(logits.variance, 1.0, logits.margin)
                total = torch.zeros_like(logits.energy)  # As under any softmax.
                own = sums_of(logits.energy, logits.magnitude, summary, total)
                readings.append((id(head), False, own.where(fits, 0)))
                sums, is_open = sums.where(~fits, 0), ~fits & is_open
        is_whole = torch.autograd._is_checkpoint_valid()
        # A compiled graph reuses its buffers, and a vocabulary's samples must not pile up.
        kept = of_grad.detach().clone() if of_grad.numel() <= 2 * SAMPLED_VALUES else None
        has_nodes = torch._C._current_autograd_node() is not None
        trail = DirectGradients.of_current_pass(id(self._owner)).trail if has_nodes else None
        last = Reading(source, True, sums, backward_pass, is_whole, kept, trail)
        for reading in [last, *(Reading(*own, backward_pass, is_whole) for own in readings)]:
            for listener in self.listeners:
                listener(reading)

    def _send(
        self,
        source: int,
        sample: Tensor,
        grad: Tensor,
        backward_pass: int,
        is_whole: bool,
        parts: list[Tensor],
    ) -> None:
        if not parts:
            return
        pair = torch.stack([sample, _sample_like(sample, grad)]).detach()
        for part in parts:
            direct = DirectPart(pair, part.detach())
            for listener in self.listeners:
                listener(Reading(source, False, direct, backward_pass, is_whole))


def _is_measurable(output: Tensor) -> bool:
    has_values = output.ndim > 0 and local(output).numel() > 0
    return has_values and output.requires_grad and output.is_floating_point()


def _sample_like(sample: Tensor, grad: Tensor) -> Tensor:
    return grad if grad.shape == sample.shape else _sample(grad)
