"""Examples for a batch of graphs, whose nodes are numbered anew whenever the graphs are shuffled.

Each node is an example. It is described by the Weisfeiler-Leman hash of its surroundings, which
does not depend on the numbering. Its features alone would repeat on any data, as atoms do.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.optimizer.hashes import hashes_of_values, scrambled

# A node's hash covers this many hops, so that few nodes of different molecules share one.
HOPS = 8


def _surroundings(nodes: Tensor, edges: Tensor) -> Tensor:
    hashes, (sources, targets) = hashes_of_values(nodes), edges % len(nodes)
    for _ in range(HOPS):
        hashes = scrambled((3 * hashes).index_add_(0, targets, hashes[sources]))
    return hashes


def _of_rows(inputs: Sequence[Tensor], rows: int) -> Tensor:
    """A tensor of another length counts as a whole."""
    hashes = [hashes_of_values(own) for own in inputs]
    return torch.stack([h if len(h) == rows else h.sum().expand(rows) for h in hashes]).sum(0)


def as_examples(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A row for each node, if the inputs hold one edge list of shape (2, edges), and nodes.

    The first other tensor has the nodes' features. Any other inputs are returned as they are.
    """
    pairs = [own for own in inputs if len(own) == 2]
    others = [own for own in inputs if len(own) != 2]
    if len(pairs) != 1 or not others or len({own.device for own in inputs}) > 1:
        return inputs
    edges, nodes = pairs[0], others[0]
    # A sequence's mask or positions are as long as the sequence. A broadcast tensor has one row.
    are_nodes = nodes.ndim <= 2 and len(nodes) not in (1, edges.shape[-1])
    if not (are_nodes and edges.ndim == 2 and edges.dtype == torch.long):
        return inputs
    # The edges may also join something else, such as the columns, or all users and items.
    joins_rows = edges.amax() < len(nodes)
    hashes = _surroundings(nodes, edges).where(joins_rows, _of_rows(inputs, len(nodes)))
    # A single column would be taken for an id, whose repeats do no harm.
    return [torch.stack([hashes, scrambled(hashes)], 1)]
