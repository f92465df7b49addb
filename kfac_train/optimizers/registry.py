"""Every arm in `optimizers/arms`, by name, and the one that a run's flags select."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from kfac_train.optimizers import arms, factory
from kfac_train.optimizers.arm import Arm
from kfac_train.optimizers.kfac_options import asks_for_curvature
from kfac_train.runtime.errors import UsageError

_found = [
    importlib.import_module(f"{arms.__name__}.{module.name}").ARM
    for module in pkgutil.iter_modules(arms.__path__)
]
ARMS: dict[str, Arm] = {arm.name: arm for arm in sorted(_found, key=lambda arm: arm.place)}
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
