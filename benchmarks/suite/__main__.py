"""KFACOptimizer with no settings against tuned and untuned rivals, on twenty small problems.

    python -m benchmarks.suite DATA

DATA holds cifar10/, tinyshakespeare/ and wikitext-2-small/. Finished races are kept in
benchmarks/results, so the command resumes, and several can run on different --problems. Only the
timing pass needs an idle machine, and --no-timing leaves it out.
"""

from benchmarks.suite.arms import ARMS
from benchmarks.suite.command_line import start
from benchmarks.suite.problem import held_out_loss, untrained
from benchmarks.suite.problems import LARGER_PROBLEMS, PROBLEMS
from benchmarks.suite.races import Races, Record
from benchmarks.suite.scores import Score
from benchmarks.suite.tables import loss_table, publish, ratio_table, verdict
from kfac_train.comparison.report import table

# A new model's rivals get the trials that `race` gives by default. Fine-tuning is dearer.
TRIALS, FINE_TUNING_TRIALS = 24, 10
# Each of our arms, and a rival that it should be ahead of.
DUELS = [
    *(("ours", rival) for rival in ("adamw", "muon", "prodigy", "schedule-free")),
    ("unscheduled", "default"),
]


def forgetting(races: Races) -> str:
    problem, seeds = races.problem, range(1, races.seeds + 1)
    models = {"Before fine-tuning": [untrained(problem, seed=1)]}
    for arm in ("adamw", "muon", "ours"):
        models[ARMS[arm].title] = [races.trained(arm, seed) for seed in seeds]
    rows = [
        [title, *(str(Score.of([held_out_loss(problem, m, s) for m in own])) for s in splits)]
        for title, own in models.items()
        for splits in [("test", "original")]
    ]
    return table(["Pythia-14M", "Shakespeare", "Wikipedia"], rows)


def main() -> None:
    options, record = start(__doc__, PROBLEMS | LARGER_PROBLEMS), Record("suite")
    suite: dict[str, Races] = {}
    larger: dict[str, Races] = {}
    for name in options.problems:
        title, build = (PROBLEMS | LARGER_PROBLEMS)[name]
        problem, (group, seeds) = (
            build(options.data),
            (suite, 3) if name in PROBLEMS else (larger, 1),
        )
        trials = FINE_TUNING_TRIALS if problem.is_pretrained else TRIALS
        group[title] = Races(name, problem, record, seeds, trials)
    parts = []
    if suite:
        parts += [ratio_table(suite, ["adamw", "muon"], not options.no_timing)]
        parts += [loss_table(suite, list(ARMS)), "\n".join(verdict(suite, *duel) for duel in DUELS)]
        parts += [forgetting(races) for races in suite.values() if races.name == "pythia"]
    if larger:
        parts += [ratio_table(larger, ["adamw"], not options.no_timing)]
        parts += [loss_table(larger, ["ours", "adamw"])]
    publish("suite", parts, options.publishes)


if __name__ == "__main__":
    main()
