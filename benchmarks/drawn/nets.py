"""Architectures. Each function makes its choices at once, and returns a maker of fresh models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.drawn.dice import Dice
from kfac_train.models.llama import LlamaBlock

MakeModel = Callable[[], nn.Module]
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
NORMS = {None: nn.Identity, "layer": nn.LayerNorm, "batch": nn.BatchNorm1d}
INITIALISERS: dict[str, Callable[[Tensor], object]] = {
    "torch": lambda weight: None,
    "0.02": partial(nn.init.normal_, std=0.02),
    "kaiming": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
}


class Net(nn.Module):
    """A body and a head, so that a second loss can read the features between them."""

    def __init__(self, body: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(self.body(*inputs))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def initialised(dice: Dice, make_net: Callable[[], Net]) -> MakeModel:
    initialise = INITIALISERS[dice.pick("weights", "torch", "torch", "torch", *INITIALISERS)]
    has_zero_head = dice.pick("zero head", True, *[False] * 9)

    def make_model() -> nn.Module:
        net = make_net()
        for module in net.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                initialise(module.weight)
        if has_zero_head:
            nn.init.zeros_(net.head.weight)
        return net

    return make_model


def mlp(dice: Dice, inputs: int, outputs: int) -> MakeModel:
    width, depth = dice.pick("width", 16, 32, 64, 64, 96, 128), dice.pick("depth", 1, 2, 2, 3, 5)
    norm = NORMS[dice.pick("norm", None, *NORMS)]
    activation = ACTIVATIONS[dice.pick("activation", "relu", *ACTIVATIONS)]
    block = Residual if dice.pick("residual", True, False, False) else nn.Sequential
    dropout = dice.pick("dropout", 0.0, 0.0, 0.0, 0.1)

    def layer(fan_in: int) -> list[nn.Module]:
        return [nn.Linear(fan_in, width), norm(width), activation(), nn.Dropout(dropout)]

    def make_net() -> Net:
        blocks = [block(*layer(width)) for _ in range(depth - 1)]
        return Net(nn.Sequential(nn.Flatten(), *layer(inputs), *blocks), width, outputs)

    return initialised(dice, make_net)


def convolutions(width: int, depth: int, norm: str | None) -> nn.Sequential:
    """From an image of side 8 to 4 × width features."""
    norms: Any = {None: nn.Identity, "batch": nn.BatchNorm2d, "group": partial(nn.GroupNorm, 4)}

    def layer(inputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, width, 3, stride, 1), norms[norm](width), nn.ReLU()]

    blocks = [Residual(*layer(width, 1)) for _ in range(depth - 2)]
    return nn.Sequential(*layer(3, 2), *blocks, *layer(width, 2), nn.Flatten())


def cnn(dice: Dice, outputs: int) -> MakeModel:
    width, depth = dice.pick("width", 16, 24, 32), dice.pick("depth", 2, 3, 4)
    norm = dice.pick("norm", None, "batch", "batch", "group")
    return initialised(dice, lambda: Net(convolutions(width, depth, norm), 4 * width, outputs))


class Transformer(nn.Module):
    """Llama's blocks, with learned positions."""

    def __init__(self, vocabulary: int, context: int, width: int, depth: int, std: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=std)
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.ModuleList(LlamaBlock(width, 2, 0.0) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places
        for block in self.blocks:
            x = block(x, x.new_ones(()), x.new_zeros(()))
        return self.norm(x)


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, width: int, std: float) -> None:
        super().__init__()
        self.tokens, self.cell = nn.Embedding(vocabulary, width), nn.LSTM(width, width)
        nn.init.normal_(self.tokens.weight, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.cell(self.tokens(tokens.T))[0].transpose(0, 1)


def language_model(dice: Dice, vocabulary: int, context: int) -> MakeModel:
    width, std = dice.pick("width", 16, 32, 48), dice.pick("embedding", 0.02, 0.2, 1.0)
    depth = dice.pick("blocks", 0, 1, 1, 2)  # With none, it is an LSTM.
    is_tied = std < 1 and dice.pick("tied", True, False)

    def make_net() -> Net:
        if depth:
            body: nn.Module = Transformer(vocabulary, context, width, depth, std)
        else:
            body = Recurrent(vocabulary, width, std)
        net = Net(body, width, vocabulary)
        if is_tied:
            net.head.weight = body.get_parameter("tokens.weight")
        return net

    return make_net if is_tied else initialised(dice, make_net)


class Fields(nn.Module):
    """A table for each column of the input, as in a recommender."""

    def __init__(self, fields: int, rows: int, width: int, std: float) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        for table in self.parameters():
            nn.init.normal_(table, std=std)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(own) for table, own in zip(self.tables, ids.T)], 1)
        return torch.cat([vectors.flatten(1), vectors[:, 0] * vectors[:, 1]], 1)


def recommender(dice: Dice, fields: int, rows: int, outputs: int) -> MakeModel:
    width, std = dice.pick("width", 8, 16, 32), dice.pick("embedding", 0.02, 0.2, 1.0)

    def make_net() -> Net:
        mixer = [nn.Linear((fields + 1) * width, 2 * width), nn.ReLU()]
        return Net(nn.Sequential(Fields(fields, rows, width, std), *mixer), 2 * width, outputs)

    return initialised(dice, make_net)


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.scale = base, alpha / rank
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * self.up(self.down(x))


def add_adapters(body: nn.Module, rank: int, alpha: float) -> None:
    for parent in list(body.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, rank, alpha))
