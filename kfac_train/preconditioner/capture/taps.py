"""Identity nodes in the autograd graph that report to the engine during backward.

An autograd function is used where a hook might do, for three reasons. What it saves follows
autograd's rules, so it is freed by backward and recomputed under activation checkpointing. It
survives in-place changes to a view. And torch.compile traces it without a graph break.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_listeners: "weakref.WeakValueDictionary[int, Listener]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Listener:
    """Gives a callback an address that can travel through a compiled graph."""

    def __init__(self, callback: Callable[[Tensor, Tensor], None]) -> None:
        self.callback = callback
        number = next(_numbers)
        _listeners[number] = self
        # It asks for a gradient only so that the compiler cannot drop the report as dead code.
        self.address = torch.tensor(
            float(number), dtype=torch.float64, device="cpu", requires_grad=True
        )


def _deliver(address: Tensor, saved: Tensor, grad: Tensor) -> Tensor:
    listener = _listeners.get(int(address.item()))
    if listener is not None:
        with torch.no_grad(), torch.autocast(grad.device.type, enabled=False):
            listener.callback(saved, grad)
    return torch.zeros_like(address)


_deliver_opaquely = torch.library.custom_op("kfac_train::deliver", _deliver, mutates_args=())
_deliver_opaquely.register_fake(lambda address, saved, grad: torch.empty_like(address))


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, saved: Tensor, address: Tensor, ticket: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(saved, address)
        ctx.has_ticket = ticket is not None
        ctx.compiled = torch.compiler.is_compiling()
        # Neither is a view, so later code may change the result in place. Neither costs a copy.
        return value.clone() if ctx.compiled else value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, address = ctx.saved_tensors
        deliver = _deliver_opaquely if ctx.compiled else _deliver
        zero = deliver(address.detach(), saved, grad.detach())
        return grad, None, zero, zero.clone() if ctx.has_ticket else None


def tap(value: Tensor, saved: Tensor, listener: Listener, ticket: Tensor | None = None) -> Tensor:
    """`value`, such that backward calls the listener with `saved` and the gradient here.

    Backward also passes through `ticket`, a float64 scalar, once however many taps share it.
    """
    # `.data` has its own version counter: a model that reuses its input's memory must not
    # start to raise because it is being watched.
    saved = saved.detach() if torch.compiler.is_compiling() else saved.data
    return _Tap.apply(value, saved, listener.address, ticket)
