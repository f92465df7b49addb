"""A stored run's settings: what a resumed run takes from them, and what may change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kfac_train.arms.kfac_options import KFACOptions, asks_for_curvature
from kfac_train.arms.options import OptimizerOptions
from kfac_train.arms.registry import select_arm
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.merge import Values, as_declared
from kfac_train.settings.options import flag, names_of, option_types
from kfac_train.training.checkpoints.migrations import migrate_settings
from kfac_train.training.options import TrainingOptions

# These are saved and compared with the settings, though no flag sets them.
COUNTS = {"world_size": "the number of processes", "examples": "the number of training examples"}
_NOT_SETTINGS = (*COUNTS, "format_version")
# These may name code to import, which a checkpoint never gets to choose.
_CODE = ("model", "criterion", "optimizer")


def _used(stored: Mapping[str, Any], options_class: type) -> Values:
    """Leave out each null that stands for "had no effect", and is not a value of its setting."""
    required = {name for name, kind in option_types(options_class).items() if not kind.optional}
    used = {name: v for name, v in stored.items() if not (v is None and name in required)}
    return as_declared(options_class, used)


def inherited(given: Mapping[str, Any], stored: Mapping[str, Any], options_class: type) -> Values:
    """The layer that a resumed run takes from the stored one, in place of today's defaults."""
    if not stored:
        return {}
    stored = _used(stored, options_class)
    left = {*_NOT_SETTINGS, *names_of(options_class, on_resume="ignore")}
    left |= {name for name in _CODE if ":" in str(stored.get(name))}
    if given.get("eval_only"):  # A model tuned on a hold-out is then scored on the real set.
        left.add("holdout")
    values = {name: value for name, value in stored.items() if name not in left}
    backend = stored.get("kfac_backend")
    other_backend = backend is not None and given.get("kfac_backend", backend) != backend
    if other_backend or select_arm(values | dict(given)) is not select_arm(stored):
        # One optimizer's settings would be wrong for another, or refused by it.
        its_own = (names_of(OptimizerOptions) | names_of(KFACOptions)) - {"optimizer"}
        return {name: value for name, value in values.items() if name not in its_own}
    return values


def is_a_runs_config(content: Mapping[str, Any]) -> bool:
    return "world_size" in content


def for_a_new_run(config: Mapping[str, Any], options_class: type) -> Values:
    """From a run's config.json, the settings that start another run like it."""
    config = migrate_settings(config)
    left = {"log_dir", "resume", "eval_only", *_NOT_SETTINGS, *names_of(options_class, hidden=True)}
    if ":" in str(config.get("criterion")):  # Its options are in `criterion_option` too.
        left |= config.keys() - names_of(options_class)
    return {name: value for name, value in config.items() if name not in left}


def compare_settings(saved: Values, current: Values, options: TrainingOptions) -> None:
    """Name each setting that changed, and refuse those that the saved state cannot follow."""
    saved, current = _used(saved, type(options)), _used(current, type(options))
    policy = {f.name: f.metadata.get("on_resume") for f in dataclasses.fields(options)}
    # A change of the rate is named once, by the flag that made it.
    saved["base_lr"] = saved["base_lr"] or saved["lr"]
    policy["base_lr" if options.base_lr in (None, saved["base_lr"]) else "lr"] = "ignore"
    if options.eval_only:  # Scoring does not depend on how the model was trained.
        training = names_of(TrainingOptions) - {"holdout", "split", "precision"}
        policy |= dict.fromkeys(training | set(COUNTS), "ignore")
    elif asks_for_curvature(saved, by_default=True) != options.uses_curvature:
        policy["kfac_update_freq"] = "refuse"
    if options.holdout:  # Another hold-out would score examples that the run has trained on.
        policy["holdout"] = "refuse"
    changes = {
        name: f"{COUNTS.get(name) or flag(name)} was {_shown(saved[name])} and is now {_shown(now)}"
        for name, now in current.items()
        if name in saved and saved[name] != now and policy.get(name) != "ignore"
    }
    if refused := [text for name, text in changes.items() if policy.get(name) == "refuse"]:
        raise UsageError(
            f"{'; '.join(refused)}. Change it back, or start afresh in a new --log-dir"
        )
    for text in changes.values():
        console.warn(f"resuming with a changed setting: {text}")


def _shown(value: Any) -> str:
    return "unset" if value is None else repr(list(value) if isinstance(value, tuple) else value)
