"""SOAP (Vyas et al., arXiv 2409.11321), from the optional `pytorch_optimizer` package."""

from torch import nn
from torch.optim import Optimizer

from kfac_train.optimizers.arm import Arm
from kfac_train.optimizers.arms import adamw
from kfac_train.optimizers.groups import parameter_groups
from kfac_train.optimizers.options import UpdateOptions
from kfac_train.runtime.errors import UsageError


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    try:
        from pytorch_optimizer import SOAP
    except ImportError:
        raise UsageError(
            '--optimizer soap needs pytorch_optimizer: run `pip install ".[soap]"` in the '
            "kfac_train checkout"
        ) from None
    betas = float(options.momentum), float(options.beta2)
    return SOAP(parameter_groups(model, options), options.peak_rate, betas)


ARM = Arm(
    name="soap",
    place=60,
    optimizer="soap",
    build=build,
    defaults=adamw.ARM.defaults,
    search=adamw.ARM.search,
    compared_by_default=False,
)
