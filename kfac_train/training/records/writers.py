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
from kfac_train.training.records.boards import Board, TensorBoard, WeightsAndBiases

PLAIN_LINE_SECONDS = 10
SHOWN = {
    "loss": "loss {:.4g}",
    "accuracy": "accuracy {:.2%}",
    "preference_accuracy": "preference accuracy {:.2%}",
    "perplexity": "perplexity {:.4g}",
    "lr": "lr {:.4g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "optimizer_share": "{:.0%} in the optimizer",
    "mfu": "MFU {:.1%}",
}


def describe(metrics: Mapping[str, float]) -> str:
    return ", ".join(form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics)


class Records:
    """Does nothing: only rank 0 keeps records."""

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

    def __init__(
        self,
        folder: Path,
        first_step: int,
        total_steps: int,
        settings: Mapping[str, Any],
        scored_on: str,
    ) -> None:
        self._scored_on = scored_on
        self._path = folder / "metrics.jsonl"
        with writing_to(folder):
            kept = [r for r in read_json_lines(self._path) if r.get("step", 0) <= first_step]
            write_json_lines(self._path, kept)
            self._boards: list[Board] = [TensorBoard(folder, first_step)]
        if settings["wandb"]:
            self._boards.append(WeightsAndBiases(folder, settings["wandb"], settings))
        self._quiet = quiet = settings["quiet"]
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
        for board in self._boards:
            board.write_scalars({f"{split}/{name}": v for name, v in metrics.items()}, step)
        if self._quiet:
            return
        line = f"step {step}/{self._total_steps}, epoch {place['epoch']:.2f}:"
        now = time.monotonic()
        if split != "train":
            console.say(f"{line} {self._scored_on} {describe(metrics)}")
        elif not self._bar.disable:
            self._bar.set_postfix_str(describe(metrics), refresh=False)
        elif now - self._last_line >= PLAIN_LINE_SECONDS:
            self._last_line = now
            pace = (now - self._started) / (step - self._first_step)
            left = tqdm.format_interval(pace * (self._total_steps - step))
            console.say(f"{line} {describe(metrics)}, {1 / pace:.3g} steps/s, {left} left")

    def write_diagnostics(self, step: int, values: Mapping[str, float]) -> None:
        for board in self._boards:
            board.write_scalars({f"kfac_{name}": value for name, value in values.items()}, step)

    def write_text(self, tag: str, text: str, step: int) -> None:
        for board in self._boards:
            board.write_text(tag, text, step)

    def close(self) -> None:
        self._bar.close()
        while self._boards:
            self._boards.pop().close()
