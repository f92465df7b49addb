"""The settings of a run. Each class is a group in `--help`, titled by its docstring."""

import os
import re
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from kfac_train.preconditioner import settings as engine
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import FRACTION, NON_NEGATIVE, POSITIVE, check_options, flag, option

# The recipes' rates were searched with these, and stored runs that left the flags out rely on
# them. `KFAC`'s own defaults are more cautious, since they must suit a rate chosen for SGD.
RELATIVE_DAMPING = 0.3
FACTOR_DECAY = 0.5
FIXED_STEP_SIZE = 0.1


@dataclass(kw_only=True)
class LengthOptions:
    """length and batches"""

    epochs: float = option(1.0, "passes over the training data", POSITIVE)
    max_steps: int | None = option(
        None, "optimizer steps, in place of --epochs; the schedule spans them", POSITIVE
    )
    batch_size: int = option(128, "examples per process and forward pass", POSITIVE)
    val_batch_size: int | None = option(
        None, "the same in validation; by default --batch-size", POSITIVE, on_resume="ignore"
    )
    batches_per_allreduce: int = option(1, "batches accumulated for each step", POSITIVE)
    seed: int = option(0, "seeds weights, data order, augmentation and dropout")
    holdout: float = option(
        0.0, "validate on this share of the training data, which is then not trained on", FRACTION
    )


@dataclass(kw_only=True)
class OptimizerOptions:
    """optimizer and learning rate"""

    optimizer: Literal["sgd", "adamw", "muon"] = option(
        "sgd", "K-FAC is on by default with sgd alone", on_resume="refuse"
    )
    base_lr: float = option(
        0.1, "peak rate, multiplied by processes and accumulated batches", NON_NEGATIVE
    )
    momentum: float = option(0.9, "momentum, or AdamW's first beta", FRACTION)
    nesterov: bool = option(True, "Nesterov's form of momentum, for sgd and muon")
    beta2: float = option(0.99, "AdamW's second beta, also in Muon's companion", FRACTION)
    weight_decay: float = option(5e-4, "L2 for sgd; decoupled for adamw and muon", NON_NEGATIVE)
    decay_all: bool = option(False, "decay biases and norm scales too", on_resume="refuse")
    muon_companion_lr: float = option(
        3e-3, "AdamW's rate for embeddings, head and vectors under muon", NON_NEGATIVE
    )
    clip_grad_norm: float = option(0.0, "clip the raw gradient's norm; 0 is off", NON_NEGATIVE)
    lr_schedule: Literal["linear", "cosine", "step"] | None = option(
        None, "decay after the warm-up; by default linear, or step with --lr-decay"
    )
    lr_decay: tuple[float, ...] = option((), "epochs at which the rate steps down", NON_NEGATIVE)
    lr_alpha: float = option(0.1, "the rate's factor at each of them", POSITIVE)
    warmup_fraction: float = option(0.1, "share of the run spent warming up", FRACTION)
    warmup_epochs: float | None = option(None, "in place of --warmup-fraction", NON_NEGATIVE)


@dataclass(kw_only=True)
class KFACOptions:
    """K-FAC"""

    kfac_update_freq: int | None = option(
        None,
        "steps between decompositions; 0 turns K-FAC off; "
        f"by default {engine.UPDATE_FREQ} with sgd (5 for lm's transformer) and 0 otherwise",
        NON_NEGATIVE,
    )
    kfac_factor_update_freq: int | None = option(
        None, "steps between factor updates; by default --kfac-update-freq"
    )
    kfac_damping: float | None = option(None, "absolute damping, in place of the relative one")
    kfac_relative_damping: float | None = option(
        None,
        f"damping in mean eigenvalues of each factor; by default {RELATIVE_DAMPING}",
    )
    kfac_factor_decay: float = option(FACTOR_DECAY, "weight of the past in the factors")
    kfac_step_control: engine.StepControl | None = option(
        None, "what sets the step's length; by default fixed, or kl with --kfac-kl-clip"
    )
    kfac_step_size: float | None = option(
        None, f"length under fixed ({FIXED_STEP_SIZE}) or graft ({engine.STEP_SIZES['graft']})"
    )
    kfac_kl_clip: float | None = option(None, "bound on the sum of lr² v·g; selects kl")
    kfac_method: engine.Method = option("inverse", "Cholesky or eigendecomposition")
    kfac_max_rows: int = option(
        engine.MAX_ROWS, "rows sampled per layer for a factor update; 0 uses all", NON_NEGATIVE
    )
    kfac_max_factor_dim: int = option(
        engine.MAX_FACTOR_DIM, "a wider factor is blocked or diagonal", on_resume="refuse"
    )
    kfac_skip_layers: tuple[str, ...] = option(
        (), "regular expressions on layer and class names", on_resume="refuse"
    )
    kfac_strategy: engine.Strategy | None = option(
        None, "how ranks share the work; by default comm-opt", on_resume="ignore"
    )
    kfac_grad_worker_fraction: float | None = option(
        None, "share of ranks that hold each decomposition; selects hybrid-opt", on_resume="ignore"
    )
    kfac_backend: Literal["native", "kfac-pytorch"] = option(
        "native", "our engine, or an installed kfac-pytorch", on_resume="refuse"
    )


@dataclass(kw_only=True)
class KFACScheduleOptions:
    """K-FAC schedules"""

    kfac_damping_decay: tuple[float, ...] = option(
        (), "epochs at which the damping changes", NON_NEGATIVE
    )
    kfac_damping_alpha: float = option(0.5, "the damping's factor at each", POSITIVE)
    kfac_update_freq_decay: tuple[float, ...] = option(
        (), "epochs at which the steps between decompositions change", NON_NEGATIVE
    )
    kfac_update_freq_alpha: float = option(10.0, "their factor at each", POSITIVE)
    kfac_factor_update_freq_decay: tuple[float, ...] = option(
        (), "the same for factor updates; by default they follow the above", NON_NEGATIVE
    )
    kfac_factor_update_freq_alpha: float = option(10.0, "their factor at each", POSITIVE)


@dataclass(kw_only=True)
class MachineOptions:
    """device and processes"""

    device: str = option("auto", "auto, cpu, cuda or cuda:N", on_resume="ignore")
    precision: Literal["fp32", "bf16", "fp16"] = option("fp32", "autocast type of the forward pass")
    compile: bool = option(False, "run the model through torch.compile", on_resume="ignore")
    dist_backend: Literal["gloo", "nccl", "mpi"] | None = option(
        None, "by default nccl on CUDA and gloo elsewhere", on_resume="ignore"
    )
    dist_timeout: float = option(
        600.0, "seconds to wait for another rank", POSITIVE, on_resume="ignore"
    )


_output_option = partial(option, on_resume="ignore")


@dataclass(kw_only=True)
class OutputOptions:
    """logs and checkpoints"""

    log_dir: str | None = _output_option(
        None, "the run's folder, which resumes if it has a checkpoint; by default new, under runs/"
    )
    resume: str | None = _output_option(None, "start from this checkpoint file")
    eval_only: bool = _output_option(False, "score a checkpoint and train nothing")
    checkpoint_freq: int = _output_option(1, "epochs between checkpoints; 0 is off", NON_NEGATIVE)
    checkpoint_steps: int = _output_option(0, "steps between checkpoints; 0 is off", NON_NEGATIVE)
    keep_checkpoints: int = _output_option(3, "newest checkpoints kept, beside the best", POSITIVE)
    val_freq: int = _output_option(1, "epochs between validations; 0 is off", NON_NEGATIVE)
    val_steps: int = _output_option(0, "steps between validations; 0 is off", NON_NEGATIVE)
    log_steps: int = _output_option(10, "steps between records of training metrics", POSITIVE)
    diagnostics_steps: int = _output_option(
        200, "steps between K-FAC diagnostics in TensorBoard; 0 is off", NON_NEGATIVE
    )
    quiet: bool = _output_option(False, "print only warnings and errors")


@dataclass(kw_only=True)
class TrainingOptions(
    OutputOptions, MachineOptions, KFACScheduleOptions, KFACOptions, OptimizerOptions, LengthOptions
):
    def __post_init__(self) -> None:
        self.log_dir = self.log_dir and os.fspath(self.log_dir)
        self.resume = self.resume and os.fspath(self.resume)
        check_options(self)
        if self.kfac_update_freq is None:
            self.kfac_update_freq = engine.UPDATE_FREQ if self.optimizer == "sgd" else 0
        if self.lr_schedule is None:
            self.lr_schedule = "step" if self.lr_decay else "linear"
        if self.lr_decay and self.lr_schedule != "step":
            raise UsageError(f"--lr-decay has no effect with --lr-schedule {self.lr_schedule}")
        check_kfac_options(self)

    @property
    def arm(self) -> str:
        """Whose tuned defaults apply: "kfac" is K-FAC under SGD."""
        return "kfac" if self.optimizer == "sgd" and self.kfac_update_freq else self.optimizer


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
