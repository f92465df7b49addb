"""The comparison as a terminal table, a CSV file and a Markdown report."""

import csv
import dataclasses
import io
import shlex
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from kfac_train.comparison import targets
from kfac_train.comparison.outcome import Arm, Outcome
from kfac_train.comparison.plain_text import for_markdown, for_spreadsheet, one_line
from kfac_train.comparison.plots import draw_budgets, draw_curves
from kfac_train.runtime import console
from kfac_train.runtime.files import write_text
from kfac_train.settings import command_line
from kfac_train.settings.options import flag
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
    metric = f"{outcome.scored_on} {outcome.metric}"
    return table(["arm", "steps", "seconds", f"step cost / {reference.name}", metric], rows)


def _pairs(outcome: Outcome) -> list[tuple[Arm, Arm]]:
    """The first K-FAC arm against each other arm, and `KFACOptimizer` against the rest too."""
    ours = next((arm for arm in outcome.arms if arm.uses_kfac), outcome.arms[0])
    others = [arm for arm in outcome.arms if arm is not ours]
    second = [arm for arm in others if arm.name == "kfac-optimizer"]
    return [(one, other) for one in (ours, *second) for other in others if other is not one]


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
    shares = {arm.name: arm.covered_share() for arm in outcome.arms}
    if covered := [f"{share:.1%} in {name}" for name, share in shares.items() if share is not None]:
        parts.append(f"Of the trainable weights, curvature covers {', '.join(covered)}.")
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
            f"    {one_line(outcome.command)}\n",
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
    flags = {arm.rate_flag if name == "base_lr" else name: v for name, v in arm.settings.items()}
    parts = [f"### {arm.name}", f"`{shlex.join(command_line.as_arguments(flags))}`"]
    if arm.trials:
        names = list(arm.settings)
        rows = [
            [trial.stage, *(trial.settings[name] for name in names), outcome.show(trial.score)]
            for trial in arm.trials
        ]
        if arm.ranges:
            rows.insert(0, ["range", *("{:g} to {:g}".format(*arm.ranges[n]) for n in names), ""])
        parts.append(table(["", *flags, outcome.metric], rows))
    return "\n\n".join(parts)


def _csv(outcome: Outcome) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["arm", "seed", "steps", "seconds", "own_clock_seconds", for_spreadsheet(outcome.metric)]
    )
    writer.writerows(
        [
            for_spreadsheet(arm.name),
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


def _rewritten(outcome: Outcome, rewrite: Callable[[str], str]) -> Outcome:
    """With the names that users chose made safe for one kind of output."""
    return dataclasses.replace(
        outcome,
        title=rewrite(outcome.title),
        metric=rewrite(outcome.metric),
        baselines=[rewrite(name) for name in outcome.baselines],
        arms=[dataclasses.replace(arm, name=rewrite(arm.name)) for arm in outcome.arms],
    )


def publish(outcome: Outcome, folder: Path) -> None:
    escaped = _rewritten(outcome, for_markdown)
    with writing_to(folder):
        pictures = [draw_budgets(outcome, folder)] if _has_budgets(outcome) else []
        pictures.append(draw_curves(outcome, folder))
        sections = [
            f"# {escaped.title}",
            findings(escaped),
            *(f"![{picture.stem}]({picture.name})" for picture in pictures),
            "## Method",
            _method(escaped),
            "## Settings",
            *(_settings(escaped, arm) for arm in escaped.arms),
        ]
        write_text(folder / "report.md", "\n\n".join(sections) + "\n")
        write_text(folder / "results.csv", _csv(outcome))
    summary = findings(_rewritten(outcome, one_line))
    console.say(f"\n{summary}\n\nReport: {folder / 'report.md'}\nPlot:   {pictures[0]}")
