"""The ledger of results, results.jsonl, which lets a comparison skip the runs that it has done."""

import dataclasses
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kfac_train.comparison.conditions import Conditions
from kfac_train.comparison.outcome import RunResult
from kfac_train.runtime import console
from kfac_train.runtime.files import read_json_lines, to_json, write_json_lines
from kfac_train.training.checkpoints.run_folder import holding_lock, writing_to

FILE_NAME = "results.jsonl"


def key_of(*settings: Any) -> str:
    return hashlib.sha256(to_json(settings).encode()).hexdigest()[:16]


class ResultLedger:
    """A result is reused only if its key and its conditions are both the same as today's.

    With no folder, nothing is stored. Several processes may share a folder, if they work on
    different arms. `planned_steps` serves only to estimate the time that is left.
    """

    def __init__(self, folder: Path | None, planned_steps: int) -> None:
        self.folder = folder
        self._steps_left = planned_steps
        self._steps_run, self._seconds_run = 0, 0.0
        self._results: dict[str, RunResult] = {}
        self._reused = 0
        self._changes_said: set[str] = set()
        if folder:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / FILE_NAME).touch()
            if any("code" not in record for record in self._records()):
                console.warn(
                    f"{folder} has results from an earlier version of kfac_train. They stay in "
                    f"{FILE_NAME}, but are not reused"
                )

    def _records(self) -> list[dict[str, Any]]:
        return read_json_lines(self.folder / FILE_NAME) if self.folder else []

    def say_changes(self, changes: list[str]) -> None:
        if new := [change for change in changes if change not in self._changes_said]:
            console.warn(
                f"since results were stored in {self.folder}, {console.some(new, 4)}. "
                "Those runs are done again"
            )
        self._changes_said.update(changes)

    def recall(self, key: str, conditions: Conditions) -> Any:
        """The value that was stored under this key and these conditions, or `None`."""
        changes: list[str] = []
        for record in reversed(self._records()):
            if record.get("key") == key:
                if not (found := conditions.changes_since(record)):
                    return record["value"]
                changes = changes or found
        self.say_changes(changes)
        return None

    def remember(self, key: str, conditions: Conditions, value: Any, label: str) -> None:
        """Results under other conditions are kept, in case those conditions come back."""
        if not self.folder:
            return
        record = {"key": key, "label": label, "value": value, **conditions.record()}
        with writing_to(self.folder), holding_lock(self.folder):
            kept = [
                r for r in self._records() if r.get("key") != key or conditions.changes_since(r)
            ]
            write_json_lines(self.folder / FILE_NAME, [*kept, record])

    def propose(
        self, key: str, conditions: Conditions, make: Callable[[], dict[str, float]]
    ) -> dict[str, float]:
        """A search's proposals are stored too, since another machine might round to others."""
        if (settings := self.recall(key, conditions)) is None:
            self.remember(key, conditions, settings := make(), "a search's proposal")
        return dict(settings)

    def run(
        self,
        key: str,
        conditions: Conditions,
        label: str,
        steps: int,
        train: Callable[[], RunResult],
    ) -> RunResult:
        """Call `train` unless its result is stored, and say which of the two happened."""
        self._steps_left -= steps
        if key in self._results:
            result, remark = self._results[key], "the same as an earlier run above"
        elif stored := self.recall(key, conditions):
            result, remark = RunResult(**stored), f"reused from {self.folder}"
            self._reused += 1
        else:
            started = time.monotonic()
            result = train()
            conditions.note_run()
            self.remember(key, conditions, dataclasses.asdict(result), label)
            self._steps_run += steps
            self._seconds_run += time.monotonic() - started
            left = max(0, self._steps_left) * self._seconds_run / self._steps_run
            remark = f"about {tqdm.format_interval(left)} left"
        self._results[key] = result
        score = "diverged" if result.score is None else f"{result.score:.5g}"
        console.say(f"{label}: {score} ({remark})")
        return result

    def notes(self) -> list[str]:
        """What the report must say about reuse."""
        reuse = (
            f"{self._reused} of the {len(self._results)} runs were reused from {FILE_NAME}, where "
            "they were stored with the same settings and code."
        )
        return [reuse] if self._reused else []
