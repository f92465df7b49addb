"""Warnings that point at the user's line of code, not at ours or torch's."""

import sys
import warnings

_OURS = ("kfac_train.curvature.", "kfac_train.optimizer.", "kfac_train.preconditioner.", "torch.")


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
