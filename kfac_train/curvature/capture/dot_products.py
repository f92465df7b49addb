"""Finds whether a model ends in dot products of its layers' outputs, as a recommender does.

Those products are then its logits or predictions. The layers before them give only their factors,
whose gradients say nothing about the kind of loss or how well it is fitted.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

MATRIX_PRODUCTS = "MmBackward0", "BmmBackward0"
SUM, PRODUCT, POWER = "SumBackward1", "MulBackward0", "PowBackward0"
# A product with probabilities is an average, as in a mixture of experts, attention or an entropy.
SOFTMAXES = "SoftmaxBackward0", "LogSoftmaxBackward0"


def _is_call(node: Any) -> bool:
    """A layer's tap is a custom function, and so is a compiled or checkpointed block."""
    return isinstance(node, BackwardCFunction)


def _operands(node: Any) -> list[Any]:
    return [before for before, _ in node.next_functions if before is not None]


def _nodes_since_calls(last: Any) -> Iterator[Any]:
    """From `last` back to the nearest calls or softmaxes, which are included."""
    waiting, seen = [last], {last}
    while waiting:
        yield (node := waiting.pop())
        is_end = _is_call(node) or node.name() in SOFTMAXES
        new = set() if is_end else set(_operands(node)) - seen
        seen |= new
        waiting += new


def _follows_call(node: Any) -> bool:
    return any(map(_is_call, _nodes_since_calls(node)))


def _is_dot_product(node: Any) -> bool:
    if node.name() == POWER:  # A factorisation machine squares a sum, to get all pairs' products.
        base = _operands(node)[0]
        return base.name() == SUM and _follows_call(base)
    if node.name() == SUM:
        [node] = _operands(node)
        if node.name() != PRODUCT:
            return False
    elif node.name() not in MATRIX_PRODUCTS:
        return False
    # A vector times itself is only its length.
    factors = {edge for edge in node.next_functions if edge[0] is not None}
    return len(factors) == 2 and all(_follows_call(f) for f, _ in factors)


def ends_in_dot_products(output: Tensor) -> bool:
    last = output.grad_fn
    return last is not None and any(map(_is_dot_product, _nodes_since_calls(last)))
