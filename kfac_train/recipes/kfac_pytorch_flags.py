"""kfac-pytorch's command lines: its flags, its examples' settings, and what we would use."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kfac_train.kfac_pytorch.checkpoints import FILE_PATTERN, latest_file
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings import command_line
from kfac_train.settings.options import flag


class Alias(NamedTuple):
    """One of its flags. `takes` is a type, in a list for several values, or `None` for a switch."""

    ours: str | None
    takes: Any
    convert: Callable[[Any], Any] = lambda value: value
    note: str = ""


_COLOCATED = Alias(None, None, note="changes nothing: a layer's two factors always share a rank")
_INVERSE = Alias("kfac_method", None, lambda _: "inverse")

# Both generations of its CIFAR and ImageNet examples. Its other flags are spelled as ours are.
ALIASES = {
    "--kfac-inv-update-steps": Alias("kfac_update_freq", int),
    "--kfac-cov-update-freq": Alias("kfac_factor_update_freq", int),
    "--kfac-factor-update-steps": Alias("kfac_factor_update_freq", int),
    "--kfac-update-steps-alpha": Alias("kfac_update_freq_alpha", float),
    "--kfac-update-steps-decay": Alias("kfac_update_freq_decay", [float], tuple),
    "--kfac-inv-method": _INVERSE,
    "--use-inv-kfac": _INVERSE,
    "--stat-decay": Alias("kfac_factor_decay", float),
    "--damping": Alias("kfac_damping", float),
    "--damping-alpha": Alias("kfac_damping_alpha", float),
    "--damping-decay": Alias("kfac_damping_decay", [float], tuple),
    "--kl-clip": Alias("kfac_kl_clip", float),
    "--skip-layers": Alias(
        "kfac_skip_layers",
        [str],
        lambda names: tuple(f"(?i){name}" for name in names),
        "matches layer names as well as class names here",
    ),
    "--kfac-comm-method": Alias("kfac_strategy", str, lambda name: name.replace("_", "-")),
    "--kfac-colocate-factors": _COLOCATED,
    "--coallocate-layer-factors": _COLOCATED,
    "--fp16": Alias("precision", None, lambda _: "fp16"),
    "--no-cuda": Alias("device", None, lambda _: "cpu"),
    "--backend": Alias("dist_backend", str),
    "--local_rank": Alias("local_rank", int),
    "--local-rank": Alias("local_rank", int),
    "--checkpoint-format": Alias(
        "checkpoint_format",
        str,
        note="only finds its checkpoints in --log-dir to resume: ours are checkpoint-STEP.pt",
    ),
}

# What the library runs with where a command is silent.
BACKEND_DEFAULTS = {
    "kfac_factor_update_freq": 1,
    "kfac_damping": 0.003,
    "kfac_factor_decay": 0.95,
    "kfac_kl_clip": 0.001,
    "kfac_method": "eigen",
}
_EXAMPLES = {
    "kfac_backend": "kfac-pytorch",
    "seed": 42,
    "lr_schedule": "step",
    "warmup_epochs": 5.0,
    "momentum": 0.9,
    "nesterov": False,
    "decay_all": True,
    **BACKEND_DEFAULTS,
}
KAISA = {
    "cifar": _EXAMPLES
    | {"model": "resnet32", "epochs": 100.0, "lr_decay": (35.0, 75.0, 90.0), "base_lr": 0.1}
    | {"batch_size": 128, "weight_decay": 5e-4, "label_smoothing": 0.0, "max_shift": 4}
    | {"kfac_update_freq": 10, "checkpoint_freq": 10},
    "imagenet": _EXAMPLES
    | {"model": "resnet50", "epochs": 55.0, "lr_decay": (25.0, 35.0, 40.0, 45.0, 50.0)}
    | {"base_lr": 0.0125, "batch_size": 32, "weight_decay": 5e-5, "label_smoothing": 0.1}
    | {"kfac_update_freq": 100, "kfac_factor_update_freq": 10, "kfac_damping": 0.001}
    | {"checkpoint_freq": 5},
}
# Values that were tuned for its factors, and so do not carry over.
_NOT_PORTABLE = re.compile(
    r"kfac_(damping|kl_clip|factor|method|step)|(base_lr|lr|momentum|weight_decay|preset)$"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("kfac-pytorch's flags")
    group.add_argument(
        "--preset", choices=["kaisa"], help="its example's model, schedule, settings and backend"
    )
    for name, alias in ALIASES.items():
        keywords: dict[str, Any] = {"action": "store_true"}
        if isinstance(alias.takes, list):
            keywords = {"type": alias.takes[0], "nargs": "+", "action": "extend", "metavar": "X"}
        elif alias.takes:
            keywords = {"type": alias.takes, "metavar": "X"}
        text = (
            "this process's card" if alias.ours == "local_rank" else f"sets {flag(str(alias.ours))}"
        )
        group.add_argument(name, dest=name, help=alias.note or text, **keywords)


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same command in our flags alone. Whatever differs in meaning is said."""
    ours = {name: value for name, value in values.items() if name not in ALIASES}
    aliased = {name: ALIASES[name] for name in values if name in ALIASES}
    for name, alias in aliased.items():
        if alias.note:
            console.warn(f"{name} {alias.note}")
        if alias.ours:
            value = alias.convert(values[name])
            if ours.setdefault(alias.ours, value) != value:
                raise UsageError(
                    f"{name} and another flag give {flag(alias.ours)} different values"
                )
    if "local_rank" in ours:
        os.environ.setdefault("LOCAL_RANK", str(ours.pop("local_rank")))
    if ours.get("kfac_strategy") in ("comm-opt", "mem-opt") and "kfac_grad_worker_fraction" in ours:
        del ours["kfac_grad_worker_fraction"]
        console.warn(
            "--kfac-grad-worker-fraction changes nothing unless the strategy is hybrid-opt"
        )
    if any(a.ours != "local_rank" for a in aliased.values()) and "preset" not in ours:
        console.warn(
            "flags that are not given take our defaults and not kfac-pytorch's: Nesterov "
            "momentum, no decay of biases, a shorter run. --preset kaisa gives its defaults"
        )
    pattern = ours.pop("checkpoint_format", FILE_PATTERN)
    if "resume" not in ours and (latest := latest_file(ours.get("log_dir"), pattern)):
        ours["resume"] = latest
    return ours


def advise(recipe: str, given: Mapping[str, Any], options: Any) -> None:
    """If kfac-pytorch's damping or clip is about to run on our engine, suggest a better command."""
    absolute = options.kfac_damping is not None or "kfac_kl_clip" in given
    if absolute and options.has_preconditioner and options.kfac_backend == "native":
        kept = {name: value for name, value in given.items() if not _NOT_PORTABLE.match(name)}
        command = shlex.join(
            ["python", "-m", f"kfac_train.{recipe}", *command_line.as_arguments(kept)]
        )
        console.warn(
            "absolute damping and KL clip values from kfac-pytorch do not carry over to this "
            f"engine, whose factors are on another scale. We would run:\n    {command}"
        )
