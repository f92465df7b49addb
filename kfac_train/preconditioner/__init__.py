"""`KFAC`, the preconditioner that steps before an optimizer. It imports torch alone."""

from kfac_train.curvature.layers.kinds import LayerKind, register_layer_kind
from kfac_train.preconditioner.kfac import KFAC

__all__ = ["KFAC", "LayerKind", "register_layer_kind"]
