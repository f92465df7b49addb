"""The seconds that KFACOptimizer, with no settings, needs on the larger problems.

    python -m benchmarks.suite.clock DATA

Seconds are the steps needed, times the cost of a step from a pass that interleaves the two
optimizers. Only that pass needs an idle machine: with --no-timing, the training may share it.
"""

from typing import Any, NamedTuple

import torch

from benchmarks.suite.command_line import start
from benchmarks.suite.runs import LARGER_PROBLEMS, RESULTS, Runs
from benchmarks.suite.scores import SEEDS, score, steps_to
from benchmarks.suite.search import tuned_settings
from benchmarks.suite.timing import step_costs
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine


class Race(NamedTuple):
    rival: str
    seeds: tuple[int, ...] = SEEDS
    # Long runs start their search at what suited the suite's like problems, and try few changes.
    start: dict[str, Any] | None = None
    alternatives: list[dict[str, Any]] | None = None


_MUON = {"hold": 0.5, "momentum": 0.8, "weight_decay": 0.1}
_CHANGES: list[dict[str, Any]] = [{"companion": 3.0}, {"momentum": 0.9}]
RACES = {
    "distilgpt2": Race("adamw", (1,), {"hold": 0.5}, []),
    "distilgpt2-lora": Race("adamw", (1,), {"hold": 0.5}, []),
    "llama-512": Race("muon", SEEDS, _MUON, _CHANGES),
    "llama-2048": Race("muon", (1, 2), _MUON, _CHANGES),
    "llama-8192": Race("muon", (1,), _MUON | {"lr": 0.032}, _CHANGES[:1]),
    "resnet8": Race("muon", (1,), _MUON, _CHANGES[:1]),
}


def main() -> None:
    options = start(__doc__, RACES)
    rows, reused = [], 0
    for name in options.problems:
        entry, race = LARGER_PROBLEMS[name], RACES[name]
        runs = Runs(name, entry.build(options.data))
        settings = tuned_settings(runs, race.rival, race.alternatives, race.start)
        target = score(runs, race.rival, settings, seeds=race.seeds)
        steps = steps_to(runs, target, race.seeds)
        row = [entry.title, f"{runs.problem.steps} of {runs.problem.batch}", len(race.seeds)]
        row += [f"{race.rival} {settings}", target, score(runs, "untuned", seeds=race.seeds), steps]
        if not options.no_timing:
            cost = step_costs(runs.problem, {race.rival: settings})[race.rival]
            row += [f"{cost:.2f}", steps.times(cost)]
            runs.forget_stale()
        rows.append(list(map(str, row)))
        print(*rows[-1], sep=" | ", flush=True)
        reused += len(runs.reused)
    header = ["Problem", "Steps", "Seeds", "Rival", "Its loss", "Our loss", "Our steps / its"]
    header += [] if options.no_timing else ["Our step's cost / its", "Our seconds / its"]
    print(text := f"{table(header, rows)}\n\n{describe_machine(torch.device('cpu'))}\n")
    print(f"{reused} stored runs were reused.")
    if options.publishes:
        (RESULTS / "clock.md").write_text(text)


if __name__ == "__main__":
    main()
