"""The comparison's pictures. Lines are means over seeds, and bands their range."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kfac_train.comparison.outcome import ArmResult, Outcome
from kfac_train.comparison.targets import target_of
from kfac_train.runtime.plain_text import one_line


def _legend_label(arm: ArmResult) -> str:
    return f"{arm.name}: {arm.optimizer}" if arm.uses_kfac and arm.optimizer else arm.name


def _draw(axes: Any, arm: ArmResult, colour: str, x: Any, values: Any) -> None:
    """`values` has a row for each seed."""
    values = np.array(values, dtype=float)
    axes.plot(x, values.mean(0), "o-", color=colour, gid=_legend_label(arm), markersize=4)
    axes.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
    if len(x) == 1:
        axes.vlines(x, values.min(0), values.max(0), color=colour, alpha=0.4, linewidth=4)


def _label(axes: Any, outcome: Outcome, metric: str, unit: str) -> None:
    axes.set(xlabel=unit, ylabel=f"{outcome.scored_on} {metric.replace('_', ' ')}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    if "accuracy" in metric:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _save(figure: Figure, outcome: Outcome, subject: str, path: Path) -> Path:
    figure.suptitle(f"{one_line(outcome.title)}: {subject}")
    trained = [f"Trained on {machine}" for machine in outcome.other_machines()]
    timed = "Timed on " if trained and outcome.arms[0].seconds_per_step else ""
    figure.supxlabel(
        "\n".join([*trained, timed + outcome.machine]), fontsize="x-small", color="grey"
    )
    # The labels are given explicitly, because a legend skips any that start with an underscore.
    if lines := [line for line in figure.axes[0].get_lines() if line.get_gid()]:
        figure.axes[0].legend(lines, [one_line(str(line.get_gid())) for line in lines])
    figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
    figure.savefig(path, dpi=100)
    return path


@matplotlib.rc_context({"text.parse_math": False})
def draw_curves(outcome: Outcome, folder: Path) -> Path:
    metrics = list(dict.fromkeys([outcome.metric, "loss"]))
    figure = Figure(figsize=(10, 3.6 * len(metrics) + 0.4), layout="constrained")
    for row, metric in zip(figure.subplots(len(metrics), 2, squeeze=False, sharey="row"), metrics):
        for axes, unit in zip(row, ("steps", "seconds")):
            for number, arm in enumerate(outcome.arms):
                if curves := [run.curve for run in arm.runs_of(arm.budgets()[-1]) if run.curve]:
                    steps = sorted(set.intersection(*({p["step"] for p in c} for c in curves)))
                    values = [[p[metric] for p in curve if p["step"] in steps] for curve in curves]
                    pace = arm.pace() if unit == "seconds" else 1
                    _draw(axes, arm, f"C{number}", np.multiply(steps, pace), values)
            _label(axes, outcome, metric, unit)
    return _save(figure, outcome, "during each arm's longest run", folder / "curves.png")


@matplotlib.rc_context({"text.parse_math": False})
def draw_budgets(outcome: Outcome, folder: Path) -> Path:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds")):
        for number, arm in enumerate(outcome.arms):
            scores = [[run.score for run in arm.runs_of(steps)] for steps in arm.budgets()]
            paces = [arm.pace(steps) if unit == "seconds" else 1 for steps in arm.budgets()]
            _draw(axes, arm, f"C{number}", np.multiply(arm.budgets(), paces), list(zip(*scores)))
        for number, arm in enumerate(outcome.arms):
            if arm.name in outcome.baselines and (target := target_of(outcome, arm.name)):
                axes.axhline(target, color=f"C{number}", linestyle=":", linewidth=1)
        _label(axes, outcome, outcome.metric, unit)
    return _save(figure, outcome, "each point is a finished run", folder / "budgets.png")
