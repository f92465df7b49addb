"""The K-FAC engine. It imports torch alone."""

from kfac_train.preconditioner.kfac import KFAC
from kfac_train.preconditioner.layers.kinds import LayerKind, register_layer_kind
from kfac_train.preconditioner.optimizer import KFACOptimizer

__all__ = ["KFAC", "KFACOptimizer", "LayerKind", "register_layer_kind"]
