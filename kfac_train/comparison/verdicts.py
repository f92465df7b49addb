"""One plain sentence on how two arms compare, and on whether the gap is more than noise."""

import statistics

from kfac_train.comparison.outcome import ArmResult, Outcome
from kfac_train.comparison.targets import Arrival, mean_score, reaches

# All seeds of an arm share one measured step cost, so their range leaves out its error. The ratio
# of two arms' costs moves by about this factor between timing passes.
TIMING_NOISE = 1.05
ONE_SEED = "That is one seed, so the noise is unknown."


def _with_noise(text: str, own: list[float], other: list[float], gap: str) -> str:
    if len(own) == 1:
        return f"{text} {ONE_SEED}"
    overlap = min(own) <= max(other) and min(other) <= max(own)
    return f"{text} {gap} is inside the noise between seeds." if overlap else text


def on_arrival(outcome: Outcome, ours: Arrival, theirs: Arrival) -> str:
    """Only a timing pass can name a winner on the clock, and a race has none."""
    we, they = ours.arm.name, theirs.arm.name
    seeds = len(ours.steps)
    if not ours.reached and not theirs.reached:
        return f"Neither {we} nor {they} reaches the target on every seed."
    if ours.misses == seeds:
        return f"{we} loses to {they}: it misses the target on every seed, at the lengths tried."
    if ours.misses or theirs.misses:
        # The target is a mean, so an arm that is as good as the baseline misses on some seeds.
        steady, other = sorted((ours, theirs), key=lambda arrival: arrival.misses)
        return (
            f"{steady.arm.name} reaches the target on every seed, and {other.arm.name} on "
            f"{seeds - other.misses} of {seeds}, at the lengths tried."
        )
    in_steps = outcome.made_by == "race"
    advice = "" if in_steps else " Try shorter --budgets."
    if ours.upper_bound and theirs.upper_bound:
        return f"{we} and {they} both reach the target in their shortest runs.{advice}"
    own, rival = (a.steps if in_steps else a.seconds for a in (ours, theirs))
    ratio = statistics.fmean(own) / statistics.fmean(rival)
    bound = "at most " if ours.upper_bound else "at least " if theirs.upper_bound else ""
    figure = f"{bound}{ratio:.2f} of {they}'s {'steps' if in_steps else 'seconds'}"
    if (ours.upper_bound and ratio >= 1) or (theirs.upper_bound and ratio <= 1):
        return f"Undecided: {we} takes {figure}.{advice}"
    if not (in_steps or ours.arm.seconds_per_step):
        return (
            f"Undecided: {we} takes {figure} by the runs' own clocks, which count other load on "
            "the machine. Give --timing-steps above 0."
        )
    if in_steps:
        clock = statistics.fmean(ours.seconds) / statistics.fmean(theirs.seconds)
        text = f"{we} takes {figure}, and {bound}{clock:.2f} times its seconds."
        return _with_noise(text, own, rival, "The gap in steps")
    if seeds == 1:
        side = (
            "ahead" if ratio * TIMING_NOISE < 1 else "behind" if ratio > TIMING_NOISE else "level"
        )
        return f"{we} is {side}, with {figure}. {ONE_SEED}"
    if max(own) * TIMING_NOISE < min(rival):
        return f"{we} wins, with {figure}."
    if min(own) > max(rival) * TIMING_NOISE:
        return f"{we} loses, with {figure}."
    return f"{we} takes {figure}, a gap that is inside the noise of seeds and timing."


def on_score(outcome: Outcome, ours: ArmResult, theirs: ArmResult) -> str:
    """Compares the scores after the full number of steps."""
    runs = [arm.runs_of(arm.full_steps) for arm in (ours, theirs)]
    means = [mean_score(some) for some in runs]
    if means[0] is None or means[1] is None:
        failed = [arm.name for arm, mean in zip((ours, theirs), means) if mean is None]
        return f"{ours.name} against {theirs.name}: {' and '.join(failed)} diverged."
    if means[0] == means[1]:
        side = "level with"
    else:
        side = "ahead of" if reaches(means[0], means[1], outcome.higher_is_better) else "behind"
    own, other = ([run.score or 0.0 for run in some] for some in runs)
    cost = ours.pace(ours.full_steps) / theirs.pace(theirs.full_steps)
    text = (
        f"At full length {ours.name} is {side} {theirs.name} ({outcome.show(means[0])} against "
        f"{outcome.show(means[1])}), at {cost:.2f} times the cost of a step."
    )
    return _with_noise(text, own, other, "The gap")
