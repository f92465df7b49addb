"""The hooks that put taps into a model's forward pass. They never communicate."""

import threading
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.curvature.capture.hidden_hooks import HiddenHooks
from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.capture.taps import Listener, can_tap, mark_batch, tap
from kfac_train.curvature.capture.uses import Uses
from kfac_train.curvature.layers.attention import ObservedAttention
from kfac_train.curvature.layers.discovery import Coverage
from kfac_train.curvature.layers.layer import Layer

NO_DATA_PARALLEL = (
    "K-FAC does not support nn.DataParallel: launch with torchrun for DistributedDataParallel, "
    "or show the process one card with CUDA_VISIBLE_DEVICES"
)


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if (
        hasattr(value, "values")
        and callable(value.values)
        and not isinstance(value, torch.fx.Proxy)
    ):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            found = _first_tensor(item)
            if found is not None:
                return found
    return None


class _Source:
    """The place where the rows of a module's weight enter."""

    def __init__(self, capture: "Capture", layers: list[Layer]) -> None:
        self.capture = capture
        self.layers = layers
        self.weight = layers[0].weight
        self.listener = Listener(partial(capture.recorder.record_call, layers))
        self.wanted = self.is_among_all = False

    def is_wanted(self) -> bool:
        # A compiled model reads one flag, and so holds two graphs: with all taps, and with none.
        if torch.compiler.is_compiling():
            return self.capture.gathers_all and self.is_among_all and self.weight.requires_grad
        return self.wanted and self.weight.requires_grad

    def observe(self, inputs: Tensor, output: Tensor) -> Tensor:
        if self.is_wanted() and can_tap(output) and output.requires_grad:
            return tap(output, inputs, self.listener, self.capture.recorder.batch)
        return output


def _any_wanted(sources: list[_Source | None], query: Tensor) -> bool:
    return any(source is not None and source.is_wanted() for source in sources) and can_tap(query)


def _observe_projection(
    sources: list[_Source | None], position: int, inputs: Tensor, output: Tensor
) -> Tensor:
    source = sources[position]
    return output if source is None else source.observe(inputs, output)


class _Running(threading.local):
    """The modules that a thread is inside, while calls are watched."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


class Capture:
    """Taps the layers that are wanted. When none is, it adds no operation to either pass."""

    def __init__(self, model: nn.Module, coverage: Coverage, recorder: Recorder) -> None:
        self.recorder = recorder
        self.gathers_all = False
        self._gathers_any = False
        self._watches_uses = False
        self._running = _Running()
        self._uses = Uses(recorder, self._is_in_hooked_module)
        self._hooked = {*coverage.called, *coverage.attentions}
        self._sources: list[_Source] = []
        self._hooks = HiddenHooks()
        self._attentions = []
        for attention, layers in coverage.attentions.items():
            sources = [self._add_source([layer]) if layer else None for layer in layers]
            wanted, observe = partial(_any_wanted, sources), partial(_observe_projection, sources)
            self._attentions.append(ObservedAttention(attention, wanted, observe))
        # Any module above a weight may be the outermost that is called, and may use it.
        weights = {layer.weight for layer in coverage.layers}
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule) or weights.isdisjoint(
                module.parameters()
            ):
                continue
            pieces = coverage.called.get(module)
            self._hooks.before(module, partial(self._enter, module is model))
            self._hooks.after(
                module, partial(self._leave, self._add_source(pieces) if pieces else None)
            )
        # torch.compile does not notice new hooks, and would go on running graphs without them.
        torch.compiler.reset()

    def _add_source(self, layers: list[Layer]) -> _Source:
        self._sources.append(_Source(self, layers))
        return self._sources[-1]

    def _is_in_hooked_module(self) -> bool:
        return not self._running.modules or self._running.modules[-1] in self._hooked

    def _enter(self, is_model: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        compiling = torch.compiler.is_compiling()
        if is_model and (self.gathers_all if compiling else self._gathers_any):
            first = _first_tensor((args, kwargs))
            if first is not None and can_tap(first):
                self.recorder.batch = mark_batch(first)
        if compiling or not self._watches_uses:
            return
        # Between the graphs of a compiled model, the matching hook may not run eagerly.
        if torch._C._dynamo.eval_frame.get_eval_frame_callback():
            return
        running = self._running.modules
        if not running:
            if not torch.is_grad_enabled() or torch.compiler.is_exporting():
                return
            if getattr(module, "_is_replica", False):  # A framework may wrap the model after us.
                raise ValueError(NO_DATA_PARALLEL)
            self._uses.__enter__()
        running.append(module)

    def _leave(
        self, source: _Source | None, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            running = self._running.modules
            if running and running[-1] is module:
                running.pop()
                if not running:
                    self._uses.__exit__(None, None, None)
        if source is None or not source.is_wanted() or output is None:
            return None
        return source.observe(args[0] if args else next(iter(kwargs.values())), output)

    def want(self, layers: Collection[Layer], *, are_all: bool, by_use: bool = True) -> None:
        """Gather for these layers from now on. Calls are watched only when they are all."""
        if self._running.modules:  # A KeyboardInterrupt skips even the hooks that always run.
            self._running.modules.clear()
            self._uses.__exit__(None, None, None)
        if not layers and not self._gathers_any:
            return
        self._gathers_any = bool(layers)
        self.gathers_all = are_all and self._gathers_any
        self._watches_uses = by_use and self.gathers_all
        self._uses.watch(list(layers) if self._watches_uses else [])
        wanted = set(layers)
        for source in self._sources:
            source.wanted = source.layers[0] in wanted
            if self.gathers_all:
                source.is_among_all = source.wanted

    def close(self) -> None:
        self.want((), are_all=False)
        self._hooks.remove()
        while self._attentions:
            self._attentions.pop().remove()
