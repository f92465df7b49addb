"""`KFACOptimizer`. It sizes its own steps and chooses its decay, so it has no default rates."""

from typing import get_args

from torch import nn
from torch.optim import Optimizer

from kfac_train.arms.arm import Arm, TaskKind
from kfac_train.arms.groups import parameter_groups
from kfac_train.arms.kfac_options import in_flag_terms
from kfac_train.arms.options import UpdateOptions
from kfac_train.optimizer import KFACOptimizer
from kfac_train.optimizer.schedule import HOLD_SHARE, WARMUP_SHARE
from kfac_train.runtime.errors import UsageError

# The shape that `total_steps` gives, which the automatic step is sized for.
OWN_SCHEDULE = {
    "warmup_fraction": WARMUP_SHARE,
    "lr_schedule": "wsd",
    "cooldown_fraction": 1 - HOLD_SHARE,
}


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    groups = parameter_groups(model, options)
    try:
        return KFACOptimizer(
            model,
            options.lr,
            weight_decay=options.weight_decay,
            step_scale=options.step_scale,
            params=groups,
            betas=(float(options.momentum), float(options.beta2)),
            update_freq=options.kfac_update_freq or None,
            full_rank=options.kfac_full_rank,
            curvature=options.uses_curvature,
            max_rows=options.kfac_max_rows or None,
            max_factor_dim=options.kfac_max_factor_dim,
            skip_layers=options.kfac_skip_layers,
        )
    except ValueError as error:
        raise UsageError(in_flag_terms(str(error))) from None


ARM = Arm(
    name="kfac-optimizer",
    title="KFACOptimizer",
    optimizer="kfac",
    uses_curvature=True,
    build=build,
    own_defaults={"lr": None, "weight_decay": None, "momentum": 0.8},
    defaults=dict.fromkeys(get_args(TaskKind), OWN_SCHEDULE),
    shards=True,
)
