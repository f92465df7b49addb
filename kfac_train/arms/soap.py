"""SOAP (Vyas et al., arXiv 2409.11321), from the optional `pytorch_optimizer` package."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from kfac_train.arms import adamw
from kfac_train.arms.arm import Arm, Ranges, TaskKind
from kfac_train.arms.groups import parameter_groups
from kfac_train.arms.options import UpdateOptions
from kfac_train.preconditioner.settings import rising_period
from kfac_train.runtime.errors import UsageError

AUTHORS_BETAS = {"momentum": 0.95, "beta2": 0.95}
BETA_RANGES = {"momentum": (0.5, 0.995), "beta2": (0.75, 0.99)}


def _soap_class() -> Any:
    try:
        from pytorch_optimizer import SOAP
    except ImportError:
        raise UsageError("SOAP is not installed: run `pip install pytorch_optimizer`") from None
    return SOAP


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    betas = float(options.momentum), float(options.beta2)
    optimizer = _soap_class()(parameter_groups(model, options), betas=betas)
    optimizer.register_step_pre_hook(_start_densely)
    return optimizer


def _start_densely(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Refresh often at first, as KFAC does. At its fixed period, SOAP lags in a short run."""
    period = rising_period(optimizer.param_groups[0].get("step", 0))
    for state in optimizer.state.values():
        state["precondition_frequency"] = period


class _SOAPArm(Arm):
    def check_installed(self) -> None:
        _soap_class()

    def search_ranges(self, kind: TaskKind, options: UpdateOptions) -> Ranges:
        return {**super().search_ranges(kind, options), **BETA_RANGES}


ARM = _SOAPArm(
    name="soap",
    title="SOAP",
    own_defaults={"lr": 3e-3, "weight_decay": 5e-4, **AUTHORS_BETAS},
    optimizer="soap",
    build=build,
    defaults={kind: {**table, **AUTHORS_BETAS} for kind, table in adamw.ARM.defaults.items()},
    search={**adamw.ARM.search, "lm": {**adamw.ARM.search["lm"], "lr": (0.003, 0.08)}},
    compared_by_default=False,
)
