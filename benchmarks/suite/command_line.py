"""What the benchmarks' commands share: their options, and how they set up the process."""

import argparse
from collections.abc import Collection
from pathlib import Path

import torch

from kfac_train.runtime.allocator import keep_freed_memory


def start(description: str | None, problems: Collection[str]) -> argparse.Namespace:
    """`publishes` in the result says whether this command gives a whole table, to be kept."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--problems", nargs="+", default=list(problems), choices=list(problems))
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()
    options.publishes = set(options.problems) == set(problems) and not options.no_timing
    use_one_thread()
    return options


def use_one_thread() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
