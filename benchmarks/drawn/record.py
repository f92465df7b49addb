"""The runs of drawn problems, which are kept in one file for each range of seeds."""

import functools
import json
import math
from pathlib import Path
from typing import Any

from benchmarks.suite.problem import Problem, held_out_loss, train
from benchmarks.suite.runs import ARMS, RESULTS, untuned, version_of

FOLDER = RESULTS.parent / "drawn"


class Record:
    def __init__(self, name: str) -> None:
        self._path = FOLDER / f"{name}.jsonl"
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._rows = {json.dumps(row[:-1]): row[-1] for row in map(json.loads, lines)}

    def get(self, key: list[Any]) -> dict[str, float] | None:
        return self._rows.get(json.dumps(key))

    def add(self, key: list[Any], losses: dict[str, float]) -> None:
        self._rows[json.dumps(key)] = losses
        Path.mkdir(FOLDER, exist_ok=True)
        with self._path.open("a") as file:
            file.write(json.dumps([*key, losses]) + "\n")


class DrawnRuns:
    """One problem's runs. A run gives both splits: searches read one, and scores the other."""

    def __init__(self, name: object, problem: Problem, record: Record) -> None:
        self.problem, self._record = problem, record
        self.first_loss = held_out_loss(problem, train(problem, untuned, 0, seed=0), "test")
        self._identity = f"{name} {self.first_loss:.3g}"

    def losses(
        self, arm: str, settings: dict[str, Any], seed: int = 0, steps: int | None = None
    ) -> dict[str, float]:
        problem, steps = self.problem, steps or self.problem.steps
        key = [self._identity, arm, version_of(arm), dict(sorted(settings.items())), steps, seed]
        if (losses := self._record.get(key)) is None:
            try:
                model = train(problem, functools.partial(ARMS[arm], **settings), steps, seed)
                exact = {split: held_out_loss(problem, model, split) for split in problem.held_out}
                losses = {split: float(f"{loss:.5g}") for split, loss in exact.items()}
            except FloatingPointError:
                losses = dict.fromkeys(problem.held_out, math.inf)
            self._record.add(key, losses)
        return losses
