"""The K-FAC engine. It imports torch alone."""

from kfac_train.preconditioner.engine import KFAC
from kfac_train.preconditioner.kinds import LayerKind, register_layer_kind

__all__ = ["KFAC", "LayerKind", "register_layer_kind"]
