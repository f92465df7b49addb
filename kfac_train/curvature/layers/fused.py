"""Recognises fused projections, such as query, key and value in one weight, by their names."""

import re

import torch
from torch import Tensor, nn

from kfac_train.curvature.layers.kinds import BareWeight, Convolution, find_kind
from kfac_train.curvature.wrappers import plain_name, unwrap

_ATTENTION = re.compile(r"(^|_)(w?qkv|c_attn|query_key_value)(_|$)|^in_proj_weight$", re.IGNORECASE)
_PAIR = re.compile(r"(^|_)(gate_up|kv)(_|$)", re.IGNORECASE)
_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}
# These alternate their parts head by head, as every `query_key_value` but Falcon-7B's does, or are
# no pair at all. Their parts are no slices, so they stay whole. First by the projection's name:
_WHOLE_ROLES = re.compile(r"query_key_value|^(linear_q?kv|kv_[ab])(_|$)")
# And then by the import path of the class that holds it.
_WHOLE_IN = re.compile(
    r"\.(CodeGenAttention|MiniMaxLightningAttention|GptOssExperts|InternLM2\w*|DeepseekV4\w*)$"
    r"|^timm\.\w+\.(tiny_vit|efficientformer|halo_attn)\."
)


def _stays_whole(role: str, holder: nn.Module) -> bool:
    paths = [f"{base.__module__}.{base.__name__}" for base in type(holder).__mro__]
    if _WHOLE_ROLES.search(role) or any(map(_WHOLE_IN.search, paths)):
        return True
    # timm's attentions and GPT-BigCode's have a switch.
    switches = vars(holder)
    return bool(switches.get("head_first")) or (
        role == "c_attn" and not switches.get("multi_query", True)
    )


def parents_in(model: nn.Module) -> dict[nn.Module, nn.Module]:
    return {child: module for module in model.modules() for child in module.children()}


def piece_sizes(
    name: str, module: nn.Module, parent: nn.Module, outputs: int, inputs: int
) -> list[int]:
    """The output sizes of the projections in a module's parameter, or one size if it is not cut.

    This is a guess from the name and shape. A wrong split still gives a valid step.
    """
    *path, last = plain_name(name).split(".")
    role, holder = (path[-1], parent) if path and last == "weight" else (last, module)
    return [outputs] if _stays_whole(role, holder) else sizes_of_role(role, module, outputs, inputs)


def sizes_of_role(role: str, module: nn.Module, outputs: int, inputs: int) -> list[int]:
    """The pieces of a projection with this name, if they lie one after the other."""
    count = 1
    if _ATTENTION.search(role):
        if inputs < outputs < 3 * inputs and (outputs - inputs) % 2 == 0:
            # Keys and values have fewer heads than queries, or cross-attention has no queries.
            shared = (outputs - inputs) // 2
            return (
                [inputs] * 2
                if "c_attn" in role and shared * 2 == inputs
                else [inputs, shared, shared]
            )
        count = 3
    elif _PAIR.search(role):
        count = 2
    elif role.startswith(("weight_ih", "weight_hh")):
        count = next((n for base, n in _GATES.items() if isinstance(module, base)), 1)
    return [outputs // count] * count if outputs % count == 0 else [outputs]


def output_pieces(model: nn.Module) -> dict[Tensor, list[int]]:
    """For each fused weight of two dimensions, the sizes of its pieces along the outputs."""
    pieces, parents = {}, parents_in(model)
    for prefix, module in unwrap(model).named_modules():
        found = find_kind(module)
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight.ndim != 2 or (found and issubclass(found[1], Convolution)):
                continue
            stock = found and module._parameters.get("weight") is weight
            kind = found[1](module) if found and stock else BareWeight(module, weight)
            _, outputs, inputs = kind.weight_view(torch.empty(weight.shape, device="meta")).shape
            sizes = piece_sizes(name, module, parents.get(module, module), outputs, inputs)
            if len(sizes) > 1:
                pieces[weight] = sizes
    return pieces
