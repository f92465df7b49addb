"""Support for nn.MultiheadAttention, whose projections are not module calls that we can hook."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_train.curvature.layers.kinds import LayerKind, copy_of_input

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_FUNCTION_ATTRIBUTES = (
    *functools.WRAPPER_ASSIGNMENTS,
    "__code__",
    "__globals__",
    "__closure__",
    "__defaults__",
    "__kwdefaults__",
)


class InProjection(LayerKind):
    """The query, key or value third of the input projection."""

    def __init__(self, module: nn.MultiheadAttention, position: int) -> None:
        self.module = module
        self._packed = module.in_proj_weight is not None
        self._part = slice(position * module.embed_dim, (position + 1) * module.embed_dim)
        name = "in_proj" if self._packed else PROJECTIONS[position]
        self.weight = getattr(module, f"{name}_weight")
        self.bias = module.in_proj_bias

    def weight_view(self, weight: Tensor) -> Tensor:
        return (weight[self._part] if self._packed else weight)[None]

    def bias_view(self, bias: Tensor) -> Tensor:
        return bias[self._part]


def has_stock_forward(module: nn.MultiheadAttention) -> bool:
    """Whether `ObservedAttention` can stand in for this module's forward."""
    own = vars(module).get("forward")
    return type(module).forward is nn.MultiheadAttention.forward and (
        own is None
        or isinstance(own, ObservedAttention)
        # A copy of an attached model holds the stock method as an instance attribute.
        or getattr(own, "__func__", getattr(own, "func", None)) is nn.MultiheadAttention.forward
    )


class ObservedAttention:
    """Replaces one module's `forward`, and passes each projection's output through `observe`.

    In steps that gather statistics, it applies the projections itself and calls torch's attention
    with identity weights. Masks, dropout and all other options are still handled by torch.
    """

    def __init__(
        self,
        module: nn.MultiheadAttention,
        is_wanted: Callable[[Tensor], bool],
        observe: Callable[[int, Tensor, Tensor], Tensor],
    ) -> None:
        self.module = module
        self.is_wanted = is_wanted
        self.observe = observe
        functools.update_wrapper(self, nn.MultiheadAttention.forward, _FUNCTION_ATTRIBUTES)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pose as the stock function, because torch.jit.script reads a forward's source."""
        return ObservedAttention if torch.compiler.is_compiling() else types.FunctionType

    def install(self) -> None:
        if has_stock_forward(self.module):  # Someone may have wrapped it since we were made.
            vars(self.module)["forward"] = self

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets the stock forward."""
        return getattr, (self.module, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if self.is_wanted(args[0] if args else kwargs["query"]):
            return self._forward(*args, **kwargs)
        return nn.MultiheadAttention.forward(self.module, *args, **kwargs)

    def _forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        module = self.module
        swap = module.batch_first and query.ndim == 3

        def swapped(tensor: Tensor) -> Tensor:
            return tensor.transpose(0, 1) if swap else tensor

        # We compute the same products as torch, so that even the rounding is the same.
        q = swapped(query)
        k = q if key is query else swapped(key)
        v = k if value is key else swapped(value)
        if query.ndim == 2:  # torch unsqueezes unbatched inputs, and then treats them as distinct.
            k, v = k.view_as(k), v.view_as(v)
        if module.in_proj_weight is None:
            weights = [getattr(module, f"{name}_weight") for name in PROJECTIONS]
            biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
            outputs = [F.linear(*parts) for parts in zip((q, k, v), weights, biases)]
        else:
            outputs = F._in_projection_packed(q, k, v, module.in_proj_weight, module.in_proj_bias)  # type: ignore[attr-defined]
        # The model may change its inputs in place before backward, so each is copied once.
        sources = [copy_of_input(query, outputs[0])]
        sources.append(sources[0] if key is query else copy_of_input(key, outputs[1]))
        sources.append(sources[1] if value is key else copy_of_input(value, outputs[2]))
        projected = [
            swapped(self.observe(position, sources[position], swapped(output)))
            for position, output in enumerate(outputs)
        ]
        identity = torch.eye(module.embed_dim, dtype=outputs[0].dtype, device=query.device)
        mixed, attention = F.multi_head_attention_forward(
            projected[0],
            projected[1],
            projected[2],
            embed_dim_to_check=module.embed_dim,
            num_heads=module.num_heads,
            in_proj_weight=None,
            in_proj_bias=None,
            bias_k=module.bias_k,
            bias_v=module.bias_v,
            add_zero_attn=module.add_zero_attn,
            dropout_p=module.dropout,
            out_proj_weight=identity,
            out_proj_bias=None,
            training=module.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=True,
            q_proj_weight=identity,
            k_proj_weight=identity,
            v_proj_weight=identity,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        output = F.linear(mixed, module.out_proj.weight, module.out_proj.bias)
        output = self.observe(len(PROJECTIONS), mixed, output)
        return swapped(output), attention
