"""The `--kfac-*` flags, and the keywords that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from kfac_train.preconditioner import settings as engine
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import NON_NEGATIVE, POSITIVE, flag, option

# The recipes' rates go with these. `KFAC`'s own are more cautious, to suit a rate chosen for SGD.
RELATIVE_DAMPING = 0.3
FACTOR_DECAY = 0.5
FIXED_STEP_SIZE = 0.1
KFAC_OFF = {"kfac_update_freq": 0}
# The `--kfac-*` flags that `KFACOptimizer` reads.
_OPTIMIZER_FLAGS = (
    "kfac_update_freq",
    "kfac_full_rank",
    "kfac_skip_layers",
    "kfac_max_rows",
    "kfac_max_factor_dim",
)


@dataclass(kw_only=True)
class KFACOptions:
    """K-FAC

    KFACOptimizer (--optimizer kfac) reads only --kfac-update-freq, --kfac-full-rank,
    --kfac-max-rows, --kfac-max-factor-dim and --kfac-skip-layers. The others set the KFAC
    preconditioner. A layer's two factors are the matrices that describe its curvature.
    """

    kfac_update_freq: int | None = option(
        None,
        "steps between refreshes of the curvature, where 0 turns K-FAC off; KFACOptimizer chooses "
        f"it, and it is usually {engine.UPDATE_FREQ} with sgd and 0 with the other optimizers",
        NON_NEGATIVE,
    )
    kfac_factor_update_freq: int | None = option(
        None,
        "steps between factor updates; by default --kfac-update-freq",
        follows="kfac_update_freq",
    )
    kfac_damping: float | None = option(
        None,
        "an absolute damping, in place of the relative one",
        yields_to=("kfac_relative_damping",),
    )
    kfac_relative_damping: float | None = option(
        None,
        f"add this multiple of a factor's mean eigenvalue to it; by default {RELATIVE_DAMPING}",
        yields_to=("kfac_damping",),
    )
    kfac_factor_decay: float = option(FACTOR_DECAY, "decay of the factors' running averages")
    kfac_step_control: engine.StepControl | None = option(
        None,
        "what sets the step's length; by default fixed, or kl with --kfac-kl-clip",
        yields_to=("kfac_kl_clip",),
    )
    kfac_step_size: float | None = option(
        None,
        f"multiplies each layer's step; {engine.STEP_SIZES['graft']} under graft control, and "
        f"{FIXED_STEP_SIZE} under fixed control unless the recipe has a default",
        yields_to=("kfac_kl_clip",),
        goes_with="kfac_step_control",
    )
    kfac_kl_clip: float | None = option(
        None,
        "the bound of kl step control, on lr² times the dot product of the preconditioned and the "
        "raw gradient; giving it selects that control",
        goes_with="kfac_step_control",
    )
    kfac_method: engine.Method = option(
        "inverse", "invert the factors by Cholesky, or by eigendecomposition"
    )
    kfac_max_rows: int = option(
        engine.MAX_ROWS, "samples per layer in a factor update; 0 uses all", NON_NEGATIVE
    )
    kfac_max_factor_dim: int = option(
        engine.MAX_FACTOR_DIM,
        "the widest factor that is kept whole; a wider one is approximated",
        on_resume="refuse",
    )
    kfac_full_rank: bool = option(
        False, "give KFACOptimizer full-rank curvature, even if the batch is small and it is slow"
    )
    kfac_skip_layers: tuple[str, ...] = option(
        (),
        "layers to leave out, as regular expressions on layer and class names",
        on_resume="refuse",
    )
    kfac_strategy: engine.Strategy | None = option(
        None,
        "how processes trade memory for communication; by default comm-opt",
        on_resume="ignore",
        yields_to=("kfac_grad_worker_fraction",),
    )
    kfac_grad_worker_fraction: float | None = option(
        None,
        "share of processes that hold each decomposition; giving it selects hybrid-opt",
        on_resume="ignore",
        goes_with="kfac_strategy",
    )
    kfac_backend: Literal["native", "kfac-pytorch"] = option(
        "native", "our KFAC, or an installed kfac-pytorch", on_resume="refuse"
    )

    @property
    def uses_curvature(self) -> bool:
        return self.kfac_update_freq != 0

    def settle_period(self, *, on_by_default: bool) -> None:
        if self.kfac_update_freq is None:
            self.kfac_update_freq = engine.UPDATE_FREQ if on_by_default else 0


@dataclass(kw_only=True)
class KFACScheduleOptions:
    """schedules of the KFAC preconditioner"""

    kfac_damping_decay: tuple[float, ...] = option(
        (), "epochs at which the damping changes", NON_NEGATIVE
    )
    kfac_damping_alpha: float = option(
        0.5, "multiplies the damping at each of those epochs", POSITIVE
    )
    kfac_update_freq_decay: tuple[float, ...] = option(
        (), "epochs at which the steps between decompositions change", NON_NEGATIVE
    )
    kfac_update_freq_alpha: float = option(
        10.0, "multiplies those steps at each of those epochs", POSITIVE
    )
    kfac_factor_update_freq_decay: tuple[float, ...] = option(
        (),
        "epochs at which the steps between factor updates change; by default those of "
        "--kfac-update-freq-decay",
        NON_NEGATIVE,
    )
    kfac_factor_update_freq_alpha: float = option(
        10.0, "multiplies those steps at each of those epochs", POSITIVE
    )


def asks_for_curvature(values: Mapping[str, Any], *, by_default: bool) -> bool:
    period = values.get("kfac_update_freq")
    return by_default if period is None else period != 0


def takes_fixed_steps(options: KFACOptions) -> bool:
    return options.kfac_step_control in (None, "fixed") and options.kfac_kl_clip is None


def engine_keywords(options: KFACOptions) -> dict[str, Any]:
    """The `--kfac-*` flags that are `Settings` keywords, under their names there."""
    keywords = {f.name: getattr(options, f"kfac_{f.name}") for f in fields(engine.Settings)}
    if options.kfac_damping is None and options.kfac_relative_damping is None:
        keywords["relative_damping"] = RELATIVE_DAMPING
    if takes_fixed_steps(options) and options.kfac_step_size is None:
        keywords["step_size"] = FIXED_STEP_SIZE
    return keywords | {
        "update_freq": options.kfac_update_freq or engine.UPDATE_FREQ,
        "max_rows": options.kfac_max_rows or None,
    }


def implied_values(options: KFACOptions) -> dict[str, Any]:
    """What the engine will use for each of its flags."""
    settings = engine.Settings(**engine_keywords(options))
    names = [field.name for field in fields(settings)]
    if options.kfac_backend != "native":
        names = ["factor_update_freq", "strategy", "grad_worker_fraction"]
    return {f"kfac_{name}": getattr(settings, name) for name in names}


def flags_of_the_preconditioner_alone() -> dict[str, Any]:
    """Those that `--optimizer kfac` does not read, with their defaults."""
    every = [*fields(KFACOptions), *fields(KFACScheduleOptions)]
    return {field.name: field.default for field in every if field.name not in _OPTIMIZER_FLAGS}


def in_flag_terms(message: str) -> str:
    """An engine message, with its keywords spelled as flags."""
    names = "|".join([*(field.name for field in fields(engine.Settings)), "skip_layers"])
    return re.sub(rf"\b({names})\b", lambda match: flag(f"kfac_{match[1]}"), message)


def check_kfac_options(options: KFACOptions) -> None:
    try:
        engine.Settings(**engine_keywords(options))
    except ValueError as error:
        raise UsageError(in_flag_terms(str(error))) from None
    if options.kfac_backend == "native":
        return
    for name in ("relative_damping", "step_control", "step_size", "max_rows", "max_factor_dim"):
        if getattr(options, f"kfac_{name}") != getattr(KFACOptions, f"kfac_{name}"):
            raise UsageError(f"--kfac-backend kfac-pytorch has no {flag(f'kfac_{name}')}")
    if options.kfac_damping is None:
        raise UsageError("--kfac-backend kfac-pytorch needs --kfac-damping")
