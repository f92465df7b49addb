"""The tables that the suite and the ladders print."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from benchmarks.suite.arms import ARMS
from benchmarks.suite.races import Races
from benchmarks.suite.scores import Needed, Score, steps_to
from benchmarks.suite.timing import step_costs
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine

NAMES = {"adamw": "AdamW", "muon": "Muon"}


def _ratios(races: Races, rivals: Sequence[str], with_timing: bool) -> dict[str, Needed]:
    steps = {rival: steps_to(races, rival) for rival in rivals}
    measures = {"Steps": steps}
    if with_timing:
        costs = step_costs(races, rivals)
        measures["A step's cost"] = {rival: Needed(costs[rival]) for rival in rivals}
        measures["Seconds"] = {rival: steps[rival].times(costs[rival]) for rival in rivals}
    return {f"{m} / {NAMES[r]}'s": own[r] for m, own in measures.items() for r in rivals}


def ratio_table(problems: Mapping[str, Races], rivals: Sequence[str], with_timing: bool) -> str:
    """`problems` is keyed by title. The geometric mean takes each bound at its value."""
    found = {title: _ratios(races, rivals, with_timing) for title, races in problems.items()}
    rows = []
    for title, ratios in found.items():
        problem = problems[title].problem
        rows.append([title, f"{problem.steps:,} of {problem.batch}", *map(str, ratios.values())])
    means = [statistics.geometric_mean(own[c].share for own in found.values()) for c in ratios]
    rows.append(["Geometric mean", "", *(f"{mean:.2f}" for mean in means)])
    return table(["Problem", "Run", *ratios], rows)


def loss_table(problems: Mapping[str, Races], arms: Sequence[str]) -> str:
    rows = [
        [title, *(str(Score.of(races.losses(arm))) for arm in arms)]
        for title, races in problems.items()
    ]
    return table(["Test loss", *(ARMS[arm].title for arm in arms)], rows)


def verdict(problems: Mapping[str, Races], ours: str, rival: str) -> str:
    found = {
        title: Score.of(races.losses(ours)).against(Score.of(races.losses(rival)))
        for title, races in problems.items()
    }
    counts = Counter(found.values())
    behind = "; ".join(title for title, own in found.items() if own == "behind")
    return (
        f"- {ARMS[ours].title}, against {ARMS[rival].title}: ahead on {counts['ahead']}, level on "
        f"{counts['level']}, and behind on {counts['behind']}{f' ({behind})' if behind else ''}."
    )


def show(parts: Sequence[str], device: torch.device | str = "cpu") -> None:
    print("\n\n".join([*parts, describe_machine(torch.device(device))]))
