"""Plot `KFACOptimizer`'s steps over Muon's against the batch size, from finished races."""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from kfac_train.comparison.outcome import Outcome
from kfac_train.comparison.report import table
from kfac_train.comparison.targets import arrival, target_of

RACES = {512: "race-llama-batch-4", 2048: "race-llama-batch-16", 8192: "race-llama"}
RIVALS = ("no-curvature", "muon")


def step_ratios(outcome: Outcome, rival: str) -> list[float]:
    """For each seed, our steps to the rival's final score over the rival's mean steps to it."""
    target = target_of(outcome, rival)
    assert target is not None, f"{rival} diverged"
    ours, theirs = (
        arrival(outcome, outcome.arm(name), rival, target) for name in ("kfac-optimizer", rival)
    )
    assert ours.reached and not ours.upper_bound, f"{outcome.command} needs other --budgets"
    return [steps / statistics.fmean(theirs.steps) for steps in ours.steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    results = parser.parse_args().results
    outcomes = [Outcome.read(results / name) for name in RACES.values()]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, rows = figure.subplots(), []
    for rival in RIVALS:
        ratios = [step_ratios(outcome, rival) for outcome in outcomes]
        means, lows, highs = ([f(r) for r in ratios] for f in (statistics.fmean, min, max))
        axes.plot(list(RACES), means, "o-", label=f"over {rival}")
        axes.fill_between(list(RACES), lows, highs, alpha=0.2, linewidth=0)
        rows.append([rival, *map("{:.2f} ({:.2f} to {:.2f})".format, means, lows, highs)])
    axes.axhline(1, color="grey", linestyle=":")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(RACES), [f"{tokens:,}" for tokens in RACES])
    axes.set(xlabel="tokens a step", ylabel="KFACOptimizer's steps over the rival's")
    axes.set_title("A small Llama, 200 steps. Bands are the range of seeds", fontsize="medium")
    axes.legend()
    figure.savefig(results / "batch-sizes.png", dpi=100)
    print(table(["tokens a step", *map(str, RACES)], rows))


if __name__ == "__main__":
    main()
