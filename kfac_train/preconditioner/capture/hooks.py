"""The hooks that put taps into a model's forward pass. They never communicate."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.preconditioner.capture import _inert_hook
from kfac_train.preconditioner.capture.statistics import RowSampler, Statistics
from kfac_train.preconditioner.capture.taps import Listener, tap
from kfac_train.preconditioner.diagnostics import PhaseTimer
from kfac_train.preconditioner.layers.attention import ObservedAttention
from kfac_train.preconditioner.layers.discovery import Coverage
from kfac_train.preconditioner.layers.layer import Layer


class _Hook:
    """A module hook that does not follow the model into a copy or a pickle."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert_hook, ()


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "values") and callable(value.values):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            found = _first_tensor(item)
            if found is not None:
                return found
    return None


def _is_recording() -> bool:
    return torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()


def _backward_reaches(weight: Tensor) -> bool:
    """False in a pass for input gradients alone, as in saliency or adversarial training."""
    try:
        node = torch.autograd.graph.get_gradient_edge(weight).node
        return bool(torch._C._will_engine_execute_node(node))
    except (RuntimeError, AttributeError):
        # autograd.grad was asked for this very weight, or a compiled graph hides the answer.
        return weight.requires_grad


class _Source:
    """The place where one layer's rows enter."""

    def __init__(self, capture: "Capture", layer: Layer) -> None:
        self.capture = capture
        self.weight = layer.weight
        self.statistics = Statistics(layer)
        self.listener = Listener(self._record)
        self.wanted = False

    def _record(self, inputs: Tensor, output_grad: Tensor) -> None:
        if self.wanted and _backward_reaches(self.weight):
            capture = self.capture
            scaler = capture.grad_scaler
            # Unlike get_scale(), this leaves the scale on the device.
            scale = scaler.scale(torch.ones((), device=output_grad.device)) if scaler else None
            with capture.timer.phase("statistics"):
                self.statistics.add(inputs, output_grad, capture.sampler, scale)

    def observe(self, inputs: Tensor, output: Tensor) -> Tensor:
        # A compiled graph always carries the tap, so that one graph serves every step.
        wanted = (torch.compiler.is_compiling() or self.wanted) and self.weight.requires_grad
        if wanted and _is_recording() and not output.is_nested:
            return tap(output, inputs, self.listener, self.capture.ticket)
        return output

    def after_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        return self.observe(args[0] if args else next(iter(kwargs.values())), output)


def _any_wanted(sources: list[_Source | None]) -> bool:
    return _is_recording() and any(
        source is not None and source.wanted and source.weight.requires_grad for source in sources
    )


def _observe_projection(
    sources: list[_Source | None], position: int, inputs: Tensor, output: Tensor
) -> Tensor:
    source = sources[position]
    return output if source is None else source.observe(inputs, output)


class Capture:
    """Collects statistics for the layers that want them, and counts back-propagated examples."""

    def __init__(
        self,
        model: nn.Module,
        coverage: Coverage,
        sampler: RowSampler,
        timer: PhaseTimer,
        grad_scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.sampler = sampler
        self.timer = timer
        self.grad_scaler = grad_scaler
        # All taps of one forward pass share a ticket. Backward reaches it once, or, if the
        # pass is never back-propagated, not at all.
        self.ticket: Tensor | None = None
        self._examples = 0
        self._counter = Listener(self._count)
        self._sources = {layer: _Source(self, layer) for layer in coverage.layers}
        self.statistics = {layer: source.statistics for layer, source in self._sources.items()}

        self._handles: list[Any] = [
            module.register_forward_hook(
                _Hook(self._sources[layer].after_forward), with_kwargs=True, prepend=True
            )
            for module, layer in coverage.called
        ]
        for attention, layers in coverage.attentions.items():
            sources = [self._sources[layer] if layer else None for layer in layers]
            self._handles.append(
                ObservedAttention(
                    attention, partial(_any_wanted, sources), partial(_observe_projection, sources)
                )
            )
        self._handles += [
            model.register_forward_pre_hook(_Hook(self._issue_ticket), with_kwargs=True),
            model.register_forward_hook(_Hook(self._withdraw_ticket)),
        ]
        # torch.compile does not notice new hooks, and would go on running graphs without them.
        torch.compiler.reset()

    def _issue_ticket(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        first = _first_tensor((args, kwargs))
        if first is not None and _is_recording():
            examples = first.size(0) if first.ndim else 1
            counter = self._counter
            self.ticket = tap(counter.address.clone(), torch.empty(examples, 0), counter)

    def _withdraw_ticket(self, *args: Any) -> None:
        self.ticket = None

    def _count(self, sized: Tensor, grad: Tensor) -> None:
        self._examples += len(sized)

    def examples(self) -> int:
        """Examples back-propagated, or a layer's count if the model's own forward went unused."""
        by_layer = (statistics.examples for statistics in self.statistics.values())
        return self._examples or next(filter(None, by_layer), 0)

    def restart(self, wanted: Iterable[Layer]) -> None:
        """Forget what was collected, and collect for these layers from now on."""
        self._examples = 0
        wanted = set(wanted)
        for layer, source in self._sources.items():
            source.wanted = layer in wanted
            source.statistics.clear()

    def close(self) -> None:
        self.restart(())
        while self._handles:
            self._handles.pop().remove()
