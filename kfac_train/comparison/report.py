"""The comparison as a terminal table, a CSV file and a Markdown report."""

import csv
import io
import shlex
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from kfac_train.comparison import targets
from kfac_train.comparison.outcome import Arm, Outcome
from kfac_train.comparison.plots import draw_budgets, draw_curves
from kfac_train.recipes import command_line
from kfac_train.runtime import console
from kfac_train.runtime.files import write_text
from kfac_train.runtime.options import flag
from kfac_train.training.checkpoints.run_folder import writing_to


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(c.ljust(w) for c, w in zip(row, widths))} |" for row in cells)


def spread(values: Sequence[float], show: Callable[[float], str]) -> str:
    """The mean, with the range if there is one."""
    mean, low, high = show(statistics.fmean(values)), show(min(values)), show(max(values))
    return mean if low == high else f"{mean} ({low} to {high})"


def _scores(outcome: Outcome) -> str:
    reference = outcome.arm(outcome.baselines[0])
    rows = []
    for arm in outcome.arms:
        for steps in arm.budgets():
            runs = arm.runs_of(steps)
            scores = [run.score for run in runs if run.score is not None]
            failed = f"diverged on {len(runs) - len(scores)} of {len(runs)} seeds"
            score = spread(scores, outcome.show) if len(scores) == len(runs) else failed
            cost = f"{arm.pace() / reference.pace():.2f}" if reference.pace() else ""
            rows.append([arm.name, steps, f"{steps * arm.pace():.1f}", cost, score])
    return table(["arm", "steps", "seconds", f"step cost / {reference.name}", outcome.metric], rows)


def _pairs(outcome: Outcome) -> list[tuple[Arm, Arm]]:
    """The first K-FAC arm against each other arm."""
    ours = next((arm for arm in outcome.arms if arm.uses_kfac), outcome.arms[0])
    return [(ours, other) for other in outcome.arms if other is not ours]


def _time_to_target(outcome: Outcome, baseline: str) -> str:
    target = targets.target_of(outcome, baseline)
    if target is None:
        return f"{baseline} diverged, so it sets no target."
    arrivals = {arm.name: targets.arrival(outcome, arm, baseline, target) for arm in outcome.arms}
    reference = statistics.fmean(arrivals[baseline].seconds)
    rows = []
    for name, arrival in arrivals.items():
        columns = [
            (arrival.steps, "{:.0f}".format),
            (arrival.seconds, "{:.1f}".format),
            ([seconds / reference for seconds in arrival.seconds], "{:.2f}".format),
        ]
        if arrival.reached:
            rows.append([name, *("≤ " * arrival.upper_bound + spread(*c) for c in columns)])
        else:
            missed = f"not reached on {arrival.misses} of {len(arrival.steps)} seeds"
            rows.append([name, missed, "", ""])
    verdicts = [
        targets.time_verdict(arrivals[a.name], arrivals[b.name]) for a, b in _pairs(outcome)
    ]
    return "\n\n".join(
        [
            f"To reach {baseline}'s {outcome.metric} after "
            f"{outcome.arm(baseline).full_steps} steps, {outcome.show(target)}:",
            table(["arm", "steps", "seconds", f"seconds / {baseline}"], rows),
            "\n".join(f"- {verdict}" for verdict in verdicts),
        ]
    )


def _has_budgets(outcome: Outcome) -> bool:
    return any(arm.budgets() != [arm.full_steps] for arm in outcome.arms)


def findings(outcome: Outcome) -> str:
    parts = [_scores(outcome)]
    if _has_budgets(outcome):
        parts += [_time_to_target(outcome, baseline) for baseline in outcome.baselines]
    else:
        parts.append("\n".join(f"- {targets.score_verdict(outcome, *p)}" for p in _pairs(outcome)))
    timed = [
        f"{arm.name} took {run.train_seconds:.1f} s for {run.steps} steps, "
        f"to {outcome.show(run.score)}"
        for arm in outcome.arms
        if (run := arm.confirmation)
    ]
    if timed:
        parts.append(f"End to end, on a new seed: {'; '.join(timed)}.")
    parts += [
        f"{arm.name}'s best {', '.join(map(flag, arm.at_edge))} is at the edge of what was tried."
        for arm in outcome.arms
        if arm.at_edge
    ]
    if others := outcome.other_machines():
        clock = outcome.machine if outcome.arms[0].seconds_per_step else "those runs' own clocks"
        parts.append(f"Scores include runs from {' and '.join(others)}. Seconds are from {clock}.")
    if not any(arm.trials for arm in outcome.arms):
        parts.append(
            "This comparison ran no search of its own. --trials 12 tunes every arm equally."
        )
    return "\n\n".join(filter(None, parts))


def _method(outcome: Outcome) -> str:
    seeds = sorted({run.seed for arm in outcome.arms for run in arm.runs})
    if outcome.arms[0].seconds_per_step:
        clock = "steps times the cost of a step, from a pass that interleaves the arms"
    else:
        clock = "each run's own clock, so other load on the machine counts too"
    return "\n".join(
        [
            f"    {outcome.command}\n",
            f"- {outcome.machine}.",
            "- Arms share the model, its first weights, data order, augmentation, precision and "
            "memory format, unless an arm's own flags say otherwise.",
            f"- Figures are means over seeds {', '.join(map(str, seeds))}, with their range.",
            "- Each length is a run of its own with a full schedule. Time-to-target is "
            "interpolated between lengths; ≤ means that the shortest one reached it.",
            "- A target is a baseline's mean at full length. The baseline is credited where it "
            "gets there sooner, and is never charged more than its full length.",
            f"- Seconds are {clock}. They include data and all of K-FAC's work, and leave out "
            "validation and checkpoints.",
            "- Trials are scored on data cut from the training set, on a seed of their own.",
        ]
    )


def _settings(outcome: Outcome, arm: Arm) -> str:
    parts = [f"### {arm.name}", f"`{shlex.join(command_line.as_arguments(arm.settings))}`"]
    if arm.trials:
        names = list(arm.settings)
        rows = [
            [trial.stage, *(trial.settings[name] for name in names), outcome.show(trial.score)]
            for trial in arm.trials
        ]
        if arm.ranges:
            rows.insert(0, ["range", *("{} to {}".format(*arm.ranges[n]) for n in names), ""])
        parts.append(table(["", *names, outcome.metric], rows))
    return "\n\n".join(parts)


def _csv(outcome: Outcome) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["arm", "seed", "steps", "seconds", "own_clock_seconds", outcome.metric])
    writer.writerows(
        [
            arm.name,
            run.seed,
            run.steps,
            round(run.steps * arm.pace(), 3),
            run.train_seconds,
            run.score,
        ]
        for arm in outcome.arms
        for run in arm.runs
    )
    return text.getvalue()


def publish(outcome: Outcome, folder: Path) -> None:
    summary = findings(outcome)
    with writing_to(folder):
        pictures = [draw_budgets(outcome, folder)] if _has_budgets(outcome) else []
        pictures.append(draw_curves(outcome, folder))
        sections = [
            f"# {outcome.title}",
            summary,
            *(f"![{picture.stem}]({picture.name})" for picture in pictures),
            "## Method",
            _method(outcome),
            "## Settings",
            *(_settings(outcome, arm) for arm in outcome.arms),
        ]
        write_text(folder / "report.md", "\n\n".join(sections) + "\n")
        write_text(folder / "results.csv", _csv(outcome))
    console.say(f"\n{summary}\n\nReport: {folder / 'report.md'}\nPlot:   {pictures[0]}")
