"""Walking an autograd graph from its outputs toward its leaves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def operands(node: Any) -> list[Any]:
    return [before for before, _ in node.next_functions if before is not None]


def nodes_before(
    lasts: Iterable[Any], is_end: Callable[[Any], bool] = lambda node: False
) -> Iterator[Any]:
    """Each node once, with `lasts` themselves. An end is included, but not what lies before it."""
    seen = set(lasts)
    waiting = list(seen)
    while waiting:
        yield (node := waiting.pop())
        new = set() if is_end(node) else set(operands(node)) - seen
        seen |= new
        waiting += new
