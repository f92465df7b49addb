"""A stored run's settings: what a resumed run takes from them, and what may change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kfac_train.arms.kfac_options import KFACOptions, asks_for_curvature
from kfac_train.arms.options import OptimizerOptions
from kfac_train.arms.registry import select_arm
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import flag, released_values
from kfac_train.training.options import TrainingOptions

Values = dict[str, Any]

# Saved and compared with the settings, though no flag sets them.
COUNTS = {"world_size": "the number of processes", "examples": "the number of training examples"}
# These may name code to import, which a checkpoint never gets to choose.
CODE = ("model", "criterion", "optimizer")
# A stored value on the left gives way when the user sets something on the right.
DISPLACED_BY = {
    "max_steps": ("epochs",),
    "warmup_epochs": ("warmup_fraction",),
    "lr": ("base_lr",),
    "base_lr": ("lr",),
    "rate_scale": ("lr", "base_lr"),
    "lr_schedule": ("lr_decay",),
    "lr_decay": ("lr_schedule",),
    "kfac_damping": ("kfac_relative_damping",),
    "kfac_relative_damping": ("kfac_damping",),
    "kfac_step_control": ("kfac_kl_clip",),
    "kfac_step_size": ("kfac_step_control", "kfac_kl_clip"),
    "kfac_kl_clip": ("kfac_step_control",),
    "kfac_strategy": ("kfac_grad_worker_fraction",),
    "kfac_grad_worker_fraction": ("kfac_strategy",),
    "val_dir": ("train_dir",),
    "val_data": ("data",),
}
# One on the left that equals the one on the right goes on following it.
FOLLOWS = {"kfac_factor_update_freq": "kfac_update_freq", "val_batch_size": "batch_size"}


def is_released(stored: Mapping[str, Any]) -> bool:
    """Whether version 0.1 wrote these settings."""
    return "base_lr" in stored and "rate_scale" not in stored


def upgraded(stored: Mapping[str, Any], options_class: type) -> Values:
    """Settings as they are saved today. Version 0.1 left out some, and saved others as null."""
    if "base_lr" in stored:  # A run stored without this setting had one rate for all layers.
        stored = {"input_lr_scale": 1.0, **stored}
    if not is_released(stored):
        return dict(stored)
    scale = stored["world_size"] * stored["batches_per_allreduce"]
    rate = {"rate_scale": scale, "lr": stored["base_lr"] * scale}
    values = released_values(options_class) | dict(stored) | rate
    if stored["kfac_update_freq"] and stored["kfac_backend"] == "native":
        control = stored["kfac_step_control"] or ("kl" if stored["kfac_kl_clip"] else "fixed")
        meant = {
            "kfac_factor_update_freq": stored["kfac_update_freq"],
            "kfac_relative_damping": None if stored["kfac_damping"] else 0.3,
            "kfac_step_control": control,
            "kfac_step_size": {"fixed": 0.1, "graft": 1.0}.get(control),
            "kfac_kl_clip": 0.001 if control == "kl" else None,
        }
        values |= {name: value for name, value in meant.items() if stored[name] is None}
    return values


def beneath(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Values:
    """The stored values that the given ones neither replace nor contradict."""

    def displaces(rival: str) -> bool:
        value = given.get(rival)
        return value is not None and not (isinstance(value, str) and value == stored.get(rival))

    kept = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in stored.items()
        if name not in given and not any(map(displaces, DISPLACED_BY.get(name, ())))
    }
    for follower, leader in FOLLOWS.items():
        if leader in given and stored.get(follower) == stored.get(leader):
            kept.pop(follower, None)
    return kept


def inherited(given: Mapping[str, Any], stored: Mapping[str, Any], options_class: type) -> Values:
    """What a resumed run takes from the stored one, in place of today's defaults."""
    stored = upgraded(stored, options_class)
    fields = dataclasses.fields(options_class)
    left = {*COUNTS, *(f.name for f in fields if f.metadata.get("on_resume") == "ignore")}
    left |= {name for name in CODE if ":" in str(stored.get(name))}
    if given.get("eval_only"):  # A model tuned on a hold-out is then scored on the real set.
        left.add("holdout")
    values = {name: value for name, value in beneath(given, stored).items() if name not in left}
    backend = stored.get("kfac_backend")
    if stored and (
        select_arm(values | dict(given)) is not select_arm(stored)
        or given.get("kfac_backend", backend) != backend
    ):
        update = dataclasses.fields(OptimizerOptions) + dataclasses.fields(KFACOptions)
        return {n: v for n, v in values.items() if n == "optimizer" or n not in _names(update)}
    return values


def _names(fields: Any) -> set[str]:
    return {field.name for field in fields}


def compare_settings(saved: Values, current: Values, options: TrainingOptions) -> None:
    """Name each setting that changed, and refuse those that the saved state cannot follow."""
    policy = {f.name: f.metadata.get("on_resume") for f in dataclasses.fields(options)}
    if asks_for_curvature(saved, by_default=True) != options.uses_curvature:
        policy["kfac_update_freq"] = "refuse"
    # One change of the rate is named once, by the flag that sets it.
    by_base = "rate_scale" in options.implied and saved.get("base_lr") != options.base_lr
    policy |= dict.fromkeys(("rate_scale", "lr" if by_base else "base_lr"), "ignore")
    if options.eval_only:  # Scoring does not depend on how the model was trained.
        training = _names(dataclasses.fields(TrainingOptions)) - {"holdout", "split", "precision"}
        policy |= dict.fromkeys(training | set(COUNTS), "ignore")
    changes = {
        name: f"{COUNTS.get(name) or flag(name)} was {saved[name]!r} and is now {value!r}"
        for name, value in current.items()
        if name in saved and saved[name] != value and policy.get(name) != "ignore"
    }
    if refused := [text for name, text in changes.items() if policy.get(name) == "refuse"]:
        raise UsageError(
            f"{'; '.join(refused)}. Change it back, or start afresh in a new --log-dir"
        )
    for text in changes.values():
        console.warn(f"resuming with a changed setting: {text}")
