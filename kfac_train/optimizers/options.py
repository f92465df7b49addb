"""The flags from which an optimizer is built."""

from dataclasses import dataclass
from typing import Literal

from kfac_train.optimizers.kfac_options import KFACOptions, KFACScheduleOptions
from kfac_train.runtime.options import FRACTION, NON_NEGATIVE, POSITIVE, option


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
class UpdateOptions(KFACScheduleOptions, KFACOptions, OptimizerOptions):
    """All that an arm's builder may read."""
