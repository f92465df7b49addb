"""KFACOptimizer with no settings against tuned and untuned rivals, on twenty small problems.

    python -m benchmarks.suite DATA

DATA holds cifar10/, tinyshakespeare/ and wikitext-2-small/. Finished races are kept in
benchmarks/results, so the command resumes, and several can run on different --problems. Only the
timing pass needs an idle machine, and --no-timing leaves it out. --further-arms adds Prodigy,
schedule-free AdamW, and both optimizers with no settings at all.
"""

from benchmarks.suite.arms import ARMS
from benchmarks.suite.command_line import parser_for, use_one_thread
from benchmarks.suite.problem import held_out_loss, untrained
from benchmarks.suite.problems import PROBLEMS
from benchmarks.suite.races import Races, Record
from benchmarks.suite.scores import Score
from benchmarks.suite.tables import loss_table, ratio_table, show, verdict
from kfac_train.comparison.report import table

# A new model's rivals get the trials that `race` gives by default. Fine-tuning is dearer, and
# ten trials would leave Muon weak, so there AdamW is the only rival.
SEEDS, TRIALS, FINE_TUNING_TRIALS = 3, 24, 10
TUNED = ["adamw", "muon"]
# For --further-arms, each of our arms and a rival that it should be ahead of.
DUELS = [("ours", "prodigy"), ("ours", "schedule-free"), ("unscheduled", "default")]


def forgetting(races: Races) -> str:
    problem, seeds = races.problem, range(1, races.seeds + 1)
    models = {"Before fine-tuning": [untrained(problem, seed=1)]}
    for arm in ("adamw", "ours"):
        models[ARMS[arm].title] = [races.trained(arm, seed) for seed in seeds]
    splits = "test", "original"
    rows = [
        [title, *(str(Score.of([held_out_loss(problem, m, s) for m in own])) for s in splits)]
        for title, own in models.items()
    ]
    return table(["Pythia-14M", "Shakespeare", "Wikipedia"], rows)


def tables_of(problems: dict[str, Races], rivals: list[str], with_timing: bool) -> list[str]:
    if not problems:
        return []
    verdicts = "\n".join(verdict(problems, "ours", rival) for rival in rivals)
    ratios = ratio_table(problems, rivals, with_timing)
    return [ratios, loss_table(problems, ["ours", *rivals]), verdicts]


def main() -> None:
    parser = parser_for(__doc__, PROBLEMS)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--further-arms", action="store_true")
    options, record = parser.parse_args(), Record("suite")
    use_one_thread()
    new: dict[str, Races] = {}
    tuned: dict[str, Races] = {}
    for name in options.problems:
        problem = PROBLEMS[name].build(options.data)
        group, trials = (tuned, FINE_TUNING_TRIALS) if problem.is_pretrained else (new, TRIALS)
        group[PROBLEMS[name].title] = Races(name, problem, record, SEEDS, trials)
    parts = tables_of(new, TUNED, not options.no_timing)
    parts += tables_of(tuned, ["adamw"], not options.no_timing)
    parts += [forgetting(races) for races in tuned.values() if races.name == "pythia"]
    if options.further_arms:
        parts += [loss_table(new, list(dict.fromkeys(arm for duel in DUELS for arm in duel)))]
        parts += ["\n".join(verdict(new, *duel) for duel in DUELS)]
    show(parts)


if __name__ == "__main__":
    main()
