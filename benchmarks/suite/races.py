"""A problem's runs. All are made by the public `race`, and their results are kept in the repo.

Each arm races alone, so the rivals' searches outlive a change to our own code.
"""

import contextlib
import functools
import io
import json
import math
import statistics
import subprocess
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from torch import nn

from benchmarks.suite.arms import ARMS
from benchmarks.suite.problem import Problem, held_out_loss, train, untrained
from kfac_train import race
from kfac_train.comparison import targets
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult
from kfac_train.comparison.race_arms import BUILT_IN, choose_arms
from kfac_train.comparison.search import Settings
from kfac_train.comparison.study import SEARCH_SEED
from kfac_train.comparison.user_loop import MakeOptimizer
from kfac_train.runtime.files import read_json_lines

RESULTS = Path(__file__).parents[1] / "results"
# The lengths of run that may bracket a target, as shares of the full length.
BUDGETS = (0.2, 0.35, 0.5, 0.7, 1.0, 1.3, 1.8)


@functools.cache
def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=RESULTS, capture_output=True, text=True).stdout.strip()


class Record:
    """A file with a row for each race. Several processes may add to it."""

    def __init__(self, name: str) -> None:
        self._path = RESULTS / f"{name}.jsonl"
        self.rows = {json.dumps(row["race"]): row for row in read_json_lines(self._path)}

    def add(self, row: dict[str, Any]) -> None:
        self.rows[json.dumps(row["race"])] = row
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")


class WarmStart(NamedTuple):
    """A search that starts from likely settings, and spends no trials on far-off rates."""

    settings: Settings
    trials: int


def _started_from(arm: str, settings: Settings) -> contextlib.AbstractContextManager[object]:
    space = BUILT_IN[arm].space
    ranges = {name: own for name, own in space.ranges.items() if name != "lr"}
    space = replace(space, start=space.start | settings, ranges=ranges)
    return mock.patch.dict(BUILT_IN, {arm: replace(BUILT_IN[arm], space=space)})


class Races:
    def __init__(
        self,
        name: str,
        problem: Problem,
        record: Record,
        seeds: int,
        trials: int,
        warm_starts: Mapping[str, WarmStart] | None = None,
    ) -> None:
        self.name, self.problem, self.seeds = name, problem, seeds
        self._record, self._trials, self._warm_starts = record, trials, warm_starts or {}
        self.first_loss = statistics.fmean(
            held_out_loss(problem, untrained(problem, seed), "test") for seed in range(1, seeds + 1)
        )

    def _train(self, make_optimizer: MakeOptimizer, steps: int, seed: int) -> float:
        """Searches see only validation data, and scores only test data."""
        problem = self.problem
        if seed != SEARCH_SEED:
            return held_out_loss(problem, train(problem, make_optimizer, steps, seed), "test")
        seeds = range(seed, seed - problem.search_seeds, -1)
        models = (train(problem, make_optimizer, steps, own) for own in seeds)
        losses = [held_out_loss(problem, model, "validation") for model in models]
        return float(math.prod(losses) ** (1 / len(losses)))

    def _raced(self, arm: str, steps: int) -> dict[str, Any]:
        arms, started = {arm: ARMS[arm].given}, time.process_time()
        trials = min(self._trials, ARMS[arm].max_trials)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as cleanup:
            if start := self._warm_starts.get(arm):
                trials = start.trials
                cleanup.enter_context(_started_from(arm, start.settings))
            raced = race(self._train, steps, arms=arms, trials=trials, seeds=self.seeds, budgets=())
        result = raced.outcome.arms[0]
        losses = [run.score and float(f"{run.score:.5g}") for run in result.runs]
        print(self.name, arm, steps, losses, f"{time.process_time() - started:.0f} s", flush=True)
        search = {"settings": result.settings, "trials": len(result.trials)}
        return {"losses": losses, **(search if result.trials else {}), "commit": _commit()}

    def result(self, arm: str, share: float = 1.0) -> ArmResult:
        """It is reused for the same problem, for which the untrained loss stands, and version."""
        steps = max(1, round(share * self.problem.steps))
        key = [self.name, f"{self.first_loss:.3g}", arm, ARMS[arm].version, steps, self.seeds]
        if json.dumps(key) not in self._record.rows:
            self._record.add({"race": key} | self._raced(arm, steps))
        row = self._record.rows[json.dumps(key)]
        runs = [RunResult(steps, seed, x, 0.0, []) for seed, x in enumerate(row["losses"], 1)]
        return ArmResult(arm, False, self.problem.steps, row.get("settings", {}), runs=runs)

    def losses(self, arm: str) -> list[float]:
        return [math.inf if run.score is None else run.score for run in self.result(arm).runs]

    def maker(self, arm: str) -> MakeOptimizer:
        """It makes the arm's optimizer as its scored runs did."""
        own, settings = choose_arms([ARMS[arm].given]).popitem()[1], self.result(arm).settings
        return functools.partial(own.make, settings=settings, steps=self.problem.steps)

    def trained(self, arm: str, seed: int) -> nn.Module:
        return train(self.problem, self.maker(arm), self.problem.steps, seed)

    def arrival(self, rival: str) -> targets.Arrival:
        """When we reach the rival's final loss. The rival is run only at its full length."""
        ours = self.result("ours")
        outcome = Outcome("", "", "", "loss", False, [rival], [ours, self.result(rival)])

        def scores_at(arm: ArmResult, share: float) -> list[float | None]:
            runs = self.result(arm.name, share).runs
            arm.runs += [run for run in runs if run not in arm.runs]
            return [run.score for run in runs]

        targets.run_budgets(outcome, ours, BUDGETS, scores_at)
        return targets.arrival(outcome, ours, rival, statistics.fmean(self.losses(rival)))
