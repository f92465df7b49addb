"""All that a comparison found. The report is drawn from this alone."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import to_json, write_text

FORMAT_VERSION = 1
FILE_NAME = "comparison.json"


@dataclass
class Run:
    """One training run with a full schedule. A diverged run has no score.

    `machine` is empty in results that were stored without one.
    """

    steps: int
    seed: int
    score: float | None
    train_seconds: float
    curve: list[dict[str, float]]
    machine: str = ""
    covered_share: float | None = None


@dataclass
class Trial:
    settings: dict[str, float]
    score: float | None
    stage: str = "search"


@dataclass
class Arm:
    name: str
    uses_kfac: bool
    full_steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    at_edge: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    seconds_per_step: float | None = None
    confirmation: Run | None = None
    rate_flag: str = "base_lr"  # The flag that gives the searched rate to a recipe.

    def pace(self) -> float:
        """Seconds per step: from the timing pass, or else from the runs' own clocks."""
        whole = [run for run in self.runs if run.score is not None]
        own = sum(run.train_seconds for run in whole) / max(1, sum(run.steps for run in whole))
        return self.seconds_per_step or own

    def covered_share(self) -> float | None:
        return next((r.covered_share for r in self.runs if r.covered_share is not None), None)

    def runs_of(self, steps: int) -> list[Run]:
        return [run for run in self.runs if run.steps == steps]

    def budgets(self) -> list[int]:
        return sorted({run.steps for run in self.runs})


@dataclass
class Outcome:
    title: str
    command: str
    machine: str
    metric: str
    higher_is_better: bool
    baselines: list[str]
    arms: list[Arm]
    scored_on: str = "validation"

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    def other_machines(self) -> list[str]:
        """Those that trained scored runs, apart from the one that made this comparison."""
        return sorted({run.machine for arm in self.arms for run in arm.runs} - {self.machine, ""})

    def show(self, score: float | None) -> str:
        if score is None:
            return "diverged"
        return f"{score:.2%}" if "accuracy" in self.metric else f"{score:.4f}"

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_text(folder / FILE_NAME, to_json(content) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        try:
            content = json.loads((folder / FILE_NAME).read_bytes())
            if (version := content.pop("format_version")) > FORMAT_VERSION:
                raise ValueError(f"it has format {version}; upgrade kfac_train")
            for arm in content["arms"]:
                arm["trials"] = [Trial(**trial) for trial in arm["trials"]]
                arm["runs"] = [Run(**run) for run in arm["runs"]]
                arm["confirmation"] = arm["confirmation"] and Run(**arm["confirmation"])
            if "scored_on" not in content:  # Version 0.1 did not store it.
                words = content["command"].split()
                on_test = "cifar" in words and "--holdout" not in content["command"]
                content["scored_on"] = "test" if on_test else "validation"
            return cls(**content | {"arms": [Arm(**arm) for arm in content["arms"]]})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"cannot read {folder / FILE_NAME}: {first_line(error)}. Run the comparison "
                "without --redraw"
            ) from None
