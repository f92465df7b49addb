"""KFACOptimizer with no settings against AdamW, on problems that are drawn from seeds.

    python -m benchmarks.drawn DATA [--seeds tuning]

Choose constants on the range "tuning" alone. Once a rule has been changed for what "fresh" showed,
that range is used up: move it on to seeds that have never been run. Seeds from 5400 on are unused.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.drawn.problems import draw
from benchmarks.suite.command_line import use_one_thread
from benchmarks.suite.races import Races, Record
from benchmarks.suite.tables import show
from kfac_train.comparison.report import table

SEEDS = {"tuning": range(5200), "fresh": range(5200, 5400)}
# For each problem, the scored runs of each arm, and the trials of AdamW's search.
RUNS, TRIALS = 2, 14
# One arm is behind another if it trails by more than this share of the best arm's gain.
MARGIN = 0.05
# The problems that have one of these are also counted on their own.
MARKS = "second loss", "other loss", "augmentation"


class Losses(NamedTuple):
    """On test data."""

    untrained: float
    ours: float
    default: float
    tuned: float

    def verdicts(self) -> dict[str, bool]:
        margin = MARGIN * max(0.0, self.untrained - min(self[1:]))
        half_gain = (self.untrained + self.default) / 2
        return {
            "Under half the defaults' gain": self.ours > max(half_gain, self.default),
            "Behind the defaults": self.ours > self.default + margin,
            "Ahead of the defaults": self.ours < self.default - margin,
            "Behind tuned AdamW": self.ours > self.tuned + margin,
            "Ahead of tuned AdamW": self.ours < self.tuned - margin,
        }


def losses_of(races: Races) -> Losses:
    means = (statistics.fmean(races.losses(arm)) for arm in ("ours", "default", "adamw"))
    return Losses(races.first_loss, *means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", default="fresh", choices=list(SEEDS))
    options = parser.parse_args()
    use_one_thread()
    record, kinds, lost = Record(options.seeds), defaultdict(list), []
    for seed in SEEDS[options.seeds]:
        problem, dice = draw(seed, options.data)
        losses = losses_of(Races(str(seed), problem, record, RUNS, TRIALS))
        verdicts = losses.verdicts()
        data = "repeated data" if dice.choices["repeats"] else "fresh data"
        marks = [mark for mark in MARKS if dice.choices.get(mark)]
        for kind in ("all", data, *marks, dice.choices["family"]):
            kinds[kind].append(list(verdicts.values()))
        if verdicts["Behind the defaults"] or verdicts["Behind tuned AdamW"]:
            lost.append([str(seed), *(f"{loss:.4g}" for loss in losses), str(dice)])
    rows = [[kind, len(own), *map(sum, zip(*own))] for kind, own in kinds.items()]
    counts = table(["Kind", "Problems", *verdicts], [list(map(str, row)) for row in rows])
    header = ["Seed", "Untrained", "Ours", "AdamW's defaults", "Tuned AdamW", "Problem"]
    show([counts, table(header, lost)])


if __name__ == "__main__":
    main()
