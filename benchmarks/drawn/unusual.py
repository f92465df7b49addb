"""Small problems that each show one way in which the default could ruin a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn.densities import Flow
from benchmarks.drawn.twists import resized_crops
from benchmarks.suite.images import cifar, classification_loss
from benchmarks.suite.problem import Batch, Problem, split_examples
from benchmarks.suite.text import SHAKESPEARE, shuffled_windows

BATCH, STEPS, HELD_OUT = 64, 600, 2048


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def _rows(training: int, columns: int) -> Tensor:
    torch.manual_seed(0)
    return torch.randn(training + 2 * HELD_OUT, columns)


def _problem(
    make_model: Callable[[], nn.Module], examples: Batch, loss: Callable[..., Tensor]
) -> Problem:
    batches, held_out = split_examples(examples, BATCH, HELD_OUT, is_shuffled=True)
    return Problem(make_model, batches, loss, held_out, STEPS, "")


def categories(data: Path) -> Problem:
    """One epoch over rows of three one-hot fields, which have 216 combinations."""
    fields = _rows(BATCH * STEPS, 18).view(-1, 3, 6).argmax(2)
    labels = (2 * torch.randn(6, 6, 6))[fields.unbind(1)].sigmoid().bernoulli().long()
    examples = F.one_hot(fields).flatten(1).float(), labels
    return _problem(lambda: mlp(18, 2), examples, lambda m, x, y: F.cross_entropy(m(x), y))


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.queries, self.answers = mlp(20, 16), mlp(20, 16)

    def forward(self, queries: Tensor, answers: Tensor) -> Tensor:
        return self.queries(queries) @ self.answers(answers).T


def retrieval(data: Path) -> Problem:
    """Each query must pick its answer from a batch. Both are noisy views of 1,000 causes."""
    causes = _rows(1000, 6)
    views = [(0.4 * causes @ torch.randn(6, 20)).tanh() for _ in range(2)]

    def loss(model: nn.Module, queries: Tensor, answers: Tensor) -> Tensor:
        scores = torch.cat(list(map(model, queries.split(BATCH), answers.split(BATCH))))
        return F.cross_entropy(scores, torch.arange(len(scores)) % BATCH)

    return _problem(Towers, tuple(own + 0.5 * torch.randn_like(own) for own in views), loss)


def learned_variance(data: Path) -> Problem:
    """A Gaussian's mean and log-variance, from 1,000 rows."""
    rows = _rows(1000, 8)
    mean, log_deviation = (rows @ torch.randn(8, 2) / 3).sin().unbind(1)
    targets = mean + (log_deviation / 2 - 1).exp() * torch.randn_like(mean)

    def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        means, log_variances = model(inputs).unbind(1)
        return F.gaussian_nll_loss(means, targets, log_variances.exp(), full=True)

    return _problem(lambda: mlp(8, 2), (rows, targets), loss)


def mixture_density(data: Path) -> Problem:
    """A mixture of three Gaussians, from 500 rows."""
    rows = _rows(500, 8)
    targets = (rows @ torch.randn(8, 1) / 3).sin() + 0.3 * torch.randn(len(rows), 1)

    def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        shares, means, log_scales = model(inputs).chunk(3, 1)
        densities = torch.distributions.Normal(means, log_scales.exp()).log_prob(targets)
        return -(shares.log_softmax(1) + densities).logsumexp(1).mean()

    return _problem(lambda: mlp(8, 9), (rows, targets), loss)


def flow(data: Path) -> Problem:
    """The density of 500 rows that lie near a curved surface."""
    rows = (_rows(500, 3) @ torch.randn(3, 8)).sin()
    make_model = partial(Flow, partial(mlp, 4, 8), 4)
    return _problem(make_model, (rows + 0.3 * torch.randn_like(rows),), lambda m, x: m(x).mean())


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTM(8, 48), nn.Linear(48, 4)

    def forward(self, steps: Tensor) -> Tensor:
        return self.head(self.cell(steps)[0].mean(0))


def sequences(data: Path) -> Problem:
    """An LSTM classifies 500 sequences, with the examples on the second axis as torch has them."""
    steps = _rows(500, 80).view(-1, 10, 8)
    scores = steps.mean(1) @ torch.randn(8, 4)
    labels = (scores + 0.4 * torch.randn_like(scores)).argmax(1)
    return _problem(
        Reader, (steps, labels), lambda m, x, y: F.cross_entropy(m(x.swapaxes(0, 1)), y)
    )


def contexts(data: Path) -> Problem:
    """One epoch of predicting a character from the three before it, which recur by chance."""
    text = torch.tensor(list((data / SHAKESPEARE).read_bytes()))
    symbols, text = text.unique(return_inverse=True)
    windows = shuffled_windows(text, 4)[: BATCH * STEPS + 2 * HELD_OUT]

    def make_model() -> nn.Module:
        return nn.Sequential(nn.Embedding(len(symbols), 10), nn.Flatten(), mlp(30, len(symbols)))

    return _problem(make_model, (windows[:, :3], windows[:, 3]), classification_loss)


def few_cropped_images(data: Path) -> Problem:
    """300 images, drawn with replacement and cropped a little."""
    examples = tuple(part[: 300 + 2 * HELD_OUT] for part in cifar(data, 16))
    batches, held_out = split_examples(examples, BATCH, HELD_OUT)
    return Problem(
        lambda: nn.Sequential(nn.Flatten(), mlp(768, 10)),
        lambda: ((resized_crops(images, 0.1), labels) for images, labels in batches()),
        classification_loss,
        held_out,
        STEPS,
        "",
    )


def rare_class(data: Path) -> Problem:
    """One epoch with a class of one row in 200. The score is the divergence from the true odds."""
    rows = _rows(BATCH * STEPS, 10)
    chances = (2 * rows[:, 0] * rows[:, 1].tanh() + rows[:, 2] - 6.6).sigmoid()

    def loss(model: nn.Module, inputs: Tensor, labels: Tensor, chances: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(inputs)[:, 0], labels)

    def score(model: nn.Module, inputs: Tensor, labels: Tensor, chances: Tensor) -> Tensor:
        return loss(model, inputs, chances, chances) - F.binary_cross_entropy(chances, chances)

    problem = _problem(lambda: mlp(10, 1), (rows, chances.bernoulli(), chances), loss)
    return replace(problem, score=score)


UNUSUAL = {
    problem.__name__: problem
    for problem in (
        categories,
        retrieval,
        learned_variance,
        mixture_density,
        flow,
        sequences,
        contexts,
        few_cropped_images,
        rare_class,
    )
}
