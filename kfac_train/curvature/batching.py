"""Operations on many tensors in few calls, since on a GPU a small call costs its launch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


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


def to_device(values: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Send a list of numbers to the device as a vector, without waiting for it."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu
