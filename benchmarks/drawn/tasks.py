"""The commonest families of problems: their data, their model and their main loss."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn import nets
from benchmarks.drawn.dice import Dice
from benchmarks.suite.images import cifar
from benchmarks.suite.problem import Batch, Problem, save_cache, split_examples, train
from benchmarks.suite.text import SHAKESPEARE, WIKITEXT, shuffled_windows
from kfac_train.comparison.race_arms import BUILT_IN

CACHE = Path("runs")
CONTEXT, SYMBOLS, SYNTHETIC_EXAMPLES = 16, 96, 50_000
Criterion = Callable[[Tensor, Tensor], Tensor]


class Task(NamedTuple):
    make_model: nets.MakeModel
    inputs: Tensor
    targets: Tensor
    criterion: Criterion
    batches: tuple[int, ...] = (16, 32, 64, 128, 256)
    max_steps: int = 1000
    augment: Callable[[Tensor], Tensor] | None = None
    # From a batch of inputs to what the model is given.
    arguments: Callable[[Tensor], Batch] = lambda inputs: (inputs,)
    # Whether it may get a second loss, augmentation or a loss that compares examples.
    takes_twists: bool = True
    can_be_compared: bool = True


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def labelled(dice: Dice, signal: Tensor) -> tuple[Tensor, Criterion]:
    """Noisy targets for a signal of (examples, outputs), and a loss that suits them."""
    signal = (signal - signal.mean(0)) / signal.std()
    signal += dice.pick("noise", 0.0, 0.1, 0.3, 1.0) * torch.randn_like(signal)
    loss = dice.pick("loss", "classes", "classes", "binary", "squared", "squared", "absolute")
    if loss == "classes" and signal.shape[1] > 1:
        return signal.argmax(1), cross_entropy
    if loss in ("classes", "binary"):
        return (signal > 0).float(), F.binary_cross_entropy_with_logits
    scale, offset = dice.pick("targets", 0.03, 1, 1, 1, 10, 100), dice.pick("offset", 0, 0, 2)
    return scale * (signal + offset), F.mse_loss if loss == "squared" else F.l1_loss


def table(dice: Dice, data: Path) -> Task:
    """A random net's outputs, from correlated columns."""
    columns, outputs = dice.pick("columns", 4, 12, 32, 64), dice.pick("outputs", 1, 3, 10)
    causes = torch.randn(SYNTHETIC_EXAMPLES, columns)
    hidden = causes @ torch.randn(columns, 16) * dice.between("bend", 0.5, 2) / columns**0.5
    targets, criterion = labelled(dice, hidden.sin() @ torch.randn(16, outputs))
    mixing = torch.eye(columns) + dice.pick("mixing", 0, 1) * torch.randn(columns, columns) / 4
    scales = dice.pick("inputs", 0.1, 1, 1, 1, 10) * torch.ones(columns)
    scales *= (dice.pick("uneven", 0, 0, 1) * torch.randn(columns)).exp()
    return Task(nets.mlp(dice, columns, outputs), causes @ mixing * scales, targets, criterion)


def ratings(dice: Dice, data: Path) -> Task:
    """Columns of ids, some far more common than others, whose hidden vectors interact."""
    fields, rows = dice.pick("fields", 2, 4), dice.pick("rows", 30, 200, 1000)
    ids = (rows * torch.rand(SYNTHETIC_EXAMPLES, fields) ** 3).long()
    vectors = torch.randn(fields, rows, 4)[torch.arange(fields), ids]
    signal = (vectors[:, 0] * vectors[:, 1]).sum(1, keepdim=True) + vectors[:, :, :1].sum(1)
    targets, criterion = labelled(dice, signal)
    return Task(nets.recommender(dice, fields, rows, 1), ids, targets, criterion, max_steps=600)


def shifted_and_flipped(images: Tensor) -> Tensor:
    down, across = torch.randint(3, (2,)).tolist()
    side = images.shape[-1]
    images = F.pad(images, (1, 1, 1, 1))[..., down : down + side, across : across + side]
    return images.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3))


def images(dice: Dice, data: Path) -> Task:
    pixels, labels = cifar(data, 8)
    augment = shifted_and_flipped if dice.pick("augmented", True, False, False) else None
    if dice.pick("convolutional", True, True, False):
        return Task(nets.cnn(dice, 10), pixels, labels, cross_entropy, (16, 32, 64), 500, augment)
    return Task(nets.mlp(dice, 192, 10), pixels, labels, cross_entropy, augment=augment)


def reconstruction(dice: Dice, data: Path) -> Task:
    clean = cifar(data, 8)[0].mean(1).flatten(1)
    noisy = clean + dice.pick("noise", 0.0, 0.5) * torch.randn_like(clean)
    return Task(nets.mlp(dice, 64, 64), noisy, clean, F.mse_loss)


@functools.cache
def _characters(path: Path) -> tuple[Tensor, Tensor]:
    tokens = (torch.tensor(list(path.read_bytes())) - 32).clamp(-1, SYMBOLS - 1) % SYMBOLS
    windows = shuffled_windows(tokens, CONTEXT + 1)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def text(dice: Dice, data: Path) -> Task:
    examples = _characters(data / dice.pick("text", SHAKESPEARE, WIKITEXT))
    make_model = nets.language_model(dice, SYMBOLS, CONTEXT)
    return Task(make_model, *examples, cross_entropy, (4, 8, 16), 400)


@functools.cache
def _pretrained(data: Path, is_text: bool) -> nn.Module:
    """AdamW trains it once: on Wikipedia, or on the first five classes of images."""

    def make_model() -> nn.Module:
        if is_text:
            return nets.Net(nets.Transformer(SYMBOLS, CONTEXT, 40, 2, 0.2), 40, SYMBOLS)
        return nets.Net(nets.convolutions(32, 3, "batch"), 128, 5)

    path, model = CACHE / f"drawn-pretrained-{'text' if is_text else 'images'}.pt", make_model()
    if not path.exists():
        pixels, labels = cifar(data, 8)
        examples = _characters(data / WIKITEXT) if is_text else (pixels, labels)
        examples = examples if is_text else (pixels[labels < 5], labels[labels < 5])
        batches, held_out = split_examples(examples, 32, 1)
        problem = Problem(
            make_model, batches, lambda m, x, y: cross_entropy(m(x), y), held_out, 3000, ""
        )
        settings = BUILT_IN["adamw"].space.start | {"lr": 8e-3, "weight_decay": 0.1}
        adamw = functools.partial(BUILT_IN["adamw"].make, settings=settings, steps=problem.steps)
        save_cache(train(problem, adamw, problem.steps, seed=0).state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model


def fine_tuning(dice: Dice, data: Path) -> Task:
    """A pretrained model goes on to Shakespeare, or to the other five classes."""
    is_text = dice.pick("is text", True, True, False)
    rank = dice.pick("adapter rank", 0, 0, 2, 8) if is_text else 0
    alpha = dice.pick("alpha", 1, 8, 32) if rank else 0
    has_new_head = not is_text or dice.pick("new head", True, False, False)

    def make_model() -> nn.Module:
        with torch.random.fork_rng():
            model: Any = copy.deepcopy(_pretrained(data, is_text))
        if rank:
            add_to = model.requires_grad_(False).body
            nets.add_adapters(add_to, rank, alpha)
        if has_new_head:
            model.head.requires_grad_().reset_parameters()
        return model

    if is_text:
        return Task(make_model, *_characters(data / SHAKESPEARE), cross_entropy, (4, 8, 16), 200)
    pixels, labels = cifar(data, 8)
    kept = labels >= 5
    return Task(make_model, pixels[kept], labels[kept] - 5, cross_entropy, (16, 32, 64), 300)
