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


def _strides(tensor):
    """(stride, size) of each axis that is longer than one. The other strides have no effect."""
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size != 1]


def _is_dense(tensor):
    if tensor.layout != torch.strided:
        return False
    expected = 1
    for stride, size in sorted(_strides(tensor)):
        if stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


def slow_foreach(name, args):
    """Why CUDA would run this `_foreach_` call with a kernel for each tensor, or `None`.

    The conditions are those of `check_fast_path_restrictions` in torch's ForeachUtils.h.
    """
    if not name.startswith("_foreach_"):
        return None
    lists = [a for a in args if isinstance(a, list | tuple) and a and torch.is_tensor(a[0])]
    tensors = [tensor for one in lists for tensor in one]
    if not all(map(_is_dense, tensors)):
        return "views with gaps"
    if len({tensor.device for tensor in tensors}) > 1:
        return "mixed devices"
    # Only a copy may convert between its lists.
    alike = lists if name.startswith("_foreach_copy") else [tensors]
    if any(len({tensor.dtype for tensor in one}) > 1 for one in alike):
        return "mixed types"
    for first, *others in zip(*lists):
        if any(other.shape != first.shape for other in others):
            return "mixed shapes"
        if any(_strides(other) != _strides(first) for other in others):
            return "mixed strides"
    return None


class count(TorchDispatchMode):
    """`with count() as budget:` counts kernels. Views are free.

    A `_foreach_` call counts once on its fast path, and once for each tensor otherwise.
    """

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
            self.by_name[name] += len(args[0]) if slow_foreach(name, args) else 1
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
