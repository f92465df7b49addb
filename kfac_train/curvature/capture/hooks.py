"""The module hooks that put taps into a model's forward pass. They never communicate."""

import threading
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame

from kfac_train.curvature.capture.hidden_hooks import HiddenHooks
from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.capture.taps import Listener, can_tap, mark_batch, tap
from kfac_train.curvature.capture.uses import WeightUseMode
from kfac_train.curvature.layers.attention import ObservedAttention
from kfac_train.curvature.layers.discovery import Coverage
from kfac_train.curvature.layers.kinds import autograd_keeps_input, copy_of_input
from kfac_train.curvature.layers.layer import Layer

NO_DATA_PARALLEL = (
    "K-FAC does not support nn.DataParallel. Launch with torchrun and use "
    "DistributedDataParallel, or select one GPU with CUDA_VISIBLE_DEVICES."
)


def _make_compiler_check_hooks() -> None:
    """Stop torch.compile from running a graph without our hooks on a model that has them.

    Models of one class share compiled graphs, and by default a graph that was traced without
    hooks does not check that a model has none. An attached model would then run a plain copy's
    graph and gather no statistics.
    """
    torch.compiler.reset()  # The graphs compiled so far lack the check.
    config: Any = torch._dynamo.config
    config.skip_nnmodule_hook_guards = False
    # An assignment holds only in this thread, but all threads share the graphs.
    config._config["skip_nnmodule_hook_guards"].default = False


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if (
        hasattr(value, "values")
        and callable(value.values)
        and not isinstance(value, torch.fx.Proxy)
    ):
        value = list(value.values())
    if isinstance(value, (list, tuple)):  # Older compilers cannot trace `list | tuple`.
        for item in value:
            found = _first_tensor(item)
            if found is not None:
                return found
    return None


class _TapSite:
    """The output of one module or attention projection, and the layers that sample it."""

    def __init__(self, capture: "Capture", layers: list[Layer]) -> None:
        self.capture = capture
        self.layers = layers
        self.weight = layers[0].weight
        self.listener = Listener(partial(capture.recorder.record_call, layers))
        self.wanted = self.wanted_in_full_pass = False

    def is_wanted(self) -> bool:
        # Compiled code reads one shared flag, so it needs only two graphs: all taps, or none.
        if torch.compiler.is_compiling():
            wanted = self.capture.gathers_all and self.wanted_in_full_pass
            return wanted and self.weight.requires_grad
        return self.wanted and self.weight.requires_grad

    def observe(self, inputs: Tensor, output: Tensor, *, copy_inputs: bool = False) -> Tensor:
        if not (self.is_wanted() and can_tap(output) and output.requires_grad):
            return output
        inputs = copy_of_input(inputs, output) if copy_inputs else inputs
        return tap(output, inputs, self.listener, self.capture.recorder.batch)


def _any_wanted(sites: list[_TapSite | None], query: Tensor) -> bool:
    return any(site is not None and site.is_wanted() for site in sites) and can_tap(query)


def _observe_projection(
    sites: list[_TapSite | None], position: int, inputs: Tensor, output: Tensor
) -> Tensor:
    site = sites[position]
    return output if site is None else site.observe(inputs, output)


class _ModuleStack(threading.local):
    """The modules whose forward a thread is inside. It is kept only while calls are watched."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


class Capture:
    """Taps the layers that are wanted. If none is, it adds no operation to either pass."""

    def __init__(self, model: nn.Module, coverage: Coverage, recorder: Recorder) -> None:
        self.recorder = recorder
        self.gathers_all = False
        self._gathers_any = False
        self._running = _ModuleStack()
        self.uses = WeightUseMode(recorder, self._is_in_hooked_module)
        self._hooked = {*coverage.called, *coverage.attentions}
        self._sites: list[_TapSite] = []
        self._hooks = HiddenHooks()
        self._attentions = []
        for attention, layers in coverage.attentions.items():
            sites = [self._add_site([layer]) if layer else None for layer in layers]
            wanted, observe = partial(_any_wanted, sites), partial(_observe_projection, sites)
            self._attentions.append(ObservedAttention(attention, wanted, observe))
        # Every ancestor of a weight is hooked too, because the user may call any of them
        # directly, and any of them may use the weight in its own forward.
        weights = {layer.weight for layer in coverage.layers}
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule) or weights.isdisjoint(
                module.parameters()
            ):
                continue
            pieces = coverage.called.get(module)
            self._hooks.before(module, partial(self._enter, module is model))
            self._hooks.after(
                module, partial(self._leave, self._add_site(pieces) if pieces else None)
            )
        _make_compiler_check_hooks()

    def _add_site(self, layers: list[Layer]) -> _TapSite:
        self._sites.append(_TapSite(self, layers))
        return self._sites[-1]

    def _is_in_hooked_module(self) -> bool:
        return not self._running.modules or self._running.modules[-1] in self._hooked

    def _enter(self, is_model: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        compiling = torch.compiler.is_compiling()
        if is_model and (self.gathers_all if compiling else self._gathers_any):
            first = _first_tensor((args, kwargs))
            if first is not None and can_tap(first):
                self.recorder.batch = mark_batch(first)
        if compiling or not self.gathers_all:
            return
        # At a graph break this hook runs eagerly, but the matching `_leave` may be compiled.
        # We read dynamo's callback by swapping it, as its getter drops a reference in older torch.
        dynamo_callback = set_eval_frame(None)
        set_eval_frame(dynamo_callback)
        if dynamo_callback:
            return
        running = self._running.modules
        if not running:
            if not torch.is_grad_enabled() or torch.compiler.is_exporting():
                return
            if getattr(module, "_is_replica", False):  # A framework may wrap the model later.
                raise ValueError(NO_DATA_PARALLEL)
            self.uses.__enter__()
        running.append(module)

    def _leave(
        self, site: _TapSite | None, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not torch.compiler.is_compiling():
            running = self._running.modules
            if running and running[-1] is module:
                running.pop()
                if not running:
                    self.uses.__exit__(None, None, None)
        if site is None or not site.is_wanted() or not can_tap(output):
            return None
        inputs = args[0] if args else next(iter(kwargs.values()))
        # Samples are read during backward. If autograd does not keep the input, the model is
        # free to overwrite it before then, as `x += layer(x)` does under autocast.
        is_kept = autograd_keeps_input(site.layers[0].kind, module, inputs, output)
        return site.observe(inputs, output, copy_inputs=not is_kept)

    def want(self, layers: Collection[Layer], *, are_all: bool) -> None:
        """Gather statistics for these layers from now on.

        `are_all` says that they are all the layers that the caller ever wants. Only then does
        compiled code gather, and only then are weights found by the functions that use them.
        """
        if self._running.modules:  # A KeyboardInterrupt skips even hooks with `always_call`.
            self._running.modules.clear()
            self.uses.__exit__(None, None, None)
        if not layers and not self._gathers_any:
            return
        self._gathers_any = bool(layers)
        self.gathers_all = are_all and self._gathers_any
        self.uses.watch(list(layers) if self.gathers_all else [])
        wanted = set(layers)
        for site in self._sites:
            site.wanted = site.layers[0] in wanted
            if self.gathers_all:
                site.wanted_in_full_pass = site.wanted

    def close(self) -> None:
        self.want((), are_all=False)
        self._hooks.remove()
        while self._attentions:
            self._attentions.pop().remove()
