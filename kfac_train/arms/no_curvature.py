"""`KFACOptimizer` with nothing whitened, which shows what its curvature is worth.

Without curvature it cannot size its own steps, so it has rates and a search like any other rival.
"""

from kfac_train.arms import adamw, kfac_optimizer
from kfac_train.arms.arm import Arm

ARM = Arm(
    name="no-curvature",
    title="KFACOptimizer without curvature",
    optimizer="kfac",
    build=kfac_optimizer.build,
    # The rate for "imagenet" is three times AdamW's, and those for tuning text are AdamW's own.
    defaults={
        "cifar": {"lr": 0.042, "momentum": 0.81, "weight_decay": 0.039, "input_lr_scale": 3.0},
        "imagenet": {"lr": 3e-3, "momentum": 0.9, "weight_decay": 0.05},
        "image-fine-tuning": {"lr": 3.8e-3, "momentum": 0.9, "weight_decay": 0.01},
        "lm": {"lr": 0.034, "momentum": 0.87, "weight_decay": 0.0075, "input_lr_scale": 3.0},
        "text-fine-tuning": adamw.ARM.defaults["text-fine-tuning"],
        "preference-tuning": adamw.ARM.defaults["preference-tuning"],
    },
    search={
        "cifar": {"lr": (0.007, 0.25), "momentum": (0.3, 0.95), "weight_decay": (0.003, 0.5)},
        "lm": {"lr": (0.007, 0.2), "momentum": (0.5, 0.97), "weight_decay": (0.002, 0.3)},
        "text-fine-tuning": adamw.ARM.search["text-fine-tuning"],
    },
    shards=True,
    compared_by_default=False,
)
