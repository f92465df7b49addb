"""Operations on many tensors in few calls, since on a GPU a small call costs its launch."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# Only CUDA keeps the source of a copy safe until it is read. MPS can deliver a freed temporary.
COPIES_WITHOUT_WAITING = {"cuda"}


def norms_of(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's norm, as one vector on the first one's device."""
    if not tensors:
        return torch.empty(0)
    forms = {(tensor.device, tensor.dtype, tensor.layout) for tensor in tensors}
    if len(forms) == 1 and tensors[0].itemsize > 2 and not tensors[0].is_sparse:
        return torch.stack(torch._foreach_norm(list(tensors), 2))
    by_type: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        tensor = tensor._values() if tensor.is_sparse else tensor
        tensor = tensor.float() if tensor.dtype.itemsize == 1 else tensor  # float8 has no norm.
        by_type[tensor.device, tensor.dtype][position] = tensor
    norms: dict[int, Tensor] = {}
    for (device, dtype), alike in by_type.items():
        wider = torch.float32 if dtype == torch.float16 else None  # Its norm could overflow.
        found = torch._foreach_norm(list(alike.values()), 2, dtype=wider)
        if device != tensors[0].device:
            found = torch.stack(found).to(tensors[0].device).unbind()
        norms.update(zip(alike, found))
    return torch.stack([norms[position] for position in range(len(tensors))])


def are_finite(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, whether its squares have a finite sum. The answer stays on the device."""
    return norms_of(tensors).isfinite()


def read_together(vectors: Sequence[Tensor], device: torch.device) -> list[list[float]]:
    """Read several vectors of small numbers, with one wait for the device."""
    values = iter(torch.cat([vector.to(device) for vector in vectors]).tolist())
    return [[next(values) for _ in range(len(vector))] for vector in vectors]


def cpu_has_bfloat16() -> bool:
    """Other CPUs emulate it, many times more slowly than they compute in float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. The host does not wait for the copy where that is safe."""
    return tensor.to(device, non_blocking=device.type in COPIES_WITHOUT_WAITING)


def to_device(values: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Send a list of numbers to the device as a vector, without waiting for it."""
    return sent_to(torch.tensor(values, dtype=dtype, device="cpu"), device)


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu


def bypass_autograd() -> contextlib.AbstractContextManager[Any]:
    """Inside, operations skip autograd's layers of the dispatcher, a fifth of a small one's cost.

    Writes then bump no version. Inference mode would save as much, but its tensors could not be
    changed later. Dispatch modes rely on those layers to decompose operations, so they keep them.
    """
    if torch._C._len_torch_dispatch_stack():
        return contextlib.nullcontext()
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined, no-any-return]


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Inside, float32 products are not rounded to TF32 or bfloat16, whatever the user has set."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    if {"none", "ieee"}.issuperset(before):
        yield
        return
    try:
        legacy = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch's old switch cannot be read once it disagrees with the new ones.
        legacy = "highest"
    torch.set_float32_matmul_precision("highest")  # It sets the old switch and the new ones.
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(legacy)
        for backend, precision in zip(backends, before):
            backend.fp32_precision = precision
