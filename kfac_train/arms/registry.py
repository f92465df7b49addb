"""Every arm in `arms`, by name, and the one that a run's flags select."""

from collections.abc import Mapping
from typing import Any

from kfac_train.arms import adamw, factory, kfac, kfac_optimizer, muon, no_curvature, sgd, soap
from kfac_train.arms.arm import Arm
from kfac_train.arms.kfac_options import asks_for_curvature
from kfac_train.runtime.errors import UsageError

_MODULES = (kfac, kfac_optimizer, sgd, adamw, muon, no_curvature, soap)
ARMS: dict[str, Arm] = {module.ARM.name: module.ARM for module in _MODULES}
OPTIMIZERS = list(dict.fromkeys(arm.optimizer for arm in ARMS.values()))


def select_arm(values: Mapping[str, Any]) -> Arm:
    """Where two arms share an optimizer, one of them has K-FAC turned off."""
    name = values.get("optimizer", "sgd")
    if factory.is_factory(name):
        return factory.ARM
    candidates = [arm for arm in ARMS.values() if arm.optimizer == name]
    if not candidates:
        raise UsageError(
            f"--optimizer must be one of {', '.join(OPTIMIZERS)}, or package.module:factory, "
            f"not {name!r}"
        )
    wanted = asks_for_curvature(values, by_default=True)
    return next((arm for arm in candidates if arm.uses_curvature == wanted), candidates[0])
