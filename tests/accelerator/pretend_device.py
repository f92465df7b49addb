"""A device that is not the CPU but has real values, for machines without a GPU.

Each of its tensors wraps a CPU tensor. As on a GPU, an operation that mixes the two devices raises.
`recording()` lists what would cost time on a GPU: waits of the host, and slow `_foreach_` calls.

Importing this module registers the device for the whole process, so import it in a subprocess.
It does not model autocast, streams, or code that asks for "cuda" by name.
"""

import contextlib
import traceback
from pathlib import Path

import torch
from budget import WAITS, slow_foreach
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kfac_train.curvature import batching

DEVICE = "pretend"
READS = WAITS | {"_local_scalar_dense", "equal", "_linalg_svd"}
COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

_setup_privateuseone_for_python_backend(DEVICE)
batching.COPIES_WITHOUT_WAITING.add(DEVICE)
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
# `torch.tensor(..., device=)` then becomes a copy from the CPU, which we can see.
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
# `model.to` must keep the parameters' identity, as it does for a real device.
torch.__future__.set_swap_module_params_on_conversion(True)
_library = torch.library.Library("_", "IMPL")
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

_HostGenerator = torch.Generator
_recordings = []


class _AlwaysOnHost(type):
    """Every generator is the CPU's, so both devices draw the same numbers."""

    def __call__(cls, device="cpu"):
        return _HostGenerator()

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


torch.Generator = _AlwaysOnHost("Generator", (), {})


@contextlib.contextmanager
def recording():
    """Yields lists of "waits" and "slow_calls". Each entry names the line that caused it."""
    _recordings.append({"waits": [], "slow_calls": []})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _record(kind, what):
    if _recordings:
        frames = [frame for frame in traceback.extract_stack() if "/kfac_train/" in frame.filename]
        places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-2:]]
        _recordings[-1][kind].append(f"{what} at {' > '.join(places)}")


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{DEVICE}:0", **layout
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def __repr__(self):
        return f"PretendTensor({self.on_host})"

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        """It is saved as a CPU tensor, as if it would be loaded with `map_location="cpu"`."""
        return self.on_host.__reduce_ex__(protocol)

    def tolist(self):
        _record("waits", "tolist")
        return self.on_host.tolist()


def _check(function, args, kwargs, operands, to_device):
    """Raise or record what a GPU would make of this call."""
    name = function.overloadpacket.__name__
    on_device = [x for x in operands if isinstance(x, PretendTensor)]
    on_host = [x for x in operands if x.is_cpu]
    if name in COPIES:
        to_host = not to_device and str(kwargs.get("device")) != "meta"
        is_async = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if (on_host or to_host) and not is_async:
            _record("waits", "a blocking copy between the host and the device")
    elif name in INDEXING and isinstance(args[0], PretendTensor):
        indices = [index for index in args[1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            _record("waits", "indexing by a mask or by a CPU tensor")
    elif on_device and any(x.ndim for x in on_host):  # A CPU scalar may join in, as on a GPU.
        raise RuntimeError(f"{function} got tensors on two devices, {DEVICE} and cpu")
    if name in READS:
        _record("waits", name)
    if (reason := slow_foreach(name, args)) and len(args[0]) > 1:
        _record("slow_calls", f"{name} on {reason}")


def _run(function, args, kwargs):
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    wrappers = {id(x.on_host): x for x in operands if isinstance(x, PretendTensor)}
    target = kwargs.get("device")
    to_device = bool(wrappers) if target is None else torch.device(target).type == DEVICE
    if not (wrappers or to_device):
        return function(*args, **kwargs)
    _check(function, args, kwargs, operands, to_device)

    host_args, host_kwargs = tree_map_only(PretendTensor, lambda x: x.on_host, (args, kwargs))
    if target is not None and to_device:
        host_kwargs["device"] = torch.device("cpu")
    is_convolution = function is torch.ops.aten.convolution_overrideable.default
    result = (torch.convolution if is_convolution else function)(*host_args, **host_kwargs)
    if not to_device:
        return result
    if torch.Tag.inplace_view in function.tags:
        return return_and_correct_aliasing(function, args, kwargs, PretendTensor(result))
    if function._schema.is_mutable:  # It returns the operands that it wrote to.
        return tree_map_only(torch.Tensor, lambda x: wrappers.get(id(x), x), result)
    return tree_map_only(torch.Tensor, PretendTensor, result)


class PretendDevice(TorchDispatchMode):
    """Use the device inside this mode. It sees the calls that create a tensor there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})
