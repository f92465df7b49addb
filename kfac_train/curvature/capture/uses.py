"""Gathers samples for weights that are used by a function call, outside any known layer.

Calls are watched only in steps that gather statistics, and only in eager code.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kfac_train.curvature.capture.calls import (
    PARSERS,
    BagCall,
    ConvolutionCall,
    GroupedCall,
    LinearCall,
    LookupCall,
    WeightUse,
)
from kfac_train.curvature.capture.recorder import UNUSUAL_USE, USE, Recorder
from kfac_train.curvature.capture.statistics import Place
from kfac_train.curvature.capture.taps import can_tap, tap_unsaved
from kfac_train.curvature.layers.bags import unpacked
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.shards import is_sharded, local

# We trace an operand back through casts, masks and normalisations for this many autograd nodes.
MAX_NODES = 32
# A tensor that has passed through one of these nodes is an activation, not a weight.
_LAYER_NODES = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "Embedding", "Index", "_Tap")


class _Submatrix(NamedTuple):
    """The part of a layer's matrix that one call uses, with its first output and input index."""

    place: Place
    output_start: int
    input_start: int

    def margins(self, layer: Layer) -> list[tuple[int, int]]:
        """(first feature, the layer's width) for the call's inputs, and then for its outputs."""
        margins = [(self.input_start, layer.inputs), (self.output_start, layer.outputs)]
        return margins[:: -1 if self.place.transposed else 1]


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _leaves_behind(tensor: Tensor) -> list[Tensor]:
    """The parameters that a tensor was computed from, or none if it is an activation."""
    if tensor.grad_fn is None:
        return [tensor] if isinstance(tensor, nn.Parameter) else []
    nodes: list[Any] = [tensor.grad_fn]
    for node in nodes:
        if len(nodes) > MAX_NODES or node.name().startswith(_LAYER_NODES):
            return []
        nodes += {after for after, _ in node.next_functions if after and after not in nodes}
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _shard_behind(tensor: Any) -> tuple[Tensor, Tensor] | None:
    """The parameter behind an operand, and the local tensor of its shape that the operand views.

    The `_base` of `weight.to_local()` tells neither, as FSDP2 keeps it in a flat buffer.
    """
    if not isinstance(tensor, Tensor) or not tensor.requires_grad or tensor.layout != torch.strided:
        return None
    found = []
    for leaf in _leaves_behind(tensor):
        is_view = torch._C._is_alias_of(local(tensor), local(leaf))  # type: ignore[attr-defined]
        base = local(leaf if is_view else _base(tensor))
        if leaf.ndim > 1 and base.shape == local(leaf).shape:
            found.append((leaf, base))
    return found[0] if len(found) == 1 else None


def _as_view_of(base: Tensor, used: Tensor) -> Tensor:
    """A tensor without data that lies in its own `_base` as `used` lies in `base`."""
    blank = torch.empty_strided(base.shape, base.stride(), device="meta")
    offset = used.storage_offset() - base.storage_offset()
    return blank.as_strided(used.shape, used.stride(), offset)


def _submatrix(layer: Layer, base: Tensor, used: Tensor) -> _Submatrix | None:
    """Locate `used` in the layer's matrix. Both are views of `base`, so strides tell where."""
    whole = layer.view(base)
    whole = whole.squeeze(tuple(range(2, whole.ndim - 1)))
    if whole.ndim != 3:
        return None
    storage = layer.kind.weight_view(base) if layer.piece else whole
    origin = used.storage_offset() - storage.storage_offset()
    for transposed in (False, True):
        view = used.mT if transposed else used
        if any(n > 1 and a != b for n, a, b in zip(view.shape, view.stride(), whole.stride())):
            continue
        starts, rest = [0, 0, 0], int(origin)
        for axis in sorted(range(3), key=whole.stride, reverse=True):
            if storage.shape[axis if axis < 2 else -1] > 1:
                starts[axis], rest = divmod(rest, whole.stride(axis))
        starts[1] -= layer.piece.start if layer.piece else 0
        inside = all(0 <= starts[a] <= whole.shape[a] - view.shape[a] for a in (0, 2))
        if inside and not rest and -view.shape[1] < starts[1] < whole.shape[1]:
            groups = slice(starts[0], starts[0] + len(view))
            return _Submatrix(Place(groups, transposed), starts[1], starts[2])
    return None


def _to_width(samples: Tensor, start: int, features: int) -> Tensor:
    """Pad or crop samples whose first feature is `start` to the layer's full width."""
    margins = start, features - start - samples.shape[-1]
    return F.pad(samples, margins) if any(margins) else samples


class WeightUseMode(TorchFunctionMode):
    """A torch function mode that taps the output of each call that uses a watched weight."""

    def __init__(
        self, is_muted: Callable[[], bool], after_use: Callable[[Tensor | None, Tensor], Tensor]
    ) -> None:
        """`after_use` gets the weight that a call used and its output, which it may replace."""
        super().__init__()
        self._is_muted, self._after_use = is_muted, after_use
        self._watched: dict[Recorder, Collection[Layer]] = {}
        self._shapes: set[torch.Size] = set()
        self.has_shards = False
        self._by_parameter: dict[int, list[tuple[Recorder, Layer]]] = {}

    def watch(self, recorder: Recorder, layers: Collection[Layer]) -> None:
        self._watched.pop(recorder, None)
        if layers:
            self._watched[recorder] = list(layers)
            self._shapes.update(layer.weight_shape for layer in layers)
        self._by_parameter = {}
        self.has_shards |= recorder.keeps_samples

    def is_watching(self) -> bool:
        return bool(self._watched)

    def pause(self) -> bool:
        """Leave the mode if it is the innermost, and say whether it was."""
        count = torch._C._len_torch_function_stack()
        if count and torch._C._get_function_stack_at(count - 1) is self:
            torch._C._pop_torch_function_stack()
            return True
        return False

    def _layers_of(self, parameter: Tensor) -> list[tuple[Recorder, Layer]]:
        known = self._by_parameter.get(id(parameter), ())
        if not any(recorder.live_weight(layer) is parameter for recorder, layer in known):
            # FSDP swaps in the gathered parameters during a module's forward pass.
            self._by_parameter = defaultdict(list)
            for recorder, layers in self._watched.items():
                for layer in layers:
                    self._by_parameter[id(recorder.live_weight(layer))].append((recorder, layer))
        return self._by_parameter.get(id(parameter), [])

    def _parameter_behind(self, tensor: Any) -> Tensor | None:
        """The one parameter that this tensor is a view of or was computed from, if any."""
        if not isinstance(tensor, Tensor) or not tensor.requires_grad:
            return None
        base = _base(tensor)
        if base.shape not in self._shapes or base.layout != torch.strided:
            return None
        found = [leaf for leaf in _leaves_behind(base) if leaf.shape == base.shape]
        return found[0] if len(found) == 1 else None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or function not in PARSERS or self._is_muted():
            return output
        if not can_tap(output) or not output.requires_grad or not output.numel():
            return output
        if self.has_shards:
            return self._tap_shards(PARSERS[function], (args, kwargs or {}), output)
        parameters: list[Tensor] = []

        def is_weight(operand: Any) -> bool:
            if (parameter := self._parameter_behind(operand)) is not None:
                parameters.append(parameter)
            return parameter is not None

        for use in PARSERS[function](is_weight, *args, **(kwargs or {})):
            for recorder, layer in self._layers_of(parameters[-1]):
                with torch.no_grad():
                    record = _UseRecorder(recorder).prepare(layer, use, output)
                if record is not None:
                    output = tap_unsaved(output, record)
        if not parameters:
            return output
        layers = self._layers_of(parameters[-1])
        return self._after_use(layers[0][1].weight if layers else None, output)

    def _tap_shards(self, parse: Any, arguments: Any, output: Tensor) -> Tensor:
        """The same for a sharded model, whose calls are read as this rank computes them."""
        given = {id(local(value)): value for value in tree_leaves(arguments)}
        args, kwargs = tree_map_only(Tensor, local, arguments)
        weights: list[tuple[Tensor, Tensor, bool]] = []

        def is_weight(operand: Any) -> bool:
            if found := _shard_behind(operand := given.get(id(operand), operand)):
                weights.append((*found, is_sharded(operand)))
            return found is not None

        for use in parse(is_weight, *args, **kwargs):
            parameter, base, is_whole = weights[-1]
            use = use._replace(weight=_as_view_of(base, use.weight))
            for recorder, layer in self._layers_of(parameter):
                own_use, part = use, cast(Any, recorder)
                if recorder.keeps_samples:
                    if (part := part.of_part(layer)) is None:
                        continue
                    layer = part.layer
                    if isinstance(use, LookupCall) and not is_whole:
                        own_use = use._replace(tokens=part.as_in_whole_table(use.tokens))
                with torch.no_grad():
                    record = _UseRecorder(part).prepare(layer, own_use, local(output))
                if record is not None:
                    output = tap_unsaved(output, record)
        if not weights:
            return output
        layers = self._layers_of(weights[-1][0])
        return self._after_use(layers[0][1].weight if layers else None, output)


class _UseRecorder(NamedTuple):
    """Makes the callbacks that give a recorder the samples of a function call."""

    recorder: Recorder

    def prepare(
        self, layer: Layer, use: WeightUse, output: Tensor
    ) -> Callable[[Tensor], None] | None:
        """Return the callback for backward. Inputs are sampled now, so the rest can be freed."""
        recorder, base = self.recorder, _base(use.weight)
        source = USE if isinstance(use, LookupCall | BagCall) == layer.is_embedding else UNUSUAL_USE
        begin = partial(recorder.begin, layer, recorder.live_weight(layer), source, recorder.batch)
        if isinstance(use, LookupCall | BagCall):
            part = _submatrix(layer, base, use.weight.T[None])
            if part is None or layer.piece or layer.groups > 1 or use.weight.numel() < base.numel():
                return None
            if isinstance(use, BagCall):
                return partial(self._record_bags, begin, use.lookups, part.place.transposed)
            tokens, transposed = use.tokens.detach(), part.place.transposed
            return partial(self._record_lookup, begin, tokens, use.padding_idx, transposed)
        if isinstance(use, ConvolutionCall):
            return self._prepare_convolution(layer, use, output, begin)
        if isinstance(use, GroupedCall):
            return self._prepare_grouped(layer, use, begin)
        return self._prepare_linear(layer, use, begin)

    def _record_lookup(
        self, begin: Any, tokens: Tensor, padding_idx: int | None, transposed: bool, grad: Tensor
    ) -> None:
        if statistics := begin(grad, tokens.numel(), len(tokens) if tokens.ndim else 1):
            index = self.recorder.use_sampler.pick(tokens.numel(), grad.device)
            samples = self.recorder.unscaled(grad.reshape(tokens.numel(), -1))
            statistics.add_lookup(tokens.flatten(), samples, index, padding_idx, transposed)

    def _record_bags(self, begin: Any, lookups: Tensor, transposed: bool, grad: Tensor) -> None:
        tokens, *bags = unpacked(lookups)
        if statistics := begin(grad, len(tokens), len(grad)):
            index = self.recorder.use_sampler.pick(len(tokens), grad.device)
            samples = self.recorder.unscaled(grad)
            statistics.add_lookup(tokens, samples, index, None, transposed, bags)

    def _prepare_convolution(
        self, layer: Layer, use: ConvolutionCall, output: Tensor, begin: Any
    ) -> Callable[[Tensor], None] | None:
        kind, whole = use.kind, layer.kind.weight_view(_base(use.weight))
        if (
            use.weight.shape != layer.weight_shape
            or kind.weight_view(use.weight).shape != whole.shape
        ):
            return None
        total, examples = kind.count_rows(output), len(use.inputs)
        index = self.recorder.use_sampler.pick(total, output.device)
        shape = len(index), layer.groups, -1
        inputs = kind.input_rows(use.inputs, output, index).reshape(shape).transpose(0, 1)

        def record(grad: Tensor) -> None:
            if statistics := begin(grad, total, examples):
                samples = kind.output_rows(inputs, grad, index).reshape(shape).transpose(0, 1)
                samples = self.recorder.unscaled(samples[:, :, layer.piece or slice(None)])
                statistics.add_samples(inputs, samples, total / len(index), False, Place())

        return record

    def _prepare_linear(
        self, layer: Layer, use: LinearCall, begin: Any
    ) -> Callable[[Tensor], None] | None:
        part = _submatrix(layer, _base(use.weight), use.weight)
        if part is None or use.inputs.layout != torch.strided or use.inputs.is_nested:
            return None
        groups, outputs, features = use.weight.shape
        if use.inputs.shape[-1] != features or (groups > 1 and use.inputs.shape[-2] != groups):
            return None
        input_margins, output_margins = part.margins(layer)
        total, examples = use.inputs.numel() // (groups * features), len(use.inputs)
        in_sequence, arrange = use.inputs.ndim > 2, use.arrange_output
        index = self.recorder.use_sampler.pick(total, use.inputs.device)
        inputs = use.inputs.reshape(total, groups, features).index_select(0, index).transpose(0, 1)

        def record(grad: Tensor) -> None:
            if grad.numel() != total * groups * outputs:  # The result was broadcast.
                return
            if statistics := begin(grad, total * groups / layer.groups, examples):
                samples = arrange(grad).reshape(total, groups, outputs).index_select(0, index)
                statistics.add_samples(
                    _to_width(inputs, *input_margins),
                    _to_width(self.recorder.unscaled(samples.transpose(0, 1)), *output_margins),
                    total / len(index),
                    in_sequence,
                    part.place,
                )

        return record

    def _prepare_grouped(
        self, layer: Layer, use: GroupedCall, begin: Any
    ) -> Callable[[Tensor], None] | None:
        if (part := _submatrix(layer, _base(use.weight), use.weight)) is None:
            return None
        input_margins, output_margins = part.margins(layer)
        total = len(use.inputs)
        index, weights = self.recorder.use_sampler.pick_in_groups(use.ends, total)
        inputs = use.inputs[index]

        def record(grad: Tensor) -> None:
            if statistics := begin(grad, total / layer.groups, total):
                samples = self.recorder.unscaled(grad[index])
                # grouped_mm leaves its output uninitialised past the last group.
                samples = (samples * weights.sqrt()).where(weights > 0, 0)
                kept = inputs.where(weights > 0, 0)
                placed = _to_width(kept, *input_margins), _to_width(samples, *output_margins)
                statistics.add_samples(*placed, 1.0, True, part.place)

        return record
