"""The comparison as a terminal table, a CSV file and a Markdown report."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from tabulate import tabulate

from kfac_train.comparison import targets, verdicts
from kfac_train.comparison.outcome import ArmResult, Outcome
from kfac_train.comparison.plots import draw_budgets, draw_curves
from kfac_train.comparison.race_arms import RIVALS_WARMUP_SHARE
from kfac_train.optimizer.schedule import HOLD_SHARE
from kfac_train.runtime.files import write_text
from kfac_train.runtime.plain_text import for_markdown, for_spreadsheet, one_line
from kfac_train.settings.options import flag
from kfac_train.training.checkpoints.run_folder import writing_to


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    cells = [[str(cell) for cell in row] for row in rows]
    return tabulate(cells, header, tablefmt="github", disable_numparse=True)


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}" if seconds >= 1 else f"{seconds:.3f}"


def spread(values: Sequence[float], show: Callable[[float], str]) -> str:
    """The mean, with the range if there is one."""
    mean, low, high = show(statistics.fmean(values)), show(min(values)), show(max(values))
    return mean if low == high else f"{mean} ({low} to {high})"


def _setting(outcome: Outcome, name: str) -> str:
    return flag(name) if outcome.made_by == "compare" else name


def _arms(outcome: Outcome) -> str:
    """Which optimizer each arm is, and how much it was tuned."""
    lines = []
    for arm in outcome.arms:
        tuning = f"tuned in {len(arm.trials)} trials" if arm.trials else "run with no search"
        optimizer = f" is {arm.optimizer}," if arm.optimizer else " was"
        lines.append(f"- {arm.name}{optimizer} {tuning}.")
    return "\n".join(lines)


def _scores(outcome: Outcome) -> str:
    reference = outcome.arm(outcome.baselines[0])
    unit = reference.pace(reference.full_steps)
    rows = []
    for arm in outcome.arms:
        for steps in arm.budgets() if outcome.made_by == "compare" else [arm.full_steps]:
            runs, pace = arm.runs_of(steps), arm.pace(steps)
            scores = [run.score for run in runs if run.score is not None]
            failed = f"diverged on {len(runs) - len(scores)} of {len(runs)} seeds"
            score = spread(scores, outcome.show) if len(scores) == len(runs) else failed
            seconds = _seconds(steps * pace) if pace else ""
            rows.append(
                [arm.name, steps, seconds, f"{pace / unit:.2f}" if pace * unit else "", score]
            )
    cost = f"step cost, relative to {reference.name}"
    return table(["arm", "steps", "seconds", cost, f"{outcome.scored_on} {outcome.metric}"], rows)


def _no_verdict(outcome: Outcome) -> str:
    """Why no arm is called better than another, if that is so."""
    if outcome.mistake:
        return f"There is no verdict: {outcome.mistake}"
    if any(arm.trials for arm in outcome.arms):
        return ""
    advice = "--trials 20" if outcome.made_by == "compare" else "trials=24"
    return (
        "There is no verdict, because no arm was tuned. A rival's default rate can be far from "
        "its best, above all in fine-tuning, and that flatters an optimizer that sizes its own "
        f"steps. For a fair comparison, give {advice}."
    )


def _pairs(outcome: Outcome) -> list[tuple[ArmResult, ArmResult]]:
    """The first K-FAC arm against each other arm, and `KFACOptimizer` against the rest too."""
    if _no_verdict(outcome):
        return []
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
            (arrival.seconds, _seconds),
            ([seconds / reference for seconds in arrival.seconds], "{:.2f}".format),
        ]
        if arrival.reached:
            rows.append([name, *("≤ " * arrival.upper_bound + spread(*c) for c in columns)])
        else:
            missed = f"not reached on {arrival.misses} of {len(arrival.steps)} seeds"
            rows.append([name, missed, "", ""])
    sentences = [
        verdicts.on_arrival(outcome, arrivals[a.name], arrivals[b.name]) for a, b in _pairs(outcome)
    ]
    return "\n\n".join(
        [
            f"To reach {baseline}'s {outcome.metric} after "
            f"{outcome.arm(baseline).full_steps} steps, {outcome.show(target)}:",
            table(["arm", "steps", "seconds", f"seconds, relative to {baseline}"], rows),
            "\n".join(f"- {sentence}" for sentence in sentences),
        ]
    ).rstrip()


def _has_budgets(outcome: Outcome) -> bool:
    return any(arm.budgets() != [arm.full_steps] for arm in outcome.arms)


def _noise(outcome: Outcome) -> str:
    seeds = len({run.seed for arm in outcome.arms for run in arm.runs})
    if seeds == 1:
        return ""
    return f"Figures are means over {seeds} seeds. The range in parentheses shows the noise."


def findings(outcome: Outcome) -> str:
    parts = [_arms(outcome), _scores(outcome), _noise(outcome)]
    if outcome.made_by == "race" or not _has_budgets(outcome):
        parts.append("\n".join(f"- {verdicts.on_score(outcome, *p)}" for p in _pairs(outcome)))
    if (outcome.made_by == "race" or _has_budgets(outcome)) and not outcome.mistake:
        parts += [_time_to_target(outcome, baseline) for baseline in outcome.baselines]
    timed = [
        f"{arm.name} took {run.train_seconds:.1f} s for {run.steps} steps, "
        f"to {outcome.show(run.score)}"
        for arm in outcome.arms
        if (run := arm.confirmation)
    ]
    if timed:
        parts.append(f"End to end, on a new seed: {'; '.join(timed)}.")
    parts += [
        f"{arm.name}'s best settings are at the edge of what was tried, in "
        f"{', '.join(_setting(outcome, name) for name in arm.at_edge)}."
        for arm in outcome.arms
        if arm.at_edge
    ]
    shares = {arm.name: arm.covered_share() for arm in outcome.arms}
    if covered := [f"{share:.1%} in {name}" for name, share in shares.items() if share is not None]:
        parts.append(f"Of the trainable weights, curvature covers {', '.join(covered)}.")
    if others := outcome.other_machines():
        clock = outcome.machine if outcome.arms[0].seconds_per_step else "those runs' own clocks"
        parts.append(f"Scores include runs from {' and '.join(others)}. Seconds are from {clock}.")
    return "\n\n".join(filter(None, [*parts, _no_verdict(outcome), *outcome.notes]))


def _python(outcome: Outcome) -> str:
    """The lines that make a race's optimizers."""
    lines = [f"    optimizer = {arm.python}  # {arm.name}" for arm in outcome.arms if arm.python]
    schedule = (
        f"Each searched rate rose linearly over the first {RIVALS_WARMUP_SHARE:.0%} of the steps, "
        f"held until {HOLD_SHARE:.0%}, and then fell linearly to zero. "
        "Seconds are each run's own clock, so other load on the machine counts too."
    )
    return "\n\n".join(["To make each optimizer:", "\n".join(lines), schedule]) if lines else ""


def _method(outcome: Outcome) -> str:
    seeds = ", ".join(map(str, sorted({run.seed for arm in outcome.arms for run in arm.runs})))
    points = [
        f"{outcome.machine}.",
        f"Figures are means over seeds {seeds}, with their range.",
        "Each length is a separate run with a full schedule. The time to a target is interpolated "
        "between lengths, and ≤ means that even the shortest run reached it.",
        "A target is a baseline's mean score at full length. The baseline is credited where it "
        "gets there sooner, and is never charged more than its full length.",
    ]
    if outcome.made_by == "race":
        points += [
            "Seconds run from the making of the optimizer to its last step.",
            "The search uses seed 0, and the same held-out score as the scored runs.",
        ]
    else:
        if outcome.arms[0].seconds_per_step:
            clock = "steps times the cost of a step, from a pass that interleaves the arms"
        else:
            clock = "each run's own clock, so other load on the machine counts too"
        points += [
            "Arms share the model, its starting weights, data order, augmentation, precision and "
            "memory format, unless an arm's own flags say otherwise.",
            f"Seconds are {clock}. They include data loading and all of K-FAC's work, and leave "
            "out validation and checkpoints.",
            "The search has its own seed, and is scored on a part of the training data.",
        ]
    return f"    {one_line(outcome.command)}\n\n" + "\n".join(f"- {point}" for point in points)


def _settings(outcome: Outcome, arm: ArmResult) -> str:
    chosen = {_setting(outcome, name): value for name, value in arm.settings.items()}
    line = " ".join(f"{name} {value}" for name, value in chosen.items())
    parts = [f"### {arm.name}"]
    if not chosen:
        parts.append("It had no settings to search.")
    elif outcome.made_by == "compare":
        parts.append(f"`{line}`")
    if arm.trials:
        names = list(arm.settings)
        rows = [
            [trial.stage, *(trial.settings[name] for name in names), outcome.show(trial.score)]
            for trial in arm.trials
        ]
        if arm.ranges:
            rows.insert(
                0, ["range", *("{:.3g} to {:.3g}".format(*arm.ranges[n]) for n in names), ""]
            )
        parts.append(table(["stage", *chosen, outcome.metric], rows))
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
            round(run.steps * arm.pace(run.steps), 3),
            run.train_seconds,
            run.score,
        ]
        for arm in outcome.arms
        for run in arm.runs
    )
    return text.getvalue()


def _rewritten(outcome: Outcome, rewrite: Callable[[str], str]) -> Outcome:
    """A copy in which the names that users chose are safe for one kind of output."""
    return dataclasses.replace(
        outcome,
        title=rewrite(outcome.title),
        metric=rewrite(outcome.metric),
        baselines=[rewrite(name) for name in outcome.baselines],
        arms=[
            dataclasses.replace(arm, name=rewrite(arm.name), optimizer=rewrite(arm.optimizer))
            for arm in outcome.arms
        ],
        mistake=rewrite(outcome.mistake),
        notes=[rewrite(note) for note in outcome.notes],
    )


def for_terminal(outcome: Outcome) -> str:
    plain = _rewritten(outcome, one_line)
    return "\n\n".join(filter(None, [findings(plain), _python(plain)]))


def write_files(outcome: Outcome, folder: Path) -> Path:
    """Write report.md, results.csv and the plots, and return the main plot's path."""
    escaped = _rewritten(outcome, for_markdown)
    with writing_to(folder):
        is_race = outcome.made_by == "race"  # A race sees only the final score of each run.
        plots = [draw_budgets(outcome, folder)] if is_race or _has_budgets(outcome) else []
        plots += [] if is_race else [draw_curves(outcome, folder)]
        sections = [
            f"# {escaped.title}",
            findings(escaped),
            *(f"![{plot.stem}]({plot.name})" for plot in plots),
            "## Method",
            _method(escaped),
            "## Settings",
            _python(_rewritten(outcome, one_line)),
            *(_settings(escaped, arm) for arm in escaped.arms),
        ]
        write_text(folder / "report.md", "\n\n".join(filter(None, sections)) + "\n")
        write_text(folder / "results.csv", _csv(outcome))
    return plots[0]
