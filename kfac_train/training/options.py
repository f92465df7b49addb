"""The settings of a run. Each class is a group in `--help`, titled by its docstring."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from kfac_train.arms.arm import OPTIONAL_SETTINGS, Arm
from kfac_train.arms.factory import NamedFactory
from kfac_train.arms.kfac_options import (
    KFACOptions,
    KFACScheduleOptions,
    check_kfac_options,
    flags_of_the_preconditioner_alone,
    implied_values,
)
from kfac_train.arms.options import UpdateOptions
from kfac_train.arms.registry import ARMS, OPTIMIZERS, select_arm
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    check_options,
    flag,
    names_of,
    option,
)


@dataclass(kw_only=True)
class LengthOptions:
    """length and batches"""

    # This many ranks share each batch. A recipe that can split its model makes it a setting.
    tensor_parallel = 1

    epochs: float = option(1.0, "passes over the training data", POSITIVE)
    max_steps: int | None = option(
        None,
        "optimizer steps, in place of --epochs; the schedule spans them",
        POSITIVE,
        yields_to=("epochs",),
    )
    batch_size: int = option(128, "examples per process and forward pass", POSITIVE)
    val_batch_size: int | None = option(
        None,
        "the batch size in validation; by default --batch-size",
        POSITIVE,
        on_resume="ignore",
        follows="batch_size",
    )
    batches_per_allreduce: int = option(1, "batches accumulated for each step", POSITIVE)
    seed: int = option(0, "seeds weights, data order, augmentation and dropout")
    holdout: float = option(
        0.0, "validate on this share of the training data, which is then not trained on", FRACTION
    )
    split: Literal["content", "shuffled"] = option(
        "content",
        "hold out examples by a hash of their content, or by their position in a fixed shuffle",
        on_resume="refuse",
    )
    split_version: int = option(
        2, "the rules that choose files and splits; a stored run keeps its own", hidden=True
    )


@dataclass(kw_only=True)
class MachineOptions:
    """device and processes"""

    device: str = option("auto", "auto, cpu, cuda or cuda:N", on_resume="ignore")
    parallel: Literal["ddp", "fsdp"] = option(
        "ddp",
        "ddp keeps a whole model in each process, and fsdp shards it with FSDP2",
    )
    meta_init: bool = option(
        False, "under fsdp, build the model without weights, and draw them a block at a time"
    )
    activation_checkpointing: bool = option(
        False, "save memory by running each block again in the backward pass"
    )
    dist_backend: Literal["gloo", "nccl", "mpi"] | None = option(
        None,
        "torch.distributed's backend; by default nccl on CUDA and gloo elsewhere",
        on_resume="ignore",
    )
    dist_timeout: float = option(
        600.0, "seconds to wait for another process", POSITIVE, on_resume="ignore"
    )


_output_option = partial(option, on_resume="ignore")


@dataclass(kw_only=True)
class OutputOptions:
    """logs and checkpoints"""

    log_dir: str | None = _output_option(
        None,
        "the run's folder, by default a new one in runs/; if it has a checkpoint, the run resumes",
    )
    resume: str | None = _output_option(None, "start from this checkpoint file", once=True)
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
    wandb: str | None = _output_option(None, "also log to this Weights & Biases project")
    quiet: bool = _output_option(False, "print only warnings and errors")


@dataclass(kw_only=True)
class TrainingOptions(OutputOptions, MachineOptions, UpdateOptions, LengthOptions):
    """Every setting, checked, with the unset ones worked out from the others."""

    optimizer: str = option(
        "sgd",
        f"{', '.join(OPTIMIZERS)} or package.module:factory. kfac is KFACOptimizer, and sgd "
        "has the KFAC preconditioner before it unless --kfac-update-freq is 0",
        on_resume="refuse",
    )

    def __post_init__(self) -> None:
        self.log_dir = self.log_dir and os.fspath(self.log_dir)
        self.resume = self.resume and os.fspath(self.resume)
        if callable(self.optimizer):
            self.optimizer = NamedFactory.of(self.optimizer)
        check_options(self)
        self.compile |= self.cuda_graphs
        if self.cuda_graphs and self.batches_per_allreduce > 1:
            raise UsageError("--cuda-graphs cannot accumulate: drop --batches-per-allreduce")
        self._imply(val_batch_size=self.batch_size)
        self._resolve_kfac()
        self._resolve_parallel()
        self._resolve_rate()

    @property
    def arm(self) -> Arm:
        return select_arm(vars(self))

    @property
    def sharded(self) -> bool:
        return self.parallel == "fsdp" or self.tensor_parallel > 1

    @property
    def batches_per_step(self) -> int:
        return distributed.planned_world_size() // self.tensor_parallel * self.batches_per_allreduce

    @property
    def optimizer_title(self) -> str:
        """The optimizer's name in full, since the word "kfac" selects two different ones."""
        arm = ARMS["sgd"] if self.optimizer == "sgd" else self.arm
        title = self.optimizer if ":" in self.optimizer else arm.title
        if not self.has_preconditioner:
            return title
        native = self.kfac_backend == "native"
        return f"{title} with " + ("the KFAC" if native else "kfac-pytorch's") + " preconditioner"

    @property
    def unused(self) -> set[str]:
        """The settings that have no effect, given the others. They are recorded as null."""
        kfac = (names_of(KFACOptions) | names_of(KFACScheduleOptions)) - {"kfac_update_freq"}
        unused = set(OPTIONAL_SETTINGS) - set(self.arm.reads)
        if self.optimizer == "kfac":
            unused |= flags_of_the_preconditioner_alone().keys()
        elif not self.has_preconditioner:
            unused |= kfac
        elif self.kfac_backend != "native":
            unused |= {"kfac_max_rows", "kfac_max_factor_dim"}
        applies = {
            "epochs": self.max_steps is None,
            "warmup_fraction": self.warmup_epochs is None,
            "lr_alpha": self.lr_decay,
            "cooldown_fraction": self.lr_schedule == "wsd",
            "decay_all": ":" not in self.optimizer,
            "muon_input_layers": self.optimizer == "muon",
            "step_scale": self.optimizer == "kfac",
            "kfac_full_rank": self.optimizer == "kfac",
            "kfac_damping_alpha": self.kfac_damping_decay,
            "kfac_update_freq_alpha": self.kfac_update_freq_decay,
            "kfac_factor_update_freq_alpha": self.kfac_factor_update_freq_decay,
        }
        return unused | {name for name, condition in applies.items() if not condition}

    def _imply(self, **values: Any) -> None:
        for name, value in values.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def _resolve_kfac(self) -> None:
        if self.optimizer == "kfac":
            for name, default in flags_of_the_preconditioner_alone().items():
                if getattr(self, name) not in (default, []):
                    raise UsageError(
                        f"--optimizer kfac has no {flag(name)}: drop it, or give --optimizer sgd "
                        "for SGD with the KFAC preconditioner"
                    )
        else:
            self.settle_period(on_by_default=self.arm.uses_curvature)
        check_kfac_options(self)
        if self.has_preconditioner:
            self._imply(**implied_values(self))

    def _resolve_parallel(self) -> None:
        if self.eval_only and distributed.planned_world_size() == 1:
            self.parallel, self.meta_init, self.tensor_parallel = "ddp", False, 1
        if self.tensor_parallel > 1:
            self._check_tensor_parallel()
        if self.meta_init and not self.sharded:
            raise UsageError("--meta-init needs --parallel fsdp")
        if self.sharded and (self.has_preconditioner or not self.arm.shards):
            raise UsageError(
                "--parallel fsdp works with --optimizer kfac, adamw or muon, or a factory that "
                "takes sharded weights, and with no KFAC before the optimizer"
            )
        if self.sharded and self.cuda_graphs:
            raise UsageError("--cuda-graphs needs --parallel ddp")

    def _check_tensor_parallel(self) -> None:
        name, ranks = f"--tensor-parallel {self.tensor_parallel}", distributed.planned_world_size()
        if ranks % self.tensor_parallel:
            raise UsageError(
                f"{name} needs a multiple of that many processes, not {ranks}: launch them with "
                "torchrun, or give --tensor-parallel 1"
            )
        if self.has_preconditioner or not self.arm.shards or self.optimizer == "muon":
            raise UsageError(
                f"{name} works with --optimizer kfac or adamw, or a factory that takes sharded "
                "weights, and with no KFAC before the optimizer"
            )
        if self.precision == "fp16" or self.cuda_graphs:
            raise UsageError(f"{name} supports neither --precision fp16 nor --cuda-graphs")

    def _resolve_rate(self) -> None:
        # A stored run has both, and keeps its `lr` whatever the number of processes is now.
        if self.lr is None and self.base_lr is not None:
            self.lr = self.base_lr * self.batches_per_step
        self._imply(**self.arm.own_defaults)
        if self.step_scale != 1 and self.optimizer != "kfac":
            raise UsageError(
                f"--step-scale has no effect with --optimizer {self.optimizer}: change --lr, or "
                "give --optimizer kfac"
            )
        if self.lr is None and self.input_lr_scale != 1:
            raise UsageError("--input-lr-scale multiplies a rate, so give --lr too")
        if self.lr_schedule is None:
            self.lr_schedule = "step" if self.lr_decay else "linear"
        if self.lr_decay and self.lr_schedule != "step":
            raise UsageError(f"--lr-decay has no effect with --lr-schedule {self.lr_schedule}")


def check_one_rate(given: Mapping[str, Any]) -> None:
    if given.get("lr") is not None and given.get("base_lr") is not None:
        raise UsageError("give --lr or --base-lr, not both")
