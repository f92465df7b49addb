"""The K-FAC engine. It imports torch alone."""

from kfac_train.preconditioner.kfac import KFAC
from kfac_train.preconditioner.layers.kinds import LayerKind, register_layer_kind

__all__ = ["KFAC", "LayerKind", "register_layer_kind"]
