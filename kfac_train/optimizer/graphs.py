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


def _surroundings(nodes: Tensor, edges: Tensor, further: Sequence[Tensor]) -> Tensor:
    """A further vector of integers is taken to give each node's graph, and so is no feature."""
    hashes, (sources, targets) = hashes_of_values(nodes), edges % len(nodes)
    ids = [own for own in further if own.ndim == 1 and not own.is_floating_point()]
    owners = [own.long() for own in ids if len(own) == len(nodes)]
    of_edges = torch.zeros_like(sources)
    for own in further:
        found = hashes_of_values(own)
        if len(own) == len(nodes) and (own.ndim > 1 or own.is_floating_point()):
            hashes = 3 * hashes + found
        elif len(own) == len(sources) != len(nodes):
            of_edges = 3 * of_edges + found
        elif own.is_floating_point():
            hashes = 3 * hashes + (found[owners[-1] % len(own)] if owners else found.sum())
    for _ in range(HOPS):
        hashes = (3 * hashes).index_add_(0, targets, scrambled(hashes[sources] + of_edges))
    return scrambled(hashes)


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
    # The edges may also join something else, such as the columns, or a few pairs to score.
    is_joined = edges.new_zeros(len(nodes), dtype=torch.bool)
    is_joined.index_fill_(0, edges[1] % len(nodes), True)
    is_joined &= edges.amax() + 1 == len(nodes)
    hashes = _surroundings(nodes, edges, others[1:]).where(is_joined, _of_rows(inputs, len(nodes)))
    # A single column would be taken for an id, whose repeats do no harm.
    return [torch.stack([hashes, scrambled(hashes)], 1)]
