"""Every arm in `optimizers/arms`, by name."""

import importlib
import pkgutil

from kfac_train.optimizers import arms
from kfac_train.optimizers.arm import Arm

_found = [
    importlib.import_module(f"{arms.__name__}.{module.name}").ARM
    for module in pkgutil.iter_modules(arms.__path__)
]
ARMS: dict[str, Arm] = {arm.name: arm for arm in sorted(_found, key=lambda arm: arm.place)}
