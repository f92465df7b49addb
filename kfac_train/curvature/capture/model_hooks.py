"""The module hooks that put taps into a model's forward pass. They never communicate.

They are on the model only while someone wants samples, so other passes cost nothing. All who watch
one model share them, so a pass costs the same under one optimizer as under one for each weight.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn.parallel import DistributedDataParallel

from kfac_train.curvature.capture.hidden_hooks import HiddenHooks
from kfac_train.curvature.capture.inputs import data_in, shows_sequence_first
from kfac_train.curvature.capture.output_taps import OutputTaps, is_layer
from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.capture.taps import Listener, can_tap, mark_batch, tap
from kfac_train.curvature.capture.uses import WeightUseMode
from kfac_train.curvature.layers.attention import ObservedAttention
from kfac_train.curvature.layers.bags import lookups_of_call
from kfac_train.curvature.layers.discovery import Coverage
from kfac_train.curvature.layers.kinds import EmbeddingBag, autograd_keeps_input, copy_of_input
from kfac_train.curvature.layers.layer import Layer

NO_DATA_PARALLEL = (
    "K-FAC does not support nn.DataParallel. Launch with torchrun and use "
    "DistributedDataParallel, or select one GPU with CUDA_VISIBLE_DEVICES."
)


def _make_compiler_check_hooks() -> None:
    """Stop torch.compile from running a graph without our hooks on a model that has them.

    By default a graph that was traced without hooks does not check that a model has none. A
    refresh would then run the plain step's graph, or a plain copy's, and gather no statistics.
    """
    config: Any = torch._dynamo.config
    if config.skip_nnmodule_hook_guards:  # So this happens once in a process.
        torch.compiler.reset()  # The graphs compiled so far lack the check.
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


class TapSite:
    """The output of one module or attention projection, and the layers that sample it."""

    def __init__(self, recorder: Recorder, layers: list[Layer]) -> None:
        self.recorder, self.kind, self.weight = recorder, layers[0].kind, layers[0].weight
        self.is_bag = isinstance(self.kind, EmbeddingBag)
        record = recorder.record_bags if self.is_bag else recorder.record_call
        self.listener = Listener(partial(record, layers))

    def observe(self, inputs: Tensor, output: Tensor, *, copy_inputs: bool = False) -> Tensor:
        if not (self.weight.requires_grad and output.requires_grad):
            return output
        inputs = copy_of_input(inputs, output) if copy_inputs else inputs
        return tap(output, inputs, self.listener, self.recorder.batch)


class _ModuleStack(threading.local):
    """The modules whose forward a thread is inside. It is kept only while calls are watched."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


class ModelHooks:
    """The hooks of one model. `sites` and `recorders` say whom they serve at present."""

    def __init__(self, model: nn.Module, coverage: Coverage) -> None:
        self._modules = list(model.modules())  # Their ids are our key, so they must stay alive.
        # The wanted sites of each called module, and of each attention's projections.
        self.sites: dict[nn.Module, list[list[TapSite]]] = {}
        self.recorders: list[Recorder] = []
        # Whether anyone wants all of its layers. Compiled code gathers only then.
        self.gathers_all = False
        # The DDP wrappers that have run the model, which may have been wrapped after we came.
        self.parallel_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.outputs = OutputTaps(model)
        self.uses = WeightUseMode(self._is_in_hooked_module, self.outputs.after_use)
        self._running = _ModuleStack()
        self._hooks, self._output_hooks = HiddenHooks(), HiddenHooks()
        self._attentions = []
        for attention, layers in coverage.attentions.items():
            projections: list[list[TapSite]] = [[] for _ in layers]
            self.sites[attention] = projections
            wanted = partial(self._is_attention_wanted, projections)
            observe = partial(self._observe_projection, projections)
            self._attentions.append(ObservedAttention(attention, wanted, observe))
        # Every ancestor of a weight is hooked too, because the user may call any of them
        # directly, and any of them may use the weight in its own forward.
        weights = {layer.weight for layer in coverage.layers}
        for module in self._modules:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            sites: list[TapSite] = []
            if module in coverage.called:
                self.sites[module] = [sites]
            call = self.outputs.add_call(module) if is_layer(module) else None
            if not weights.isdisjoint(module.parameters()):
                self._hooks.before(module, partial(self._enter, module is model))
                self._hooks.after(module, partial(self._leave, sites, call))
            elif call:
                self._output_hooks.after(module, partial(self._leave, sites, call))

    def follow_recorders(self) -> None:
        """Put the hooks on or take them off, after `recorders` has changed."""
        if self._running.modules:  # A KeyboardInterrupt skips even hooks with `always_call`.
            self._running.modules.clear()
            self.uses.__exit__(None, None, None)
        self.gathers_all = self.uses.is_watching()
        if self.outputs.listeners:
            self._output_hooks.install()
        else:
            self._output_hooks.remove()
            self.outputs.begin_pass()
        if bool(self.recorders) != self._hooks.are_installed:
            parts: list[HiddenHooks | ObservedAttention] = [self._hooks, *self._attentions]
            for part in parts:
                part.install() if self.recorders else part.remove()

    def _is_in_hooked_module(self) -> bool:
        if not self._running.modules:
            return True
        module = self._running.modules[-1]
        # torchtitan gathers and scatters inside a replaced `forward`. The module's input and output
        # may then be of different samples, and those of its product are not.
        return module in self.sites and not (self.uses.has_shards and "forward" in vars(module))

    def _is_attention_wanted(self, projections: list[list[TapSite]], query: Tensor) -> bool:
        if torch.compiler.is_compiling() and not self.gathers_all:
            return False
        return any(s.weight.requires_grad for own in projections for s in own) and can_tap(query)

    def _observe_projection(
        self, projections: list[list[TapSite]], position: int, inputs: Tensor, output: Tensor
    ) -> Tensor:
        for site in projections[position]:
            output = site.observe(inputs, output)
        return output

    def _enter(self, is_model: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        compiling = torch.compiler.is_compiling()
        if is_model and (self.gathers_all or not compiling):
            first = _first_tensor((args, kwargs))
            if first is not None and can_tap(first):
                batch = mark_batch(first)
                for recorder in self.recorders:
                    recorder.batch = batch
                    if recorder.hash_inputs is not None:
                        recorder.inputs = data_in((args, kwargs))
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
            if (wrapper := DistributedDataParallel._active_ddp_module) is not None:
                self.parallel_wrappers.add(wrapper)
            # A loop may call the model's parts one by one. Checkpointing does so too, in backward.
            for recorder in self.recorders if torch._C._current_graph_task_id() < 0 else ():
                if recorder.hash_inputs is not None:
                    recorder.note_inputs_of_part(data_in((args, kwargs)))
            self.outputs.begin_pass()
            self.uses.__enter__()
        for recorder in self.recorders:
            recorder.is_sequence_first |= shows_sequence_first(module, args, recorder.inputs)
        running.append(module)

    def _leave(
        self,
        sites: Sequence[TapSite],
        call: Any,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        output: Any,
    ) -> Any:
        if torch.compiler.is_compiling():
            return (
                self._tap(sites, call, module, args, kwargs, output) if self.gathers_all else None
            )
        running = self._running.modules
        if running and running[-1] is module:
            running.pop()
            if not running:
                self.uses.__exit__(None, None, None)
                if self.outputs.listeners and not (sites or call):
                    return self.outputs.after_model(output)
        if not (sites or call):
            return None
        # Under the mode, each of our own operations would cost a call of Python more.
        is_paused = bool(running) and self.uses.pause()
        try:
            return self._tap(sites, call, module, args, kwargs, output)
        finally:
            if is_paused:
                self.uses.__enter__()

    def _tap(
        self,
        sites: Sequence[TapSite],
        call: Any,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        output: Any,
    ) -> Any:
        is_measured = call is not None and len(self.outputs.listeners) > 0
        if is_measured and type(output) is tuple:
            return self.outputs.tap_each(call, output)
        if not ((sites or is_measured) and can_tap(output)):
            return None
        if is_measured:
            output = self.outputs.tap(call, output)
        for site in sites:
            if site.is_bag:
                lookups = lookups_of_call(module, args, kwargs, output)
                output = output if lookups is None else site.observe(lookups, output)
                continue
            inputs = args[0] if args else next(iter(kwargs.values()))
            # Samples are read during backward. If autograd does not keep the input, the model is
            # free to overwrite it before then, as `x += layer(x)` does under autocast.
            is_kept = autograd_keeps_input(site.kind, module, inputs, output)
            output = site.observe(inputs, output, copy_inputs=not is_kept)
        return output


_shared: "weakref.WeakValueDictionary[Any, ModelHooks]" = weakref.WeakValueDictionary()


def hooks_of(model: nn.Module, coverage: Coverage) -> ModelHooks:
    """The hooks that all share who see this model's modules and layers alike."""
    _make_compiler_check_hooks()
    parts = model.modules(), model.parameters(), coverage.called, coverage.attentions
    key = (*(tuple(map(id, part)) for part in parts), len(coverage.layers))
    if (hooks := _shared.get(key)) is None:
        hooks = _shared[key] = ModelHooks(model, coverage)
    return hooks
