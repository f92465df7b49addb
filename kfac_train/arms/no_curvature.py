"""`KFACOptimizer` with nothing whitened, which shows what its curvature is worth."""

import dataclasses

from kfac_train.arms import kfac_optimizer

ARM = dataclasses.replace(
    kfac_optimizer.ARM,
    name="no-curvature",
    uses_curvature=False,
    compared_by_default=False,
)
