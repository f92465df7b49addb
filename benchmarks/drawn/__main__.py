"""KFACOptimizer with no settings against AdamW, on problems that are drawn from seeds.

    python -m benchmarks.drawn DATA [--seeds tuning]

Choose constants on the range "tuning" alone. Once a rule has been changed for what "fresh" showed,
that range is used up: move it on to seeds that have never been run.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.drawn.problems import draw
from benchmarks.drawn.record import DrawnRuns, Record
from benchmarks.suite.command_line import use_one_thread
from benchmarks.suite.search import tuned_settings
from kfac_train.comparison.report import table

SEEDS = {"tuning": range(80), "fresh": range(1000, 1200)}
DECAYS = [{"weight_decay": 0.1}, {"weight_decay": 1.0}]
# One arm is behind another if it trails by more than this share of the best arm's gain.
MARGIN = 0.05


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


def losses_of(runs: DrawnRuns) -> Losses:
    arms = {"untuned": {}, "default_adamw": {}, "adamw": tuned_settings(runs, "adamw", DECAYS)}
    return Losses(runs.first_loss, *(runs.losses(*arm)["test"] for arm in arms.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", default="fresh", choices=list(SEEDS))
    options = parser.parse_args()
    use_one_thread()
    record, kinds = Record(options.seeds), defaultdict(list)
    for seed in SEEDS[options.seeds]:
        problem, dice = draw(seed, options.data)
        losses = losses_of(DrawnRuns(seed, problem, record))
        verdicts = losses.verdicts()
        marked = [mark for mark in ("repeats", "second loss") if dice.choices[mark]]
        for kind in ("all", dice.choices["family"], *marked):
            kinds[kind].append(list(verdicts.values()))
        if verdicts["Behind the defaults"] or verdicts["Behind tuned AdamW"]:
            print(f"Seed {seed}: {losses}. {dice}", flush=True)
    rows = [[kind, len(own), *map(sum, zip(*own))] for kind, own in kinds.items()]
    print(table(["Kind", "Problems", *verdicts], [list(map(str, row)) for row in rows]))


if __name__ == "__main__":
    main()
