"""Everything that a comparison found. The report is drawn from this alone."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import to_json, write_text

FORMAT_VERSION = 3
FILE_NAME = "comparison.json"


@dataclass
class RunResult:
    """One training run with a full schedule. A run that diverged has no score.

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
    """One run of a search."""

    settings: dict[str, Any]
    score: float | None
    stage: str = "search"


@dataclass
class ArmResult:
    """One optimizer's search and scored runs.

    Attributes:
        ranges: What was searched, in comparisons of formats 1 and 2.
        at_edge: The settings whose best value is the highest or lowest that was searched.
        seconds_per_step: The cost of a step in the timing pass, if there was one.
        confirmation: The run to the target that `--confirm` adds.
        optimizer: The optimizer's full name.
        python: In a race, the line that makes the optimizer.
    """

    name: str
    uses_kfac: bool
    full_steps: int
    settings: dict[str, Any] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    at_edge: list[str] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    seconds_per_step: float | None = None
    confirmation: RunResult | None = None
    optimizer: str = ""
    python: str = ""

    def pace(self, steps: int | None = None) -> float:
        """Seconds per step, from the timing pass, or else from the runs (of that length)."""
        runs = self.runs if steps is None else self.runs_of(steps)
        whole = [run for run in runs if run.score is not None]
        own = sum(run.train_seconds for run in whole) / max(1, sum(run.steps for run in whole))
        return self.seconds_per_step or own

    def covered_share(self) -> float | None:
        return next((r.covered_share for r in self.runs if r.covered_share is not None), None)

    def runs_of(self, steps: int) -> list[RunResult]:
        return [run for run in self.runs if run.steps == steps]

    def budgets(self) -> list[int]:
        return sorted({run.steps for run in self.runs})


@dataclass
class Outcome:
    """`notes` are sentences for the report. `mistake` is one that takes the verdicts' place."""

    title: str
    command: str
    machine: str
    metric: str
    higher_is_better: bool
    baselines: list[str]
    arms: list[ArmResult]
    scored_on: str = "validation"
    made_by: Literal["compare", "race"] = "compare"
    notes: list[str] = field(default_factory=list)
    mistake: str = ""

    def arm(self, name: str) -> ArmResult:
        return next(arm for arm in self.arms if arm.name == name)

    def other_machines(self) -> list[str]:
        """The machines that trained scored runs, apart from the one that made this comparison."""
        return sorted({run.machine for arm in self.arms for run in arm.runs} - {self.machine, ""})

    def show(self, score: float | None) -> str:
        if score is None:
            return "diverged"
        if "accuracy" in self.metric:
            return f"{score:.2%}"
        return f"{score:.4f}" if 0.1 <= abs(score) < 1000 else f"{score:.4g}"

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_text(folder / FILE_NAME, to_json(content) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        try:
            content = json.loads((folder / FILE_NAME).read_bytes())
            if (version := content.pop("format_version")) > FORMAT_VERSION:
                raise ValueError(f"it has format {version}; upgrade kfac_train")
            if version == 1:
                _upgrade_format_1(content)
            for arm in content["arms"]:
                arm["trials"] = [Trial(**trial) for trial in arm["trials"]]
                arm["runs"] = [RunResult(**run) for run in arm["runs"]]
                arm["confirmation"] = arm["confirmation"] and RunResult(**arm["confirmation"])
            return cls(**content | {"arms": [ArmResult(**arm) for arm in content["arms"]]})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"cannot read {folder / FILE_NAME}: {first_line(error)}. Run the comparison "
                "without --redraw"
            ) from None


def _upgrade_format_1(content: dict[str, Any]) -> None:
    """Format 1 called every searched rate `base_lr`, and did not name the optimizers."""
    command = content["command"]
    on_test = "cifar" in command.split() and "--holdout" not in command
    content.setdefault("scored_on", "test" if on_test else "validation")
    ours = {"kfac": "SGD with the KFAC preconditioner", "kfac-optimizer": "KFACOptimizer"}
    for arm in content["arms"]:
        names = {"base_lr": arm.pop("rate_flag", "base_lr")}
        for holder, key in (
            (arm, "settings"),
            (arm, "ranges"),
            *((trial, "settings") for trial in arm["trials"]),
        ):
            holder[key] = {names.get(name, name): value for name, value in holder[key].items()}
        arm["at_edge"] = [names.get(name, name) for name in arm["at_edge"]]
        arm["optimizer"] = ours.get(arm["name"], "") if arm["uses_kfac"] else ""
