"""Recognises fused projections, such as query, key and value in one weight, by their names."""

import re

import torch
from torch import Tensor, nn

from kfac_train.curvature.layers.kinds import BareWeight, Convolution, find_kind
from kfac_train.curvature.wrappers import plain_name, unwrap

_ATTENTION = re.compile(r"(^|_)(w?qkv|c_attn|query_key_value)(_|$)|^in_proj_weight$", re.IGNORECASE)
_PAIR = re.compile(r"(^|_)(gate_up|kv)(_|$)", re.IGNORECASE)
_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}


def piece_sizes(name: str, module: nn.Module, outputs: int, inputs: int) -> list[int]:
    """The output sizes of the projections in a parameter, or one size if it is not fused.

    This is a guess from the name and shape. A wrong split still gives a valid step.
    """
    *path, last = plain_name(name).split(".")
    role = path[-1] if path and last == "weight" else last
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
    pieces = {}
    for prefix, module in unwrap(model).named_modules():
        found = find_kind(module)
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight.ndim != 2 or (found and issubclass(found[1], Convolution)):
                continue
            stock = found and module._parameters.get("weight") is weight
            kind = found[1](module) if found and stock else BareWeight(module, weight)
            _, outputs, inputs = kind.weight_view(torch.empty(weight.shape, device="meta")).shape
            if len(sizes := piece_sizes(name, module, outputs, inputs)) > 1:
                pieces[weight] = sizes
    return pieces
