"""Every conversion of a stored run to today's format, with one step for each older format.

A step gives a stored run the settings that it behaved as, so that it keeps its own split, model
and optimizer whatever the defaults have become.

Three things cannot be converted here. `KFAC` and `KFACOptimizer` convert their own state dicts,
because people also save those without the harness. A model that was pickled with `KFAC` attached
names `kfac_train.preconditioner.capture._inert_hook`, and unpickling imports that path before any
migration can run, so the function stays in that module.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kfac_train.runtime.errors import UsageError

FORMAT_VERSION = 4

Values = dict[str, Any]


def _from_format_1(settings: Values) -> Values:
    """Format 1 always scaled the rate by the batches in a step, and left defaults as null."""
    scale = settings["world_size"] * settings["batches_per_allreduce"]
    behaved_as = {"split": "shuffled", "tf32": False, "parallel": "ddp", "muon_rule": "whole"}
    if "train_dir" in settings:  # The imagenet recipe.
        behaved_as |= {"image_size": 224, "eval_transform": "standard"}
    if "cutoffs" in settings:  # The lm recipe.
        behaved_as |= {"text_field": "", "val_tokens": 0}
    if settings.get("criterion") == "cpo":
        behaved_as |= {"nll_reduction": "sum"}
    if settings["kfac_update_freq"] and settings["kfac_backend"] == "native":
        control = settings["kfac_step_control"] or ("kl" if settings["kfac_kl_clip"] else "fixed")
        behaved_as |= {
            "kfac_factor_update_freq": settings["kfac_update_freq"],
            "kfac_relative_damping": None if settings["kfac_damping"] else 0.3,
            "kfac_step_control": control,
            "kfac_step_size": {"fixed": 0.1, "graft": 1.0}.get(control),
            "kfac_kl_clip": 0.001 if control == "kl" else None,
        }
    unset = {name: value for name, value in behaved_as.items() if settings.get(name) is None}
    return settings | unset | {"rate_scale": scale, "lr": float(settings["base_lr"]) * scale}


def _from_format_2(settings: Values) -> Values:
    """Format 2 stored the rate in three settings, and split data by the first set of rules."""
    if settings["rate_scale"] in (0, 1):
        settings = settings | {"base_lr": None}
    gone = ("rate_scale", "muon_rule", "adam_for_few_rows")
    kept = {name: value for name, value in settings.items() if name not in gone}
    whole = settings.get("muon_rule") == "whole" and settings.get("optimizer") == "muon"
    return {"input_lr_scale": 1.0} | kept | {"split_version": 1, "muon_input_layers": whole}


def _from_format_3(settings: Values) -> Values:
    """Its settings still hold. The number was raised for the optimizers' new states."""
    return settings


_STEPS: dict[int, Callable[[Values], Values]] = {
    1: _from_format_1,
    2: _from_format_2,
    3: _from_format_3,
}


def _format_of(settings: Mapping[str, Any]) -> Any:
    """Settings carry their version since format 3. `rate_scale` tells the older two apart."""
    return settings.get("format_version", 2 if "rate_scale" in settings else 1)


def check_format(version: Any, source: object) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{source} has checkpoint format {version}, and this kfac_train reads format_version "
            f"{FORMAT_VERSION} at most: upgrade kfac_train"
        )


def migrate_settings(stored: Mapping[str, Any]) -> Values:
    """A checkpoint's `settings`, or a run's config.json, as they would be saved today."""
    settings, first = dict(stored), _format_of(stored)
    check_format(first, "it")
    try:
        for version in range(first, FORMAT_VERSION):
            settings = _STEPS[version](settings)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"its settings are not as a run of format {first} stores them: one is missing, or a "
            f"number is in quotes ({error})"
        ) from None
    return settings | {"format_version": FORMAT_VERSION}


def migrate_checkpoint(checkpoint: Values) -> Values:
    if "progress" not in checkpoint:  # `save_checkpoint` wrote it, and its form has not changed.
        return checkpoint
    return checkpoint | {"settings": migrate_settings(checkpoint["settings"])}
