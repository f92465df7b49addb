"""`KFAC(model, optimizer)` with no settings, at the rate that suits SGD, on other nets and data.

SGD's rate is the best of a grid by held-out loss. Every run has a full schedule, and figures are
means over seeds. The text is any file, such as WikiText-2, read as characters.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from kfac_train import KFAC, CriterionsFactory
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import time_interleaved
from kfac_train.data import digits
from kfac_train.data.examples import Examples, Request
from kfac_train.data.tensor_images import TensorImages
from kfac_train.data.text.corpus import Windows, load_corpus
from kfac_train.models.transformer import Transformer

RATES = (0.01, 0.03, 0.1, 0.3, 1.0)


class Problem(NamedTuple):
    make_model: Callable[[], nn.Module]
    criterion: str
    train: Examples
    held_out: Any
    batch: int
    steps: int


def mlp() -> nn.Module:
    hidden = [nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def problems(text: Path) -> dict[str, Problem]:
    train, test = (
        TensorImages(split, digits.NORMALISATION, torch.device("cpu"), max_shift=1)
        for split in digits.load_digits()
    )
    shifted = test.load(Request(list(range(len(test))), seed=0))
    corpus = load_corpus(text, "char", Path("runs/tokens"))
    return {
        "MLP, shifted digits": Problem(mlp, "cross_entropy", train, shifted, 64, 300),
        "CNN without norms, shifted digits": Problem(cnn, "cross_entropy", train, shifted, 64, 300),
        "transformer, characters": Problem(
            lambda: Transformer(len(corpus.tokenizer), context=32, layers=2, width=64, heads=2),
            "token_cross_entropy",
            Windows(corpus.train, 32),
            Windows(corpus.valid, 32).load(Request(list(range(500)))),
            16,
            400,
        ),
    }


def training(problem: Problem, rate: float, steps: int, seed: int, kfac: bool) -> Iterator[Any]:
    """Takes a step for each item, which is the criterion."""
    torch.manual_seed(seed)
    model = problem.make_model()
    criterion = CriterionsFactory.build_criterion(problem.criterion, model)
    optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=1e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.2 * steps), (steps - step) / (0.8 * steps))
    )
    preconditioner = KFAC(model, optimizer) if kfac else None
    for step in range(steps):
        indices = torch.randint(len(problem.train), (problem.batch,)).tolist()
        optimizer.zero_grad()
        criterion.reduce(criterion(problem.train.load(Request(indices, step)))).backward()
        if preconditioner:
            preconditioner.step()
        optimizer.step()
        scheduler.step()
        yield criterion


def step_cost(problem: Problem) -> float:
    """K-FAC's over SGD's, interleaved, over the steps of K-FAC's half-length run."""
    steps = problem.steps // 2
    runs = {name: training(problem, RATES[0], steps, 0, name == "kfac") for name in ("kfac", "sgd")}
    contenders = {name: run.__next__ for name, run in runs.items()}
    time_interleaved(contenders, 1)  # It builds the models.
    seconds = time_interleaved(contenders, steps - 1)
    return seconds["kfac"] / seconds["sgd"]


def held_out_loss(problem: Problem, rate: float, steps: int, seed: int, kfac: bool) -> float:
    *_, criterion = training(problem, rate, steps, seed, kfac)
    with torch.no_grad():
        return criterion.reduce(criterion(problem.held_out)).nan_to_num(math.inf, math.inf).item()


def measure(problem: Problem, seeds: int) -> list[object]:
    def mean(rate: float, kfac: bool, share: float = 1) -> float:
        steps = round(share * problem.steps)
        return statistics.fmean(held_out_loss(problem, rate, steps, s, kfac) for s in range(seeds))

    sgd = {rate: mean(rate, kfac=False) for rate in RATES}
    best = min(sgd, key=sgd.__getitem__)
    row: list[object] = [problem.steps, best, f"{sgd[best]:.3f}", f"{mean(best, True, 0.5):.3f}"]
    for rate in (best / 3, best * 3):
        row.append(f"{mean(rate, kfac=True):.3f} / {mean(rate, kfac=False):.3g}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    cases = problems(options.text)
    costs = {name: f"{step_cost(problem):.2f}" for name, problem in cases.items()}
    print("Timing is done; the rest may share the machine.", flush=True)
    rows = [[name, costs[name], *measure(p, options.seeds)] for name, p in cases.items()]
    header = ["held-out loss", "step cost", "steps", "SGD's rate", "SGD", "K-FAC, half steps"]
    print(table([*header, "rate / 3: K-FAC / SGD", "rate x 3: K-FAC / SGD"], rows))


if __name__ == "__main__":
    main()
