"""The settings of a run. Each class is a group in `--help`, titled by its docstring."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Literal

from kfac_train.optimizers.kfac_options import check_kfac_options
from kfac_train.optimizers.options import UpdateOptions
from kfac_train.preconditioner import settings as engine
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import FRACTION, NON_NEGATIVE, POSITIVE, check_options, option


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
    split: Literal["content", "shuffled"] = option(
        "content",
        "what decides an example's side of a hold-out: the example alone, or its position",
        released="shuffled",
    )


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
class TrainingOptions(OutputOptions, MachineOptions, UpdateOptions, LengthOptions):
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
