"""The ladders at sizes that need a GPU: Llamas up to width 1,024, on Python source.

    python -m benchmarks.drawn.gpu_ladders

It downloads nothing, as its text is the source of torch and of the packages that torch needs. The
passes are compiled, and run under bfloat16 autocast.
"""

import argparse
import importlib.util
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.suite.problem import Problem, on_device, save_cache
from benchmarks.suite.races import Races, Record
from benchmarks.suite.tables import loss_table, ratio_table, show
from benchmarks.suite.text import shuffled_windows
from kfac_train.models.llama import Llama

PACKAGES = "torch", "sympy", "networkx"
CACHE = Path("runs/python-tokens.pt")
VOCABULARY, CONTEXT, HELD_OUT_WINDOWS = 8192, 256, 512
# One file in this many is held out for validation, and another for the test.
HELD_OUT_ONE_IN = 40
TRIALS = 20


def _source_files() -> dict[str, list[str]]:
    files: dict[str, list[str]] = {"validation": [], "test": [], "train": []}
    for package in PACKAGES:
        spec: Any = importlib.util.find_spec(package)
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*.py")):
            draw = zlib.crc32(path.relative_to(root).as_posix().encode()) % HELD_OUT_ONE_IN
            files[list(files)[min(draw, 2)]].append(path.read_text(encoding="utf-8"))
    return files


def windows() -> dict[str, Tensor]:
    """For each split, disjoint stretches of its text in a fixed random order."""
    from tokenizers import ByteLevelBPETokenizer

    if not CACHE.exists():
        files, tokenizer, splits = _source_files(), ByteLevelBPETokenizer(), {}
        tokenizer.train_from_iterator(files["train"][::8], VOCABULARY, show_progress=False)
        for name, texts in files.items():
            parts = [
                torch.tensor(own.ids, dtype=torch.long) for own in tokenizer.encode_batch(texts)
            ]
            splits[name] = shuffled_windows(torch.cat(parts), CONTEXT + 1)
        save_cache(splits, CACHE)
    return dict(torch.load(CACHE))


def _loss(model: nn.Module, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return -model(rows[:, :-1], rows[:, 1:])[0].mean()  # type: ignore[no-any-return]


def llama(width: int = 256, layers: int = 4, rows: int = 32, steps: int = 600) -> Problem:
    splits, compiled = windows(), torch.compile(_loss, dynamic=False)
    train = splits.pop("train")

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        # A refresh has hooks, which would have to be compiled anew for every run's model.
        return (_loss if model._forward_hooks else compiled)(model, rows)

    def score(model: nn.Module, rows: Tensor) -> Tensor:
        return torch.stack([_loss(model, part) for part in rows.split(64)]).mean()

    return Problem(
        partial(Llama, VOCABULARY, context=CONTEXT, layers=layers, width=width, heads=width // 64),
        lambda: (train[torch.randint(len(train), (rows,))],),
        loss,
        {name: (own[:HELD_OUT_WINDOWS],) for name, own in splits.items()},
        steps,
        f"{rows * CONTEXT:,} tokens",
        score,
    )


RUNGS: dict[str, Callable[[], Problem]] = {
    "width-256": llama,
    "width-512": partial(llama, width=512),
    "width-1024": partial(llama, width=1024),
    "large-batch": partial(llama, rows=128, steps=400),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", default=list(RUNGS), choices=list(RUNGS))
    parser.add_argument("--no-timing", action="store_true")
    options, record, device = parser.parse_args(), Record("gpu-ladders"), torch.device("cuda")
    torch._dynamo.config.recompile_limit = 4 * len(RUNGS)
    rungs = {
        name: Races(name, on_device(RUNGS[name](), device), record, 1, TRIALS)
        for name in options.problems
    }
    ratios = ratio_table(rungs, ["adamw", "muon"], not options.no_timing)
    show([ratios, loss_table(rungs, ["ours", "adamw", "muon"])], device)


if __name__ == "__main__":
    main()
