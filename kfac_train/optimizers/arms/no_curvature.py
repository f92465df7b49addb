"""`KFACOptimizer` with nothing whitened, which shows what its curvature is worth."""

import dataclasses

from kfac_train.optimizers.arms import kfac_optimizer

ARM = dataclasses.replace(
    kfac_optimizer.ARM,
    name="no-curvature",
    place=50,
    uses_curvature=False,
    compared_by_default=False,
)
