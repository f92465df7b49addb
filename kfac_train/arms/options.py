"""The flags from which an optimizer is built."""

from dataclasses import dataclass
from typing import Literal

from kfac_train.arms.kfac_options import KFACOptions, KFACScheduleOptions
from kfac_train.settings.options import FRACTION, NON_NEGATIVE, POSITIVE, option


@dataclass(kw_only=True)
class OptimizerOptions:
    """optimizer and learning rate"""

    optimizer: str = option("sgd", "a name, or package.module:factory", on_resume="refuse")
    lr: float | None = option(
        None,
        "the peak learning rate; without it, KFACOptimizer sizes its own steps",
        NON_NEGATIVE,
        yields_to=("base_lr",),
    )
    base_lr: float | None = option(
        None,
        "in place of --lr: a rate to multiply by processes and accumulated batches",
        NON_NEGATIVE,
        yields_to=("lr",),
    )
    step_scale: float = option(
        1.0, "multiplies the step that KFACOptimizer takes, which needs no --lr", POSITIVE
    )
    input_lr_scale: float = option(
        1.0,
        "multiplies the rate of untied embeddings and of a first convolution",
        POSITIVE,
        on_resume="refuse",
    )
    momentum: float = option(0.9, "momentum, or the first beta", FRACTION)
    nesterov: bool = option(True, "Nesterov's form of momentum, for sgd and muon")
    beta2: float = option(0.99, "Adam's second beta, in every optimizer that has one", FRACTION)
    weight_decay: float | None = option(
        None,
        "an L2 penalty for sgd, and decoupled for the others; without it, KFACOptimizer chooses it",
        NON_NEGATIVE,
    )
    decay_all: bool = option(False, "decay biases and norm scales too", on_resume="refuse")
    muon_companion_lr: float = option(
        3e-3, "AdamW's rate for the first and last layers and vectors under muon", NON_NEGATIVE
    )
    muon_input_layers: bool = option(
        False,
        "let Muon, and not AdamW, update the first convolution and position embeddings",
        on_resume="refuse",
    )
    clip_grad_norm: float = option(0.0, "clip the raw gradient's norm; 0 is off", NON_NEGATIVE)
    ema_decay: float = option(
        0.0, "score and save a running average of the weights; 0 is off", FRACTION
    )
    lr_schedule: Literal["linear", "cosine", "step", "wsd"] | None = option(
        None,
        "how the rate falls after the warm-up, where wsd holds it steady until a final cooldown; "
        "step with --lr-decay, and otherwise linear unless the optimizer has a default",
        yields_to=("lr_decay",),
    )
    lr_decay: tuple[float, ...] = option(
        (), "epochs at which the rate steps down", NON_NEGATIVE, goes_with="lr_schedule"
    )
    lr_alpha: float = option(0.1, "multiplies the rate at each epoch of --lr-decay", POSITIVE)
    cooldown_fraction: float = option(
        0.2, "last share of the run, over which wsd's steady rate falls to zero", FRACTION
    )
    warmup_fraction: float = option(0.1, "share of the run spent warming up", FRACTION)
    warmup_epochs: float | None = option(
        None,
        "epochs spent warming up, in place of --warmup-fraction",
        NON_NEGATIVE,
        yields_to=("warmup_fraction",),
    )

    @property
    def rate_scale(self) -> int:
        """What `--base-lr` was multiplied by to give `lr`, or 1 for a rate given as it is."""
        return round(self.lr / self.base_lr) if self.lr and self.base_lr else 1


@dataclass(kw_only=True)
class SpeedOptions:
    """precision and compilation"""

    precision: Literal["fp32", "bf16", "fp16"] = option("fp32", "the forward pass's autocast type")
    tf32: bool = option(True, "let CUDA multiply float32 matrices in TensorFloat-32")
    compile: bool = option(
        False,
        "apply torch.compile to the model, and to the update of KFAC or Muon",
        on_resume="ignore",
    )
    cuda_graphs: bool = option(
        False,
        "compile, and replay the model as CUDA graphs, which helps small nets",
        on_resume="ignore",
    )


@dataclass(kw_only=True)
class UpdateOptions(SpeedOptions, KFACScheduleOptions, KFACOptions, OptimizerOptions):
    """All that an arm's builder may read."""

    @property
    def has_preconditioner(self) -> bool:
        """Whether `KFAC` stands before the optimizer."""
        return self.uses_curvature and self.optimizer != "kfac"
