"""What the benchmarks' commands share: their options, and how they set up the process."""

import argparse
from collections.abc import Collection
from pathlib import Path

import torch

from kfac_train.runtime.allocator import keep_freed_memory


def parser_for(description: str | None, problems: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--problems", nargs="+", default=list(problems), choices=list(problems))
    return parser


def use_one_thread() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
