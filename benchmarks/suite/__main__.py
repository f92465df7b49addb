"""KFACOptimizer with no settings against tuned and untuned rivals, on twenty small problems.

    python -m benchmarks.suite DATA

DATA holds cifar10/, tinyshakespeare/ and wikitext-2-small/. Finished runs are kept in
benchmarks/results/suite, so the command resumes, and several can run on different --problems.
Only the timing pass needs an idle machine, and --no-timing leaves it out.
"""

import itertools
import statistics
from collections import Counter
from typing import NamedTuple

import torch

from benchmarks.suite.command_line import start
from benchmarks.suite.plot import draw
from benchmarks.suite.problem import held_out_loss, train
from benchmarks.suite.runs import PROBLEMS, RESULTS, Runs, untuned
from benchmarks.suite.scores import SHORTER, Needed, Score, score, steps_to
from benchmarks.suite.search import tuned_settings
from benchmarks.suite.timing import step_costs
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine

# Each of our arms, and a rival that it should be ahead of.
DUELS = [
    ("Ours, untuned", "Tuned AdamW"),
    ("Ours, untuned", "Tuned Muon"),
    ("Ours, untuned", "Prodigy"),
    ("Ours, untuned", "Schedule-free"),
    ("Ours, no schedule", "AdamW's defaults"),
    ("Ours, AdamW's rate", "Tuned AdamW"),
]
RIVALS = "AdamW", "Muon"
LONG_RUN = "cnn", 20_000


class Result(NamedTuple):
    scores: dict[str, Score]
    # By measure, "steps" or "seconds", and then by rival.
    needed: dict[str, dict[str, Needed]]
    # At a tenth of AdamW's best rate, our fall in loss over AdamW's.
    progress: float
    settings: str


def measure(runs: Runs, with_timing: bool) -> Result:
    adamw, muon = tuned_settings(runs, "adamw"), tuned_settings(runs, "muon")
    named = {name: value for name, value in adamw.items() if name in ("lr", "hold")}
    scores = {
        "Ours, untuned": score(runs, "untuned"),
        "Tuned AdamW": score(runs, "adamw", adamw),
        "Tuned Muon": score(runs, "muon", muon),
        "Prodigy": score(runs, "prodigy"),
        "Schedule-free": score(runs, "schedule_free", tuned_settings(runs, "schedule_free")),
        "Ours, no schedule": score(runs, "unscheduled"),
        "AdamW's defaults": score(runs, "default_adamw"),
        "Ours, AdamW's rate": score(runs, "at_rate", named),
    }
    tenth = {"lr": adamw["lr"] / 10}
    ours, theirs = score(runs, "at_rate", named | tenth), score(runs, "adamw", adamw | tenth)
    progress = (runs.first_loss - ours.loss) / (runs.first_loss - theirs.loss)
    needed = {"steps": {rival: steps_to(runs, scores[f"Tuned {rival}"]) for rival in RIVALS}}
    if with_timing:
        costs = step_costs(runs.problem, {"adamw": adamw, "muon": muon})
        needed["seconds"] = {r: needed["steps"][r].times(costs[r.lower()]) for r in RIVALS}
    return Result(scores, needed, progress, f"AdamW {adamw}, Muon {muon}")


def main_table(all_runs: dict[str, Runs], results: dict[str, Result]) -> str:
    rows = [
        [
            PROBLEMS[name].title,
            f"{all_runs[name].problem.steps:,} of {all_runs[name].problem.batch}",
            *(own[rival] for own in result.needed.values() for rival in RIVALS),
            *result.scores.values(),
            f"{result.progress:.2f}",
        ]
        for name, result in results.items()
    ]
    first = next(iter(results.values()))
    ratios = [f"Our {measure} / {rival}'s" for measure in first.needed for rival in RIVALS]
    header = ["Problem", "Steps", *ratios, *first.scores]
    return table([*header, "Progress at a tenth of that rate"], [list(map(str, r)) for r in rows])


def verdicts(results: dict[str, Result]) -> list[str]:
    lines = []
    for ours, rival in DUELS:
        found = {n: r.scores[ours].against(r.scores[rival]) for n, r in results.items()}
        counts = Counter(found.values())
        others = ", ".join(f"{n} {verdict}" for n, verdict in found.items() if verdict != "ahead")
        lines.append(f"- {ours}, against {rival}: ahead on {counts['ahead']}. {others}".strip())
    for measure, rival in itertools.product(next(iter(results.values())).needed, RIVALS):
        shares = {name: result.needed[measure][rival].share for name, result in results.items()}
        lines.append(
            f"- Our {measure} over tuned {rival}'s, with each bound taken at its value: "
            f"{statistics.geometric_mean(shares.values()):.2f} in geometric mean."
        )
    return lines


def forgetting(runs: Runs) -> str:
    untrained = held_out_loss(runs.problem, train(runs.problem, untuned, 0, 0), "original")
    rows = [["Before fine-tuning", f"{runs.first_loss:.3f}", f"{untrained:.3f}"]]
    arms = [(f"Tuned {a}", a.lower(), tuned_settings(runs, a.lower()), 1.0) for a in RIVALS]
    arms += [
        (f"Ours, {share:.0%} of the steps", "untuned", {}, share) for share in (1.0, *SHORTER[:2])
    ]
    for label, *run in arms:
        rows.append([label, *(str(score(runs, *run, split=s)) for s in ("test", "original"))])  # type: ignore[arg-type, misc]
    return table(["Pythia-14M", "Shakespeare", "Wikipedia"], rows)


def long_run(runs: Runs) -> str:
    share = LONG_RUN[1] / runs.problem.steps
    ours, adamw = (score(runs, a, share=share, seeds=[1]) for a in ("unscheduled", "default_adamw"))
    return (
        f"After {LONG_RUN[1]:,} steps of {LONG_RUN[0]} with no settings and no schedule, on one "
        f"seed, our loss is {ours} and AdamW's is {adamw}."
    )


def main() -> None:
    options = start(__doc__, PROBLEMS)
    all_runs = {name: Runs(name, PROBLEMS[name].build(options.data)) for name in options.problems}
    results = {name: measure(runs, not options.no_timing) for name, runs in all_runs.items()}
    parts = [main_table(all_runs, results), "\n".join(verdicts(results))]
    parts += [forgetting(all_runs["pythia"])] if "pythia" in all_runs else []
    parts += [long_run(all_runs[LONG_RUN[0]])] if LONG_RUN[0] in all_runs else []
    parts += ["\n".join(f"- {name}: {result.settings}" for name, result in results.items())]
    print(text := "\n\n".join(parts))
    print(f"\n{sum(len(runs.reused) for runs in all_runs.values())} stored runs were reused.")
    if options.publishes:
        machine = describe_machine(torch.device("cpu"))
        (RESULTS / "table.md").write_text(f"{text}\n\n{machine}\n")
        panels = {
            kind: {
                r: {PROBLEMS[n].title: own.needed[kind][r] for n, own in results.items()}
                for r in RIVALS
            }
            for kind in ("steps", "seconds")
        }
        draw(panels, RESULTS / "suite.png")
        for runs in all_runs.values():
            runs.forget_stale()


if __name__ == "__main__":
    main()
