"""Ranks that are not plain replicas: strangers, replicas that drift, and ZeRO's parts."""

import pytest
import torch
import torch.distributed as dist
from oracles import assert_same
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from kfac_train import KFACOptimizer


def new_mlp(seed=0, widths=(12, 24, 24, 24, 4), bias=True):
    torch.manual_seed(seed)
    layers = [nn.Linear(*pair, bias=bias) for pair in zip(widths, widths[1:])]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1])


def backward(model, seed):
    x = torch.randn(64, 12, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()


def flat_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def check_clipping_strangers_work_alone(own_group):
    """Their gradients have equal norms, which must not pass for equal gradients."""
    found = []
    for group in (None, own_group):
        optimizer = KFACOptimizer(model := new_mlp(dist.get_rank()), process_group=group)
        for step in range(4):
            backward(model, step)
            assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3
            optimizer.step()
        found.append(flat_weights(model))
    assert_same(*found)


def check_replicas_that_drift_apart_raise():
    optimizer = KFACOptimizer(model := new_mlp())
    for step in range(3):
        backward(model, step)
        optimizer.step()
    before = flat_weights(model)
    backward(model, 10 + dist.get_rank())
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="gradients now differ.*process_group"):
        optimizer.step()
    assert_same(flat_weights(model), before)


def distance_moved(make_optimizer, **shape):
    model = DistributedDataParallel(new_mlp(**shape))
    optimizer, distance = make_optimizer(model), 0.0
    for step in range(12):
        before = flat_weights(model)
        backward(model, step * dist.get_world_size() + dist.get_rank())
        optimizer.step()
        distance += (flat_weights(model) - before).norm().item()
    return distance


def check_zero_redundancy_takes_the_steps_of_ddp():
    def zero(model):
        return ZeroRedundancyOptimizer(model.parameters(), KFACOptimizer, total_steps=12)

    # A lone matrix leaves all other ranks without parameters, and its bias is then a rank's all.
    for shape in ({}, {"widths": (12, 4)}, {"widths": (12, 4), "bias": False}):
        expected = distance_moved(lambda model: KFACOptimizer(model, total_steps=12), **shape)
        assert distance_moved(zero, **shape) == pytest.approx(expected, rel=0.1), shape


def check_join_is_refused():
    for first in (lambda model: model, lambda model: model.parameters()):
        optimizer = KFACOptimizer(first(model := DistributedDataParallel(new_mlp())))
        with pytest.raises(ValueError, match=r"DistributedDataParallel\.join"), model.join():
            backward(model, dist.get_rank())
            optimizer.step()
