"""Problems that users are known to try first: small tables, a SIREN and `unusual.py`.

python -m benchmarks.drawn.known DATA

No rival is tuned, because a search would fit the noise of so few validation rows.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn.unusual import UNUSUAL, mlp
from benchmarks.suite.command_line import parser_for, use_one_thread
from benchmarks.suite.images import cifar
from benchmarks.suite.problem import Problem, split_examples
from benchmarks.suite.races import Races, Record
from benchmarks.suite.tables import loss_table, show

EPOCHS, BATCH, SEEDS = 100, 32, 5


def small_table(name: str, data: Path, is_raw: bool = False) -> Problem:
    from sklearn import datasets

    options = {"scaled": False} if is_raw and name == "diabetes" else {}
    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True, **options))
    x = (x if is_raw else (x - x.mean(0)) / x.std(0).clamp_min(1e-6)).float()
    is_regression = y.is_floating_point()
    y = ((y - y.mean()) / y.std()).float()[:, None] if is_regression else y
    criterion = F.mse_loss if is_regression else F.cross_entropy
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    batches, held_out = split_examples((x[order], y[order]), BATCH, len(x) // 5, is_shuffled=True)
    make_model = partial(mlp, x.shape[1], 1 if is_regression else int(y.max()) + 1)
    steps = EPOCHS * math.ceil(0.6 * len(x) / BATCH)
    return Problem(make_model, batches, lambda m, x, y: criterion(m(x), y), held_out, steps, "")


class Siren(nn.Module):
    """Sitzmann et al. (arXiv 2006.09661), with their first weights."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        sizes = [2, width, width, width, 3]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in zip(sizes, sizes[1:]))
        for number, weight in enumerate(p for p in self.parameters() if p.ndim > 1):
            bound = math.sqrt(6 / width) / 30 if number else 1 / 2
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = torch.sin(30 * layer(x))
        return self.layers[-1](x)


def siren(data: Path) -> Problem:
    """It fits one image in full batches, and is scored on that image."""
    places = torch.cartesian_prod(*[torch.linspace(-1, 1, 32)] * 2)
    batch = places, cifar(data, 32)[0][0].flatten(1).T / 2
    held_out = {"validation": batch, "test": batch}
    return Problem(
        Siren, lambda: repeat(batch), lambda m, x, y: F.mse_loss(m(x), y), held_out, 500, ""
    )


TABLES = ("wine", "breast_cancer", "diabetes", "digits")
KNOWN: dict[str, Callable[[Path], Problem]] = {name: partial(small_table, name) for name in TABLES}
KNOWN |= {f"raw_{name}": partial(small_table, name, is_raw=True) for name in TABLES}
KNOWN |= {"siren": siren} | UNUSUAL


def main() -> None:
    options, record = parser_for(__doc__, KNOWN).parse_args(), Record("known")
    use_one_thread()
    problems = {
        name: Races(name, KNOWN[name](options.data), record, SEEDS, trials=0)
        for name in options.problems
    }
    show([loss_table(problems, ["ours", "default"])])


if __name__ == "__main__":
    main()
