"""The trainer and its parts."""

from kfac_train.training.callbacks import Callback, ModelCallback
from kfac_train.training.checkpoints.file import load_checkpoint, save_checkpoint
from kfac_train.training.schedule import create_lr_schedule
from kfac_train.training.trainer import Trainer

__all__ = [
    "Callback",
    "ModelCallback",
    "Trainer",
    "create_lr_schedule",
    "load_checkpoint",
    "save_checkpoint",
]
