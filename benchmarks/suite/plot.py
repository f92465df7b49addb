"""The suite in one picture: the steps and the seconds that we need to reach each rival's loss."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suite.scores import Needed

TICKS = (0.25, 0.5, 1, 2, 4, 8)
MARKERS = {"": "o", "≤": "<", ">": ">"}


def draw(panels: Mapping[str, Mapping[str, Mapping[str, Needed]]], path: Path) -> None:
    """`panels` is keyed by the measure, then by the rival, then by the problem."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (measure, rivals) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items()
    ):
        axes.axvline(1, color="black", linewidth=1)
        for number, (rival, problems) in enumerate(rivals.items()):
            for row, needed in enumerate(problems.values()):
                position = needed.share, 0.1 - row - 0.2 * number
                axes.plot(*position, MARKERS[needed.bound], color=f"C{number}")
            axes.plot([], [], "o", color=f"C{number}", label=f"Against tuned {rival}")
        axes.set_yticks([-row for row in range(len(problems))], list(problems))
        axes.set_xscale("log")
        axes.set_xticks(TICKS, list(map(str, TICKS)))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_xlabel(f"Our {measure} over the rival's. Left of 1, we win")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(
        "Untuned KFACOptimizer, to each rival's final loss, on a CPU. Arrows are bounds"
    )
    figure.savefig(path, dpi=110)
