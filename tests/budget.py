"""Counts of what a piece of code would ask of a GPU: launches, waits and products."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# The shape of their result, or their check for errors, makes the host wait.
WAITS = {"nonzero", "masked_select", "_unique2", "bincount", "_linalg_check_errors"}
WAITS |= {"_linalg_eigh", "cholesky_inverse"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_"}
NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"}
NO_LAUNCH |= {"_unsafe_view", "_local_scalar_dense"}


class count(TorchDispatchMode):
    """`with count() as budget:`. Views are free, and a `_foreach_` call counts once."""

    def __init__(self):
        super().__init__()
        self.by_name, self.flops, self.host_reads = Counter(), Counter(), 0
        self._reads = _Reads(self)

    @property
    def operations(self):
        return self.by_name.total()

    def __enter__(self):
        self._reads.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._reads.__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or name in NO_LAUNCH or function.namespace == "profiler"):
            self.by_name[name] += 1
        self.host_reads += name in WAITS
        if name in PRODUCTS:
            left, right = [a for a in args if isinstance(a, torch.Tensor)][-2:]
            self.flops[left.dtype] += 2 * left.numel() * right.shape[-1]
        return function(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    def __init__(self, budget):
        super().__init__()
        self.budget = budget

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.budget.host_reads += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))
