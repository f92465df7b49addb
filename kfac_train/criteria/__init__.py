"""Pluggable losses. Importing this package registers the built-in ones."""

from kfac_train.criteria import language, preference  # noqa: F401
from kfac_train.criteria.base import Criterion, CriterionConfig, CriterionsFactory, LossTerm
from kfac_train.criteria.classification import LabelSmoothLoss

__all__ = ["Criterion", "CriterionConfig", "CriterionsFactory", "LabelSmoothLoss", "LossTerm"]
