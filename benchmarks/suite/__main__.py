"""KFACOptimizer with no settings against tuned and untuned rivals, on twenty small problems.

    python -m benchmarks.suite DATA

DATA holds cifar10/, tinyshakespeare/ and wikitext-2-small/. Finished races are kept in
benchmarks/results, so the command resumes, and several can run on different --problems. Only the
timing pass needs an idle machine, and --no-timing leaves it out.
"""

from benchmarks.suite.arms import ARMS
from benchmarks.suite.command_line import start
from benchmarks.suite.problem import held_out_loss, untrained
from benchmarks.suite.problems import PROBLEMS
from benchmarks.suite.races import Races, Record
from benchmarks.suite.scores import Score
from benchmarks.suite.tables import loss_table, publish, ratio_table, verdict
from kfac_train.comparison.report import table

# A new model's rivals get the trials that `race` gives by default. Fine-tuning is dearer.
SEEDS, TRIALS, FINE_TUNING_TRIALS = 3, 24, 10
TUNED = ["adamw", "muon"]
# On new models, these are our arms and further rivals that each should be ahead of.
DUELS = [("ours", "prodigy"), ("ours", "schedule-free"), ("unscheduled", "default")]


def forgetting(races: Races) -> str:
    problem, seeds = races.problem, range(1, races.seeds + 1)
    models = {"Before fine-tuning": [untrained(problem, seed=1)]}
    for arm in (*TUNED, "ours"):
        models[ARMS[arm].title] = [races.trained(arm, seed) for seed in seeds]
    rows = [
        [title, *(str(Score.of([held_out_loss(problem, m, s) for m in own])) for s in splits)]
        for title, own in models.items()
        for splits in [("test", "original")]
    ]
    return table(["Pythia-14M", "Shakespeare", "Wikipedia"], rows)


def main() -> None:
    options, record, suite = start(__doc__, PROBLEMS), Record("suite"), {}
    for title, build, name in ((*PROBLEMS[name], name) for name in options.problems):
        problem = build(options.data)
        trials = FINE_TUNING_TRIALS if problem.is_pretrained else TRIALS
        suite[title] = Races(name, problem, record, SEEDS, trials)
    parts = [ratio_table(suite, TUNED, not options.no_timing), loss_table(suite, ["ours", *TUNED])]
    parts += ["\n".join(verdict(suite, "ours", rival) for rival in TUNED)]
    new = {title: races for title, races in suite.items() if not races.problem.is_pretrained}
    parts += [loss_table(new, [arm for arm in ARMS if arm not in TUNED])]
    parts += ["\n".join(verdict(new, *duel) for duel in DUELS)]
    parts += [forgetting(races) for races in suite.values() if races.name == "pythia"]
    publish("suite", parts, options.publishes)


if __name__ == "__main__":
    main()
