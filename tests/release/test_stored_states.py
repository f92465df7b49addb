"""States of KFACOptimizer that version 0.2 saved open whole, and go on as they were going."""

import copy
import re
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from stored_states import (
    CASES,
    SAVED_AT,
    TOTAL_STEPS,
    loss_of,
    new_model,
    new_optimizer,
    next_step,
    train,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard

from kfac_train.runtime import distributed

STORED = Path(__file__).parents[1] / "fixtures/format-3/optimizer"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def read(case):
    return torch.load(STORED / f"{case}.pt", weights_only=True)


def resumed(case, saved):
    optimizer, scheduler = new_optimizer(case, model := new_model(case))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    if scheduler:
        scheduler.load_state_dict(saved["scheduler"])
    return model, optimizer, scheduler


def assert_momentum_and_count(model, optimizer, stored):
    for weight, then in zip(model.parameters(), stored, strict=True):
        now = optimizer.state[weight]
        momentum = getattr(now["exp_avg"], "full_tensor", now["exp_avg"].clone)()
        assert_same(momentum.float(), then["exp_avg"].float())
        assert float(now["step"]) == SAVED_AT


def assert_goes_on(model, optimizer, scheduler, stored_step):
    """The rule may change between releases, so a step's length is held only loosely."""
    before = loss_of(model, seed=-1, count=512).item()
    for name, step in next_step(model, optimizer, scheduler).items():
        if step.ndim > 1:
            assert 1 / 3 < step.norm() / stored_step[name].norm() < 3, name
    train(model, optimizer, scheduler, range(SAVED_AT + 1, TOTAL_STEPS))
    assert loss_of(model, seed=-1, count=512) < 0.8 * before


@pytest.mark.parametrize("case", CASES)
def test_a_state_keeps_its_momentum_and_goes_on_learning_at_its_pace(case):
    model, optimizer, scheduler = resumed(case, saved := read(case))
    assert_momentum_and_count(model, optimizer, saved["optimizer"]["state"].values())
    assert_goes_on(model, optimizer, scheduler, saved["next_step"])


@pytest.mark.parametrize("case", [case for case in CASES if case != "bfloat16"])
def test_the_stored_factors_shape_the_next_step(case):
    def cosine(saved):
        step = next_step(*resumed(case, saved))
        name = "query_key_value.weight" if case == "by_head" else "qkv.weight"
        return torch.cosine_similarity(step[name].flatten(), saved["next_step"][name].flatten(), 0)

    without = read(case)
    for own in without["optimizer"]["state"].values():
        if "factors" in own:
            own["factors"].zero_()
    # The stored step was made with another damping, and in one case with other pieces too.
    assert cosine(read(case)) > max(0.7 if case == "by_head" else 0.9, cosine(without) + 0.01)


@pytest.mark.parametrize("case", ["bag", "by_head"])
def test_a_state_that_is_assigned_is_converted_as_one_that_is_loaded(case):
    saved = read(case)
    optimizer, _ = new_optimizer(case, model := new_model(case))
    model.load_state_dict(saved["model"])
    optimizer.state.update(zip(model.parameters(), read(case)["optimizer"]["state"].values()))
    assert_same(next_step(model, optimizer, None), next_step(*resumed(case, saved)))


def test_a_low_rung_is_kept():
    rules = [resumed(case, read(case))[1].report().rules for case in ("low_rung", "automatic")]
    assert "rank 5" in rules[0] and "rank 5" not in rules[1]


def test_a_distributed_checkpoint_of_two_ranks_opens_on_one_as_the_manual_says():
    dcp_to_torch_save(STORED / "sharded", "old.pt")
    saved = torch.load("old.pt", weights_only=True)
    stored = copy.deepcopy(saved["optimizer"]["state"])
    with distributed.at_least_one_rank(torch.device("cpu")):
        optimizer, _ = new_optimizer("automatic", model := fully_shard(new_model("automatic")))
        manual = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
        steps = re.search(r"## Older checkpoints.*?```python\n(.*?)```", manual, re.DOTALL)[1]
        exec(steps, {"model": model, "optimizer": optimizer})
        names = dict(model.named_parameters())
        assert_momentum_and_count(model, optimizer, [stored[name] for name in names])
        step = torch.load(STORED / "sharded-next-step.pt", weights_only=True)
        assert_goes_on(model, optimizer, None, step)
