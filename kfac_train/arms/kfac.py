"""SGD with the `KFAC` preconditioner: the image recipes' default."""

from kfac_train.arms import sgd
from kfac_train.arms.arm import Arm, Ranges, TaskKind
from kfac_train.arms.kfac_options import takes_fixed_steps
from kfac_train.arms.options import UpdateOptions
from kfac_train.preconditioner.settings import KL_CLIP


class _KFACArm(Arm):
    def search_ranges(self, kind: TaskKind, options: UpdateOptions) -> Ranges:
        if takes_fixed_steps(options):
            return super().search_ranges(kind, options)
        # Other step controls keep the gradient's scale, and have settings of their own.
        clip = options.kfac_kl_clip or (KL_CLIP if options.kfac_step_control == "kl" else None)
        centres = {"kfac_kl_clip": clip, "kfac_damping": options.kfac_damping}
        own = {name: (value / 30, value * 30) for name, value in centres.items() if value}
        return {**sgd.ARM.search_ranges(kind, options), **own}


ARM = _KFACArm(
    name="kfac",
    title="SGD with the KFAC preconditioner",
    optimizer="sgd",
    uses_curvature=True,
    build=sgd.build,
    own_defaults=sgd.ARM.own_defaults,
    reads=sgd.ARM.reads,
    defaults={
        "cifar": {"lr": 0.2, "momentum": 0.86, "weight_decay": 7.6e-4, "kfac_step_size": 0.16},
        "cifar-small": {"lr": 0.41},
        "imagenet": {"lr": 0.05, "momentum": 0.8, "weight_decay": 5e-4, "kfac_step_size": 0.1},
        "image-fine-tuning": {
            "lr": 0.4,
            "momentum": 0.8,
            "weight_decay": 1e-4,
            "kfac_step_size": 0.12,
        },
        "lm": {"lr": 0.92, "momentum": 0.88, "weight_decay": 5.3e-5, "kfac_step_size": 0.036},
        "lm-transformer": {
            # Blocks as wide as the model train it as well as whole factors, for half the work.
            "kfac_max_factor_dim": lambda chosen: max(chosen.get("width", 0), 128),
            # Its curvature goes stale within ten steps, which makes it touchy about the rate.
            "kfac_update_freq": 5,
        },
        "text-fine-tuning": {
            "lr": 7e-4,
            "momentum": 0.8,
            "weight_decay": 0.0,
            "kfac_step_size": 0.1,
        },
        "preference-tuning": {"lr": 3e-5},
    },
    search={
        "cifar": {
            "lr": (0.06, 2),
            "momentum": (0.3, 0.93),
            "weight_decay": (2e-4, 2e-2),
            "kfac_step_size": (0.04, 0.6),
        },
        "lm": {
            "lr": (0.15, 4),
            "momentum": (0.4, 0.94),
            "weight_decay": (1e-5, 3e-3),
            "kfac_step_size": (0.008, 0.15),
        },
        "text-fine-tuning": {**sgd.ARM.search["text-fine-tuning"], "lr": (3e-5, 0.1)},
    },
    decay_range=sgd.ARM.decay_range,
)
