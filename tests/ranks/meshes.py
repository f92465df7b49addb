"""A small Llama and a mixture of experts, and the layouts that torch's styles give them."""

import contextlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional as F

WIDTH, HEAD_WIDTH, VOCABULARY = 16, 4, 23


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = [
            f(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        ]
        return self.o(
            F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        )


class GatedMLP(nn.Module):
    def __init__(self, hidden=22):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden, bias=False)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each expert gets a row for every token, which is zero if the token did not choose it."""

    def __init__(self, count, hidden=8):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(count, 2 * hidden, WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(count, WIDTH, hidden) / 4)
        self.mesh, self.has_own_tokens = None, False

    def compute(self, x):
        gate_up, down = (getattr(w, "to_local", lambda w=w: w)() for w in (self.gate_up, self.down))
        gate, up = x.bmm(gate_up.mT).chunk(2, -1)
        return (F.silu(gate) * up).bmm(down.mT)

    def forward(self, x):
        if self.mesh is None:
            return self.compute(x)
        if not self.has_own_tokens:  # All ranks have all tokens, and each serves its own experts.
            own = DTensor.from_local(x, self.mesh, [Replicate()]).redistribute(
                placements=[Shard(0)]
            )
            y = self.compute(own.to_local())
            form = {"shape": x.shape, "stride": x.contiguous().stride()}
            return DTensor.from_local(y, self.mesh, [Shard(0)], **form).full_tensor()
        ranks, group = self.mesh.size(), self.mesh.get_group()
        x = all_to_all_single_autograd(x.contiguous(), None, None, group) * 1
        y = self.compute(x.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2))
        y = y.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        return all_to_all_single_autograd(y.contiguous(), None, None, group) * 1


class Mixture(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count, bias=False), Experts(count)

    def forward(self, x):
        scores = self.router(x).flatten(0, 1).softmax(1)
        is_chosen = scores >= scores.topk(2).values[:, 1:]
        outputs = self.experts(x.flatten(0, 1) * is_chosen.T[:, :, None])
        return (outputs * (scores * is_chosen).T[:, :, None]).sum(0).view(x.shape)


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.first_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.second_norm, self.mlp = nn.RMSNorm(WIDTH), Mixture(experts) if experts else GatedMLP()

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


class Llama(nn.Module):
    def __init__(self, experts=0, depth=1):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(experts) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.double()

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens))))


class Layout(NamedTuple):
    """The sizes of a mesh's three axes, and what the last is used for."""

    replicas: int = 1
    shards: int = 1
    tensor: int = 1
    # With it, the embedding, the norms and the head are parallel too, and the loss is.
    sequence: bool = False
    experts: int = 0
    # Over how many ranks the experts are dealt out, with tokens sent to them. With 0, they are
    # dealt out over the tensor-parallel ranks, or just sharded as other weights are.
    expert_ranks: int = 0

    @property
    def batch_parts(self):
        return self.replicas * self.shards


def _tensor_parallel(model, mesh, sequence):
    rest = {"output_layouts": Shard(1)} if sequence else {}
    plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"}
    plan["attention.o"] = RowwiseParallel(**rest)
    if isinstance(model.blocks[0].mlp, GatedMLP):
        # A local output would lose its size, which 4 ranks do not divide.
        plan |= {f"mlp.{name}": ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
        plan["mlp.down"] = RowwiseParallel(**rest)
    if sequence:
        gather = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        plan |= {name: PrepareModuleInput(**gather) for name in ("attention", "mlp")}
        plan |= {name: SequenceParallel() for name in ("first_norm", "second_norm")}
        ends = {
            "tokens": RowwiseParallel(input_layouts=Replicate(), **rest),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        }
        parallelize_module(model, mesh, ends)
    for block in model.blocks:
        parallelize_module(block, mesh, plan)


def _deal_out(experts, mesh, has_own_tokens):
    experts.mesh, experts.has_own_tokens = mesh, has_own_tokens
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))


def _share_out(experts, mesh, layout):
    """Average their gradient over all ranks' tokens. Returns the weights that FSDP2 must leave."""
    if mesh.size() == 1:
        for weight in experts.parameters():
            weight.register_hook(lambda gradient: gradient / layout.batch_parts)
        return set(experts.parameters())
    # As in torchtitan, each expert is cut up once there are more ranks than experts.
    axis = Shard(int(layout.experts < dist.get_world_size()))
    fully_shard(experts, mesh=mesh, shard_placement_fn=lambda _: axis)
    experts.set_gradient_divide_factor(layout.batch_parts)
    experts.set_force_sum_reduction_for_comms(True)
    return set()


def laid_out(layout, depth=1):
    model, names = Llama(layout.experts, depth), ("replicas", "shards", "tensor")
    if layout.batch_parts * layout.tensor == 1:
        return model
    mesh = init_device_mesh("cpu", layout[:3], mesh_dim_names=names)
    if layout.tensor > 1:
        _tensor_parallel(model, mesh["tensor"], layout.sequence)
    if layout.expert_ranks:
        shape = dist.get_world_size() // layout.expert_ranks, layout.expert_ranks
        sparse = init_device_mesh("cpu", shape, mesh_dim_names=("others", "experts"))
    ignored = set()
    for experts in [block.mlp.experts for block in model.blocks if layout.experts]:
        if layout.expert_ranks:
            _deal_out(experts, sparse["experts"], has_own_tokens=True)
            ignored |= _share_out(experts, sparse["others"], layout)
        elif layout.tensor > 1:
            _deal_out(experts, mesh["tensor"], has_own_tokens=False)
    for part in (*model.blocks, model) if layout.batch_parts > 1 else ():
        data_mesh = mesh[names[:2] if layout.replicas > 1 else "shards"]
        fully_shard(part, mesh=data_mesh, ignored_params=ignored)
    return model


def tokens_of(step):
    return torch.randint(VOCABULARY, (8, 8), generator=torch.Generator().manual_seed(step))


def backward(model, layout, step):
    """Of this rank's part of one step's batch."""
    parts = tokens_of(step).chunk(layout.batch_parts)
    own = parts[dist.get_rank() // layout.tensor % len(parts)]
    with loss_parallel() if layout.sequence else contextlib.nullcontext():
        F.cross_entropy(model(own).flatten(0, 1), own.roll(1, 1).flatten()).backward()
