"""The families of problems whose inputs are sequences or graphs."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn import nets
from benchmarks.drawn.dice import Dice
from benchmarks.drawn.tasks import SYNTHETIC_EXAMPLES, Criterion, Task, labelled

CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
NODES, KINDS_OF_NODE = 10, 6


class Cell(nn.Module):
    def __init__(self, kind: str, inputs: int, width: int, batch_first: bool) -> None:
        super().__init__()
        self.cell = CELLS[kind](inputs, width, batch_first=batch_first)

    def forward(self, steps: Tensor) -> Tensor:
        states = self.cell(steps)[0]
        return states if self.cell.batch_first else states.swapaxes(0, 1)


class CausalConvolutions(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv1d(inputs, width, 3), nn.Conv1d(width, width, 3, 1, 0, 2)

    def forward(self, steps: Tensor) -> Tensor:
        return self.second(self.first(F.pad(steps.mT, (6, 0))).relu()).relu().mT


class Pooled(nn.Module):
    def __init__(self, reader: nn.Module, pool: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.reader, self.pool = reader, pool

    def forward(self, steps: Tensor) -> Tensor:
        return self.pool(self.reader(steps))


POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "last": lambda states: states[:, -1],
    "mean": lambda states: states.mean(1),
    "every": lambda states: states,
}


def _reading(
    dice: Dice, steps: Tensor, targets: Tensor, criterion: Criterion, outputs: int, pool: str
) -> Task:
    """The task, with a net that reads `steps` of the shape (examples, length, channels)."""
    kind, width = (
        dice.pick("reader", "lstm", *CELLS, "convolutions"),
        dice.pick("width", 16, 32, 48),
    )
    is_sequence_first = kind in CELLS and dice.pick("sequence first", True, False, False)

    def make_net() -> nets.Net:
        if kind in CELLS:
            reader: nn.Module = Cell(kind, steps.shape[2], width, not is_sequence_first)
        else:
            reader = CausalConvolutions(steps.shape[2], width)
        return nets.Net(Pooled(reader, POOLS[pool]), width, outputs)

    task = Task(nets.initialised(dice, make_net), steps, targets, criterion, (16, 32, 64), 600)
    return task._replace(arguments=lambda x: (x.swapaxes(0, 1),)) if is_sequence_first else task


def sequences(dice: Dice, data: Path) -> Task:
    """Each target depends on pairs of neighbouring steps, and most on the late ones."""
    channels, outputs = dice.pick("channels", 2, 6, 16), dice.pick("outputs", 1, 3, 10)
    steps = torch.randn(SYNTHETIC_EXAMPLES, length := dice.pick("length", 6, 12), channels)
    pairs = torch.cat([steps, steps.roll(1, 1)], 2)
    features = (pairs @ torch.randn(2 * channels, 8) / channels**0.5).tanh()
    weights = dice.pick("memory", 0.6, 1.0) ** torch.arange(length).flip(0)
    targets, criterion = labelled(dice, weights.float() @ features @ torch.randn(8, outputs))
    return _reading(dice, steps, targets, criterion, outputs, dice.pick("pool", "last", "mean"))


def forecasts(dice: Dice, data: Path) -> Task:
    """Overlapping windows of one series, which has two seasons and noise that fades."""
    channels, length = dice.pick("channels", 1, 1, 4), dice.pick("length", 8, 16)
    times = torch.arange(SYNTHETIC_EXAMPLES)[:, None, None]
    seasons = (times / (1 + 4 * torch.rand(channels, 2))).sin().sum(2)
    fading = dice.pick("memory", 0.3, 0.8) ** torch.arange(20.0).flip(0)
    noise = torch.randn(SYNTHETIC_EXAMPLES + 19, channels).unfold(0, 20, 1) @ fading
    series = seasons + dice.pick("noise", 0.1, 0.3, 1.0) * noise / noise.std()
    windows = (series / series.std()).unfold(0, length + 1, 1).mT
    pool = dice.pick("pool", "last", "last", "every")
    inputs, targets = windows[:, :-1], POOLS[pool](windows[:, 1:])
    criterion = F.l1_loss if dice.pick("absolute", True, False, False) else F.mse_loss
    task = _reading(dice, inputs, targets, criterion, channels, pool)
    # A loss that compares examples would be scored on neighbouring windows alone.
    return task._replace(can_be_compared=False)


class MessagePassing(nn.Module):
    """A graph isomorphism network (Xu et al., arXiv 1810.00826), for graphs of one size."""

    def __init__(self, width: int, depth: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.kinds = nn.Embedding(KINDS_OF_NODE, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), norm(width), nn.ReLU()) for _ in range(depth)
        )

    def forward(self, kinds: Tensor, edges: Tensor) -> Tensor:
        nodes = self.kinds(kinds)
        for layer in self.layers:
            nodes = layer(nodes.index_add(0, edges[1], nodes[edges[0]]))
        return nodes.unflatten(0, (-1, NODES)).mean(1)


def _joined(trees: Tensor) -> tuple[Tensor, Tensor]:
    """One graph for the whole batch, as PyTorch Geometric makes it."""
    kinds, parents = trees.unbind(2)
    numbers = torch.arange(kinds.numel()).view_as(kinds)
    edges = torch.stack([numbers, numbers.gather(1, parents)])[:, :, 1:].flatten(1)
    return kinds.flatten(), torch.cat([edges, edges.flip(0)], 1)


def graphs(dice: Dice, data: Path) -> Task:
    """Random trees, whose targets are sums over their edges."""
    kinds = (KINDS_OF_NODE * torch.rand(SYNTHETIC_EXAMPLES, NODES) ** 2).long()
    parents = (torch.rand(kinds.shape) * torch.arange(NODES)).long()
    bonds = torch.randn(KINDS_OF_NODE, KINDS_OF_NODE, outputs := dice.pick("outputs", 1, 3, 10))
    of_edges = (bonds + bonds.swapaxes(0, 1))[kinds, kinds.gather(1, parents)]
    targets, criterion = labelled(dice, of_edges[:, 1:].sum(1))
    width, depth = dice.pick("width", 16, 32, 64), dice.pick("depth", 1, 2, 3)
    norm = nets.NORMS[dice.pick("norm", None, *nets.NORMS)]
    make_model = nets.initialised(
        dice, lambda: nets.Net(MessagePassing(width, depth, norm), width, outputs)
    )
    trees = torch.stack([kinds, parents], 2)
    return Task(make_model, trees, targets, criterion, (16, 32, 64), 600, arguments=_joined)
