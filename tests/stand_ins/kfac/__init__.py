"""As much of kfac-pytorch 0.4.2's interface as the adapter uses, with a diagonal preconditioner.

It has that library's habits too: backward hooks that forbid in-place changes, views of weights,
collection in train mode alone, and a `grad_scaler` that it calls.
"""

from kfac import enums, preconditioner

__all__ = ["enums", "preconditioner"]
