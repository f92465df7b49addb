"""`--tensor-parallel`: splitting a model's layers by the plan that it carries.

A plan is a `tp_plan` attribute as transformers' models have it, from patterns of module names to
names of styles. Each style is one of torch's.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from kfac_train.optimizer.job import shard_count
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.shards import is_sharded, local_part

_gathering = partial(ColwiseParallel, output_layouts=Replicate())
_splitting = partial(RowwiseParallel, input_layouts=Replicate())
STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    **dict.fromkeys(["colwise_gather_output", "colwise_rep", "embedding_colwise"], _gathering),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep", "embedding_rowwise"], _splitting),
    # A norm of each head. Whichever axis counts the heads, the ranks' gradients add up.
    "replicated_with_grad_allreduce": partial(
        SequenceParallel, sequence_dim=0, use_local_output=True
    ),
}
HEAD_COUNTS = "num_attention_heads", "num_key_value_heads"


def _planned(holder: nn.Module, plan: dict[str, str]) -> Iterator[tuple[str, Any, str]]:
    for name, part in (*holder.named_modules(), *holder.named_parameters()):
        if style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)):
            yield name, part, style


def _head_counts(holder: Any) -> list[int]:
    if config := getattr(holder, "config", None):
        return [count for name in HEAD_COUNTS if (count := getattr(config, name, None))]
    return [getattr(holder, "architecture", {}).get("heads", 0)]


def split_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    """In place. A weight that two modules share stays whole, as splitting would untie it."""
    holder: Any = next((m for m in model.modules() if getattr(m, "tp_plan", None)), None)
    flag = f"--tensor-parallel {mesh.size()}"
    if holder is None:
        raise UsageError(
            f"{flag} needs --model llama, or a model with a tp_plan, as many of Hugging Face's "
            "have. Use --parallel fsdp for this one"
        )
    for count in _head_counts(holder):
        if count % mesh.size():
            raise UsageError(f"{flag} does not divide the model's {count} attention heads")
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    planned = list(_planned(holder, holder.tp_plan))
    for name, part, style in planned:
        if style not in STYLES or not isinstance(part, nn.Module):
            raise UsageError(
                f"{flag} does not support the style {style!r} that the model's plan gives {name}. "
                "Use --parallel fsdp"
            )
        if style == "colwise" and len(part.weight) % mesh.size():  # type: ignore[arg-type]
            raise UsageError(f"{flag} does not divide the {len(part.weight)} outputs of {name}")  # type: ignore[arg-type]
    for _, module, style in planned:
        if all(uses[weight] == 1 for weight in module.parameters()):
            parallelize_module(module, mesh, STYLES[style](), src_data_rank=None)


@torch.no_grad()
def settle_gradients(parameters: Sequence[Tensor]) -> None:
    """Lay each gradient out as its parameter is. Some are partial sums, or whole on each rank."""
    for parameter in filter(is_sharded, parameters):
        if is_sharded(gradient := parameter.grad) and gradient.placements != parameter.placements:
            parameter.grad = gradient.redistribute(placements=parameter.placements)


@torch.no_grad()
def clip_gradients(parameters: Sequence[Tensor], limit: float) -> None:
    """As `clip_grad_norm_`, which takes no mixture of plain weights and different meshes."""
    present = [(p, local_part(p.grad)) for p in parameters if p.grad is not None]
    norms = torch._foreach_norm([gradient for _, gradient in present])
    squares = torch._foreach_mul(
        torch._foreach_pow(norms, 2),
        [shard_count(p) / distributed.world_size() for p, _ in present],
    )
    norm = distributed.summed(torch.stack(squares).sum()).sqrt()
    torch._foreach_mul_([gradient for _, gradient in present], (limit / (norm + 1e-6)).clamp_max(1))
