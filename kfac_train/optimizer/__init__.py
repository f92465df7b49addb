"""`KFACOptimizer`. It imports torch alone."""

from kfac_train.optimizer.optimizer import KFACOptimizer

__all__ = ["KFACOptimizer"]
