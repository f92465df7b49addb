"""What the rule of `step_size.py` has concluded, in plain words. It waits for the device."""

from typing import NamedTuple

from torch import Tensor

from kfac_train.optimizer.overfitting import adapter_decay
from kfac_train.optimizer.scales import Scales
from kfac_train.optimizer.step_size import (
    DECAY,
    Fraction,
    Start,
    StepSize,
    fraction_of,
    horizon_of,
    overconfidence_of,
    repeat_decays,
)

NO_REPEATS = (
    "Nothing is held back for repeats. Either few examples have come again, or they cover the "
    "possible inputs, or they are so few that they are meant to be learned by heart."
)


class Automatic(NamedTuple):
    """What the user has left to the rule, in at least one group that has matrices."""

    decay: bool
    momentum: bool
    schedule: bool


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names)} matrices"


def _of_start(start: Start, names: list[str]) -> str:
    if start.model < 0.5:
        return "The model is new."
    new = [name for name, own in zip(names, start.layers.tolist()) if own < 0.25]
    of_new = f" New: {_listed(new)}." if new else ""
    return "The model is pretrained, so it takes short steps." + of_new


def _of_fraction(fraction: Fraction, names: list[str]) -> list[str]:
    if fraction.shared >= fraction.ceiling:
        lines = ["The size of the weights sets the step."]
    elif fraction.shared > fraction.floor:
        lines = ["The movement of the model's output sets the step."]
    else:
        lines = ["The output seems to move very far, so the step is at its floor."]
    if cut := [name for name, own in zip(names, fraction.cuts.tolist()) if own < 0.5]:
        lines.append(f"The output is so sensitive to {', '.join(cut)} that their steps are cut.")
    return lines


def _of_game(scales: Scales, start: Start, automatic: Automatic) -> list[str]:
    if not scales.has_opponent():
        return []
    role = "generator" if scales.is_generator else "discriminator"
    effects = {
        "The automatic step is shortened.": scales.is_generator,
        "The matrices have no momentum.": automatic.momentum,
        "Decay keeps it smooth.": automatic.decay and scales.is_discriminator and start.model < 0.5,
    }
    return [f"It is the {role} of a GAN.", *(line for line, holds in effects.items() if holds)]


def _slowing(lengths: Tensor, step_size: StepSize, table: Tensor, run_length: float) -> Tensor:
    """The median matrix's step, over what it would be if no example had come again."""
    fresh = table.clone()
    Scales(*fresh.unbind(1)).data_share.zero_()
    return (lengths / step_size.automatic(fresh, run_length).lengths).median()


def explain(
    step_size: StepSize, table: Tensor, run_length: float, names: list[str], automatic: Automatic
) -> list[str]:
    """`table` and `names` have an entry for each matrix."""
    if not len(table) or table.is_meta or not table.any():
        return []
    scales = Scales.of_model(table)
    start, data = step_size.start_of(scales), step_size.data_of(scales, run_length)
    fraction = fraction_of(scales, start, run_length)
    lines = [_of_start(start, names), *_of_fraction(fraction, names)]
    if count := int((scales.is_scale_free * (1 - start.layers) * ~start.is_lookup > 0.5).sum()):
        lines.append(f"A norm cancels the scale of {count} of the matrices, so they step further.")
    for verb, factors in (("doubled", scales.growth.exp()), ("halved", (-scales.growth).exp())):
        if changed := [name for name, own in zip(names, factors.tolist()) if own > 2]:
            lines.append(f"Radial steps have more than {verb} the size of {_listed(changed)}.")
    lines += _of_game(scales, start, automatic)
    if scales.chasing() > 0.5:
        lines.append(
            "The data seems to be sorted by class. The automatic step is shortened, so that less "
            "of the earlier classes is forgotten. The model would learn more from shuffled data."
        )
    elif scales.rarity() > 0.5:
        cause = "A few examples hold most of the gradient"
        if scales.has_rare_examples() <= 0.5:
            cause = "A batch is too small to show whether a few examples hold most of the gradient"
        lines.append(f"{cause}, so steps follow its size, and keep mostly to its direction.")
    if scales.shortfall() > 0:
        lines.append("Successive gradients agree, so the step is lengthened.")
    if automatic.momentum and (horizon := horizon_of(scales)) > 1.2:
        lines.append(f"The weights oscillate, so momentum averages {horizon:.1f} times as long.")
    is_decayed = repeat_decays(scales, start, data).amax() > 2 * DECAY
    if data.epochs < 2 and not is_decayed:
        return [*lines, NO_REPEATS]
    epochs = data.epochs.clamp_max(run_length)
    lines.append(f"The data repeats, about {epochs:.0f} times in {run_length:,} steps.")
    peak = step_size.automatic(table, run_length)
    if (slowing := _slowing(peak.lengths, step_size, table, run_length)) < 0.9:
        lines.append(f"That shortens most steps to {slowing:.2f} of their length.")
    if step_size.left_out(table, run_length).levelling > 0.5 >= scales.rarity():
        lines.append("Examples are scarce, so the step keeps mostly to the gradient's direction.")
    if not automatic.decay:
        return [*lines, "The weight decay was given, so it is not raised."]
    if is_decayed:
        lines.append("The model could learn it by heart, so the automatic decay is raised.")
        if overconfidence_of(scales, start) > 1:
            lines.append("That holds back an output that is more certain than the data warrants.")
    if scales.predicts_variance() * (1 - scales.is_likelihood()) > 0.5:
        lines.append("The model seems to predict its own variance, so it is held back more.")
    if automatic.schedule and peak.overshoot > 0.5:
        lines.append(
            f"To find a flat minimum, the automatic step overshoots by {peak.overshoot:.1f} times "
            "its length, and the next step takes that back."
        )
    if (start.is_adapter * adapter_decay(scales)).any():
        lines.append("The adapters decay toward the pretrained model.")
    if step_size.cooling(scales, start, data).amax() > 0.1:
        lines.append("The pretrained head decays, so that its logits stay narrow.")
    return lines
