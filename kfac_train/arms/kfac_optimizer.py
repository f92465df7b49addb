"""`KFACOptimizer`. Its rate and decay mean what AdamW's do."""

from torch import nn
from torch.optim import Optimizer

from kfac_train.arms.arm import Arm
from kfac_train.arms.groups import parameter_groups
from kfac_train.arms.kfac_options import in_flag_terms
from kfac_train.arms.options import UpdateOptions
from kfac_train.optimizer import KFACOptimizer
from kfac_train.runtime.errors import UsageError


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    groups = parameter_groups(model, options)
    try:
        return KFACOptimizer(
            model,
            options.peak_rate,
            params=groups,
            betas=(float(options.momentum), float(options.beta2)),
            update_freq=options.kfac_update_freq or None,
            curvature=options.uses_curvature,
            max_rows=options.kfac_max_rows or None,
            max_factor_dim=options.kfac_max_factor_dim,
            skip_layers=options.kfac_skip_layers,
            compile=options.compile,
        )
    except ValueError as error:
        raise UsageError(in_flag_terms(str(error))) from None


ARM = Arm(
    name="kfac-optimizer",
    optimizer="kfac",
    uses_curvature=True,
    build=build,
    # All are searched but "imagenet", at three times AdamW's rate, and "text-fine-tuning", at its.
    # Matrices are left to AdamW only in fine-tuning, where the rates suit it.
    defaults={
        "cifar": {"base_lr": 0.042, "momentum": 0.81, "weight_decay": 0.039, "input_lr_scale": 3.0},
        "imagenet": {"base_lr": 3e-3, "momentum": 0.9, "weight_decay": 0.05},
        "image-fine-tuning": {
            "base_lr": 3.8e-3,
            "momentum": 0.9,
            "weight_decay": 0.01,
            "adam_for_few_rows": True,
        },
        "lm": {"base_lr": 0.034, "momentum": 0.87, "weight_decay": 0.0075, "input_lr_scale": 3.0},
        "text-fine-tuning": {
            "base_lr": 3e-4,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "adam_for_few_rows": True,
        },
    },
    search={
        "cifar": {"base_lr": (0.007, 0.25), "momentum": (0.3, 0.95), "weight_decay": (0.003, 0.5)},
        # AdamW's ranges. Derived ones would centre on our searched rate, which is a head start.
        "image-fine-tuning": {
            "base_lr": (3e-4, 0.03),
            "momentum": (0.5, 0.96),
            "weight_decay": (1e-3, 0.3),
        },
        "lm": {"base_lr": (0.007, 0.2), "momentum": (0.5, 0.97), "weight_decay": (0.002, 0.3)},
    },
    shards=True,
)
