"""A run's figures as they come: metrics.jsonl, TensorBoard, and the terminal."""

import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kfac_train.runtime import console
from kfac_train.runtime.files import read_json_lines, to_json, write_json_lines
from kfac_train.training.checkpoints.run_folder import writing_to

PLAIN_LINE_SECONDS = 10
SHOWN = ("loss", "accuracy", "preference_accuracy", "perplexity", "lr")


def describe(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {metrics[name]:{'.2%' if 'accuracy' in name else '.4g'}}"
        for name in SHOWN
        if name in metrics
    )


class Records:
    """Does nothing, as befits every rank but 0."""

    def advance(self, step: int) -> None:
        pass

    def write(self, split: str, place: dict[str, Any], metrics: Mapping[str, float]) -> None:
        pass

    def write_diagnostics(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def write_text(self, tag: str, text: str, step: int) -> None:
        pass

    def close(self) -> None:
        pass


class FolderRecords(Records):
    """Records after `first_step` are dropped on opening, since those steps will run again."""

    def __init__(self, folder: Path, first_step: int, total_steps: int, quiet: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        self._path = folder / "metrics.jsonl"
        with writing_to(folder):
            kept = [r for r in read_json_lines(self._path) if r.get("step", 0) <= first_step]
            write_json_lines(self._path, kept)
            self._board = SummaryWriter(str(folder), purge_step=first_step + 1)
        self._quiet = quiet
        self._first_step, self._total_steps = first_step, total_steps
        self._started, self._last_line = time.monotonic(), -math.inf
        self._bar = tqdm(
            total=total_steps,
            initial=first_step,
            unit="step",
            dynamic_ncols=True,
            leave=False,
            disable=quiet or not sys.stderr.isatty(),
        )

    def advance(self, step: int) -> None:
        self._bar.update(step - self._bar.n)

    def write(self, split: str, place: dict[str, Any], metrics: Mapping[str, float]) -> None:
        step = place["step"]
        named = {name if name == "lr" else f"{split}_{name}": v for name, v in metrics.items()}
        with writing_to(self._path.parent), self._path.open("a") as file:
            file.write(to_json(place | named) + "\n")
        for name, value in metrics.items():
            self._board.add_scalar(f"{split}/{name}", value, step)
        if self._quiet:
            return
        line = f"step {step}/{self._total_steps}, epoch {place['epoch']:.2f}:"
        now = time.monotonic()
        if split != "train":
            console.say(f"{line} validation {describe(metrics)}")
        elif not self._bar.disable:
            self._bar.set_postfix_str(describe(metrics), refresh=False)
        elif now - self._last_line >= PLAIN_LINE_SECONDS:
            self._last_line = now
            pace = (now - self._started) / (step - self._first_step)
            left = tqdm.format_interval(pace * (self._total_steps - step))
            console.say(f"{line} {describe(metrics)}, {1 / pace:.3g} steps/s, {left} left")

    def write_diagnostics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(f"kfac_{name}", value, step)

    def write_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown and HTML, except in an indented block.
        self._board.add_text(tag, "".join(f"    {line}\n" for line in text.splitlines()), step)

    def close(self) -> None:
        self._bar.close()
        self._board.close()
