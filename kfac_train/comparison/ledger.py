"""A comparison's folder, and results.jsonl in it, from which a comparison can be resumed."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

import kfac_train
from kfac_train.comparison.outcome import RunResult
from kfac_train.runtime import console
from kfac_train.runtime.files import read_json_lines, to_json, write_json_lines
from kfac_train.training import fingerprints
from kfac_train.training.checkpoints.run_folder import LOCK_WAIT_SECONDS, holding_lock, writing_to

FILE_NAME = "results.jsonl"
IN_PROGRESS = "in-progress"
PLOTS = [f"{plot}.{kind}" for plot in ("curves", "budgets") for kind in ("png", "pdf")]
REPORT_FILES = ["comparison.json", "report.md", "results.csv", *PLOTS]
# The libraries that supply models and optimizers.
LIBRARIES = "torch torchvision transformers timm peft pytorch_optimizer kfac_pytorch"

# What a result depends on besides its settings, as far as that can be checked.
Conditions = Mapping[str, Any]


def key_of(*settings: Any) -> str:
    return hashlib.sha256(to_json(settings).encode()).hexdigest()[:16]


@functools.cache
def library_code() -> dict[str, str]:
    """It is read once, because a later edit does not reach the code that this process runs."""
    root, digest = Path(kfac_train.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    found = {"the code of kfac_train": digest.hexdigest()[:12]}
    for name in LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[f"the version of {name}"] = importlib.metadata.version(name).partition("+")[0]
    return found


def _set_aside(folder: Path, names: list[str]) -> None:
    if found := [folder / name for name in names if (folder / name).exists()]:
        candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        aside.mkdir()
        for path in found:
            path.rename(aside / path.name)
        console.say(f"What an earlier comparison wrote is now in {aside}")


@contextlib.contextmanager
def open_ledger(folder: Path | None, resume: bool) -> Iterator["Ledger"]:
    """Claim the folder, and move aside whatever this comparison would write over.

    Nothing can tell all that a user's code reads, so stored runs are reused only on request. A new
    start moves them aside too, or else resuming it later would mix them with its own.
    """
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(console.each_warning_once())
        if folder:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(holding_lock(folder, LOCK_WAIT_SECONDS))
                _set_aside(folder, REPORT_FILES + ([] if resume else [FILE_NAME, IN_PROGRESS]))
        yield Ledger(folder)


class Ledger:
    """With no folder, nothing is stored. `steps_left` serves only to estimate the time left."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.steps_left = 0.0
        self._records = read_json_lines(folder / FILE_NAME) if folder else []
        self._steps_run, self._seconds_run = 0, 0.0
        self._results: dict[str, RunResult] = {}
        self._reused = 0
        if any("conditions" not in record for record in self._records):
            console.warn(
                f"{folder} has results from an earlier version of kfac_train. They stay in "
                f"{FILE_NAME}, but are not reused"
            )

    def recall(self, key: str, conditions: Conditions) -> Any:
        """The newest value that was stored under this key and these conditions, or `None`."""
        changes: dict[str, str] = {}
        for record in reversed(self._records):
            if record.get("key") == key and "conditions" in record:
                found = fingerprints.changes(record["conditions"], {**library_code(), **conditions})
                if not found:
                    return record["value"]
                changes = changes or found
        if changes:
            console.warn(
                f"since results were stored in {self.folder}, {' and '.join(changes)} changed. "
                "Those runs are done again"
            )
        return None

    def remember(self, key: str, conditions: Conditions, value: Any, label: str) -> None:
        if self.folder:
            record = {"key": key, "label": label, "value": value}
            self._records.append(record | {"conditions": {**library_code(), **conditions}})
            with writing_to(self.folder):
                write_json_lines(self.folder / FILE_NAME, self._records)

    def run(
        self,
        key: str,
        conditions: Conditions,
        label: str,
        steps: int,
        train: Callable[[], RunResult],
    ) -> RunResult:
        """Call `train` unless its result is stored, and say which of the two happened."""
        self.steps_left -= steps
        if key in self._results:
            result, remark = self._results[key], "the same as an earlier run above"
        elif stored := self.recall(key, conditions):
            result, remark = RunResult(**stored), f"reused from {self.folder}"
            self._reused += 1
        else:
            started = time.monotonic()
            result = train()
            self.remember(key, conditions, dataclasses.asdict(result), label)
            self._steps_run += steps
            self._seconds_run += time.monotonic() - started
            left = max(0, self.steps_left) * self._seconds_run / self._steps_run
            remark = f"about {tqdm.format_interval(left)} left"
        self._results[key] = result
        score = "diverged" if result.score is None else f"{result.score:.5g}"
        console.say(f"{label}: {score} ({remark})")
        return result

    def notes(self) -> list[str]:
        """What the report must say about reuse."""
        reuse = f"{self._reused} of the {len(self._results)} runs were reused from {FILE_NAME}."
        return [reuse] if self._reused else []
