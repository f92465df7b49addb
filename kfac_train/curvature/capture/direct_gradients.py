"""Finds, during a backward pass, the gradients that come from the loss with no layer in between.

Backward reaches later calls first. A call that no other has marked is last, and all of its gradient
is direct. It marks every node that it depends on. A marked node may have a direct gradient too, as
when a net's output goes both to the main loss and, through a critic, to a second one. Autograd does
not say who uses a node, so that part is found as the node's gradient less what marked nodes sent.
"""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.curvature.capture.taps import is_symbolic

_passes: "weakref.WeakValueDictionary[Any, DirectGradients]" = weakref.WeakValueDictionary()


def norms(gradient: Tensor, orders: Sequence[int]) -> list[Tensor]:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return [torch.linalg.vector_norm(gradient, order, dtype=dtype) for order in orders]


def _is_plain(gradient: Tensor) -> bool:
    is_dense = gradient.layout == torch.strided and not gradient.is_nested and gradient.ndim > 0
    is_local = not hasattr(gradient, "device_mesh")
    return is_dense and is_local and gradient.is_floating_point()


def _direct_part(total: Tensor, sent: list[Tensor]) -> Tensor | None:
    """The 2-norm, 1-norm and sum of what `sent` lacks of `total`, and the 2-norm of `total`."""
    if not all(map(_is_plain, (total, *sent))):
        return None
    with torch.no_grad():
        # This is autograd's own order, so the two sums are equal unless something else came.
        through = sum(sent[1:], sent[0]) if sent else None
        can_read = not is_symbolic(total) and batching.is_on_host(total)
        if through is not None and can_read and torch.equal(total, through):
            return None
        direct = total if through is None else total - through
        [whole] = norms(total, (2,))
        return torch.stack([*norms(direct, (2, 1)), direct.sum(dtype=whole.dtype), whole])


class Trail(NamedTuple):
    """What a pass has met. Each item has its node's number, which rises along the forward pass.

    It holds no node, so it may outlive the graph.
    """

    # The weights before the last calls, which may be another model's.
    weights: list[tuple[int, Tensor]]
    parts: list[tuple[int, Tensor]]


class _Marked:
    """What is known of a node that lies before a last call."""

    __slots__ = ("edges", "found", "sent", "unknown")

    def __init__(self, edges: Sequence[tuple[Any, int]]) -> None:
        self.edges = edges  # Its `next_functions`, which are slow to read.
        # The gradients that marked nodes have sent to each of its outputs.
        self.sent: dict[int, list[Tensor]] = {}
        # The outputs whose senders had started before they could be watched.
        self.unknown: tuple[int, ...] = ()
        # Direct parts on their way to the nearest call. The first to take one empties its list.
        self.found: list[list[Tensor]] = []


class DirectGradients:
    """The marks of one backward pass. They go when the pass ends."""

    def __init__(self) -> None:
        self.trail = Trail([], [])
        self._marked: dict[Any, _Marked] = {}
        # The nodes whose reports count.
        self._counted: set[Any] = set()
        # For a marked node with calls inside: its last call's size, and who takes its direct part.
        self._takers: dict[Any, tuple[int, Any]] = {}
        self._handles: list[Any] = []
        self._task = torch._C._current_graph_task_id()

    @classmethod
    def of_current_pass(cls, owner: Hashable) -> "DirectGradients":
        key = owner, torch._C._current_graph_task_id()
        if (marks := _passes.get(key)) is None:
            marks = _passes[key] = cls()
            torch.autograd.Variable._execution_engine.queue_callback(marks._end)
        return marks

    def _end(self) -> None:
        """A graph that is retained must not keep our hooks."""
        for handle in self._handles:
            handle.remove()
        for table in (self._handles, self._marked, self._counted, self._takers):
            table.clear()

    def reach_tap(self, node: Any, gradient: Tensor) -> list[Tensor] | None:
        """Return `None` if the running tap's call is last, and otherwise its direct parts."""
        self._counted.add(node)
        if (marked := self._marked.pop(node, None)) is None:
            self._mark_before(node)
            self._send(node.next_functions, [gradient], [])
            return None
        self._find(node, marked, [gradient])
        self._send(marked.edges, [gradient], [])
        return [found.pop() for found in marked.found if found]

    def reach_inside(self, node: Any, size: int, take: Any) -> bool:
        """Whether the reports count that come from inside a running node, such as a compiled graph.

        If it lies before a last call, they do not, and `take` gets the node's direct parts.
        """
        if node in self._marked:
            self._takers.setdefault(node, (size, take))
            return False
        if node not in self._counted:
            self._counted.add(node)
            self._mark_before(node)
            for before, output in node.next_functions:
                if before in self._marked:
                    self._marked[before].unknown += (output,)
        return True

    def _mark_before(self, node: Any) -> None:
        waiting, marked = [(node, node.next_functions)], self._marked
        while waiting:
            user, operands = waiting.pop()
            for before, _ in operands:
                if before is None or before in marked:
                    continue
                if edges := before.next_functions:
                    marked[before] = _Marked(edges)
                    waiting.append((before, edges))
                    self._handles.append(before.register_hook(partial(self._after, before)))
                elif isinstance(leaf := getattr(before, "variable", None), torch.nn.Parameter):
                    self.trail.weights.append((user._sequence_nr(), leaf))

    def _after(self, node: Any, results: Sequence[Any], gradients: Sequence[Any]) -> None:
        if torch._C._current_graph_task_id() != self._task:
            return
        if (marked := self._marked.pop(node, None)) is None:  # A tap has seen to itself.
            return
        if taker := self._takers.pop(node, None):
            size, take = taker
            # Its other outputs may be anything, such as a loss.
            outputs = [g if g is not None and g.numel() == size else None for g in gradients]
            self._find(node, marked, outputs)
            take([found.pop() for found in marked.found if found])
        else:
            self._find(node, marked, gradients)
        self._send(marked.edges, results, marked.found)

    def _find(self, node: Any, marked: _Marked, gradients: Sequence[Tensor | None]) -> None:
        for output, total in enumerate(gradients):
            sent = marked.sent.get(output, [])
            if total is None or (len(sent) == 1 and sent[0] is total) or output in marked.unknown:
                continue
            if (direct := _direct_part(total, sent)) is not None:
                marked.found.append([direct])
                self.trail.parts.append((node._sequence_nr(), direct))

    def _send(
        self, edges: Any, results: Sequence[Tensor | None], found: list[list[Tensor]]
    ) -> None:
        for (before, output), result in zip(edges, results):
            if result is not None and (marked := self._marked.get(before)):
                marked.sent.setdefault(output, []).append(result)
                if found:
                    marked.found += [own for own in found if own]
