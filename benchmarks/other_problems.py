"""Small training problems that no default was tuned on."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from untuned_nets import cnn, mlp

from kfac_train.data import digits
from kfac_train.data.examples import Request
from kfac_train.data.tensor_images import LabelledImages, TensorImages


class Problem(NamedTuple):
    make_model: Callable[[], nn.Module]
    batch_loss: Callable[[nn.Module], Tensor]
    held_out_loss: Callable[[nn.Module], Tensor]
    steps: int

    def loss_after(
        self, model: nn.Module, optimizer: Optimizer, schedule: Callable[[int], float], steps: int
    ) -> float:
        """The held-out loss after training, or infinity if that diverged."""
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        for _ in range(steps):
            optimizer.zero_grad()
            self.batch_loss(model).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            return self.held_out_loss(model.eval()).nan_to_num(math.inf, math.inf).item()


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, 2)
        self.positions = nn.Parameter(0.02 * torch.randn(9, 32))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
                for _ in "12"
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 32), nn.Linear(64, vocabulary)
        self.lstm = nn.LSTM(32, 64, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def mixture(vocabulary: int) -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(vocab_size=vocabulary, **shape, **heads))


def image_problem(make_model: Callable[[], nn.Module], for_tuning: bool = False) -> Problem:
    """Digits, shifted at random by a pixel. For tuning, training images stand in for the test's."""
    splits = list(digits.load_digits())
    if for_tuning:
        parts = slice(digits.TEST_IMAGES, None), slice(digits.TEST_IMAGES)
        splits = [LabelledImages(*(x[part] for x in splits[0])) for part in parts]
    train, test = (
        TensorImages(split, digits.NORMALISATION, torch.device("cpu"), max_shift=1)
        for split in splits
    )
    held_out = test.load(Request(list(range(len(test))), seed=0))

    def batch_loss(model: nn.Module) -> Tensor:
        *indices, seed = torch.randint(len(train), (65,)).tolist()
        images, labels = train.load(Request(indices, seed))
        return F.cross_entropy(model(images), labels)

    return Problem(
        make_model, batch_loss, lambda m: F.cross_entropy(m(held_out[0]), held_out[1]), 300
    )


def text_problem(make_model: Callable[[int], nn.Module], text: Path) -> Problem:
    """Bytes of a text, whose last twentieth is held out."""
    symbols, tokens = torch.tensor(list(text.read_bytes())).unique(return_inverse=True)
    windows = tokens[: len(tokens) // 33 * 33].view(-1, 33)
    train, held_out = windows.tensor_split([len(windows) * 19 // 20])

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        output = model(rows[:, :-1])
        return F.cross_entropy(
            getattr(output, "logits", output).flatten(0, 1), rows[:, 1:].flatten()
        )

    return Problem(
        lambda: make_model(len(symbols)),
        lambda model: loss(model, train[torch.randint(len(train), (16,))]),
        lambda model: loss(model, held_out[:500]),
        300,
    )


def poisson_problem() -> Problem:
    """A physics-informed net for u'' = f on (-1, 1), scored by its error from the true u."""

    def truth(x: Tensor) -> Tensor:
        return torch.sin(2 * math.pi * x)

    def residual(model: nn.Module) -> Tensor:
        x = (2 * torch.rand(64, 1) - 1).requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        [bend] = torch.autograd.grad(slope.sum(), x, create_graph=True)
        inside = (bend / (2 * math.pi) ** 2 + truth(x)).square().mean()
        return inside + model(torch.tensor([[-1.0], [1.0]])).square().mean()

    def make_model() -> nn.Module:
        hidden = [nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()]
        return nn.Sequential(*hidden, nn.Linear(32, 1))

    grid = torch.linspace(-1, 1, 200)[:, None]
    return Problem(make_model, residual, lambda model: F.mse_loss(model(grid), truth(grid)), 600)


def problems(text: Path) -> dict[str, Problem]:
    return {
        "MLP": image_problem(mlp),
        "CNN without norms": image_problem(cnn),
        "ViT": image_problem(ViT),
        "Mixture of experts": text_problem(mixture, text),
        "LSTM": text_problem(Recurrent, text),
        "PINN": poisson_problem(),
    }
