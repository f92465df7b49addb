"""A tap is an identity node in the autograd graph that passes its gradient to a callback.

Taps are autograd functions, not tensor hooks, for three reasons. The tensors that they save are
freed by backward and recomputed under activation checkpointing, like any others. They survive
in-place changes to a view. And torch.compile traces them without a graph break.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.shards import is_sharded, local

_listeners: "weakref.WeakValueDictionary[int, Listener]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
# Our operators run on the host, so the compiler must leave them out of its CUDA graphs.
_ON_HOST: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}


def can_tap(value: Any) -> bool:
    """Whether this is an ordinary forward pass, and not a trace, an export or a transform."""
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return False
    # In older torch, `is_exporting()` is also true under torch.compile. Its flag is reliable.
    if torch.compiler._is_exporting_flag or torch.autograd.forward_ad._current_level >= 0:
        return False
    if not torch.compiler.is_compiling() and (torch.jit.is_tracing() or is_symbolic(value)):
        return False
    return isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided


def is_symbolic(value: Any) -> bool:
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy is not None or isinstance(value, torch._subclasses.FakeTensor)


def _report(callback: Callable[..., None], *arguments: Tensor | None) -> None:
    grad = arguments[1]
    assert grad is not None
    # A vectorised backward pass, as for a Jacobian, does not give a training gradient.
    if torch._C._are_functorch_transforms_active():
        return
    if torch._C._functorch.is_legacy_batchedtensor(grad):
        return
    device = "cpu" if grad.is_meta else grad.device.type
    if not (torch.is_grad_enabled() or torch.is_autocast_enabled(device)):
        callback(*arguments)  # Entering the two contexts costs more than many a callback.
        return
    with torch.no_grad(), torch.autocast(device, enabled=False):
        callback(*arguments)


class Listener:
    """A callback, with a number by which a compiled graph can find it."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self.callback = callback
        number = next(_numbers)
        _listeners[number] = self
        # The number requires a gradient only so that the compiler cannot drop the call as unused.
        self.number = torch.tensor(
            float(number), dtype=torch.float64, device="cpu", requires_grad=True
        )


@torch.library.custom_op("kfac_train::report", **_ON_HOST)
def report_by_number(number: Tensor, saved: Tensor, grad: Tensor, extras: list[Tensor]) -> Tensor:
    if (listener := _listeners.get(int(number.item()))) is not None:
        _report(listener.callback, saved, grad, *extras)
    return torch.zeros_like(number)


report_by_number.register_fake(lambda number, saved, grad, extras: torch.empty_like(number))


class _CompiledTap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, saved: Tensor, number: Tensor, extra: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(saved, number, extra)
        return value.clone()  # The compiler removes this copy.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, number, extra = ctx.saved_tensors
        extras = [] if extra is None else [extra]
        report = report_by_number(number.detach(), saved, to_local(grad.detach()), extras)
        return grad, None, report, None


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, saved: Tensor | None, callback: Any, extras: tuple[Tensor, ...]
    ) -> Tensor:
        if saved is not None:
            ctx.save_for_backward(saved)
        ctx.callback, ctx.extras = callback, extras
        ctx.set_materialize_grads(False)
        if is_sharded(value):  # Its `detach` would all-reduce a vocabulary-parallel embedding's.
            own: Any = value
            form = {"shape": own.shape, "stride": own.stride()}
            return own.from_local(local(own).detach(), own.device_mesh, own.placements, **form)
        return value.detach()  # Autograd does not treat this as a view, so it may change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            [saved] = ctx.saved_tensors or [None]
            _report(ctx.callback, saved, grad, *ctx.extras)
        return grad, None, None, None


def tap(value: Tensor, saved: Tensor, listener: Listener, extra: Tensor | None = None) -> Tensor:
    """Return `value`. Backward calls the listener with `saved`, the gradient, and any `extra`."""
    if torch.compiler.is_compiling():
        return _CompiledTap.apply(value, to_local(saved.detach()), listener.number, extra)
    # `.data` has its own version counter, so a tap never makes backward raise. If `saved` may be
    # overwritten before backward, the caller must pass a copy.
    return _Tap.apply(
        value, local(saved).data, listener.callback, () if extra is None else (extra,)
    )


def tap_unsaved(value: Tensor, callback: Callable[[Tensor], None]) -> Tensor:
    """A tap that saves no tensor, so activation checkpointing may recompute without it."""
    return _Tap.apply(value, None, lambda _, grad: callback(local(grad)), ())


def to_local(tensor: Any) -> Tensor:
    """This rank's part, in a way that the compiler can trace. Our operators know no DTensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def mark_batch(first_input: Tensor) -> Tensor:
    """Return a tensor that identifies one forward pass. Its length is the batch size."""
    if torch.compiler.is_compiling():
        return _mark_opaquely(to_local(first_input.detach()))
    return _new_mark(first_input)


def _new_mark(first_input: Tensor) -> Tensor:
    examples = first_input.size(0) if first_input.ndim else 1
    return torch.empty(examples, dtype=torch.uint8, device="cpu")


_mark_opaquely = torch.library.custom_op("kfac_train::mark_batch", _new_mark, **_ON_HOST)
_mark_opaquely.register_fake(_new_mark)
