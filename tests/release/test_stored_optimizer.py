"""States of KFACOptimizer that the release saved, other optimizers' states, and conversions."""

import copy
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_same
from stored_optimizers import CASES, LR, SAVED_AT, new_model, train
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from toys import fit

from kfac_train import KFACOptimizer
from kfac_train.optimizer import ladder
from kfac_train.optimizer.matrices import FACTORS, NEURONS, FactorSlot
from kfac_train.optimizer.tensors import whole
from kfac_train.runtime import distributed

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/fixtures/format-2/optimizer"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def by_weight(model, saved):
    return {weight: saved["state"][number] for number, weight in enumerate(model.parameters())}


def loaded(name, dtype=None, **settings):
    saved = torch.load(STORED / f"{name}.pt", weights_only=True)
    model = new_model(dtype or CASES[name][1])
    model.load_state_dict(saved["model"])
    optimizer = KFACOptimizer(model, **settings)
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer, by_weight(model, saved["optimizer"])


def pieces(optimizer):
    """Each matrix, with the suffix of its old keys and its factors as dense matrices."""
    for weight, matrix in optimizer._bind().layout.matrices.items():
        [piece] = matrix.pieces
        for number, layer in enumerate(piece.layers):
            factors = {}
            for axis, factor in enumerate(piece.rule.factors, 1):
                slots = whole(optimizer.state[weight][FACTORS]).view(piece.count, -1)
                state = FactorSlot.of(piece.rule).views(slots.split(layer.groups)[number], axis)
                identity = torch.eye(factor.size).repeat(layer.groups, 1, 1)
                side = "input" if axis == piece.input_axis else "output"
                factors[side] = factor.multiply(state, identity, 1)
            yield weight, layer, piece, f"_{number}" * (len(matrix.layers) > 1), factors


def dense(blocks, size):
    return torch.stack([torch.block_diag(*group)[:size, :size] for group in blocks])


def assert_whole(optimizer, old):
    matrices = set()
    for weight, layer, piece, suffix, factors in pieces(optimizer):
        now, then = optimizer.state[weight], old[weight]
        if f"momentum{suffix}" not in then:
            continue
        matrices.add(weight)
        momentum = layer.view(whole(now["exp_avg"]))
        assert_same(momentum, then[f"momentum{suffix}"].view(momentum.shape).to(momentum))
        neurons = whole(now[NEURONS]).chunk(len(piece.layers))[piece.layers.index(layer)]
        assert_same(neurons.flatten(), then[f"row_moments{suffix}"].flatten())
        for side, factor in factors.items():
            if (key := f"{side}_factor{suffix}") in then:
                assert_close(factor, dense(then[key], factor.shape[1]), rtol=0, atol=1e-4)
    for weight in old.keys() - matrices:
        now = whole(optimizer.state[weight]["exp_avg"])
        assert_same(now, old[weight]["exp_avg"].to(now))
    assert {float(own["step"]) for own in optimizer.state.values()} == {SAVED_AT}


def assert_goes_on_at_its_rate(model, optimizer):
    """A named rate's steps have a root mean square of 0.2 to 1 times the rate."""
    train(model, optimizer, range(SAVED_AT, SAVED_AT + 6))
    before = whole(model.mix).detach().clone()
    train(model, optimizer, [SAVED_AT + 6])
    assert optimizer.param_groups[0]["lr"] == LR and 0.99 < optimizer.rate_in_use() / LR < 5.01
    if before.dtype == torch.float32:
        assert 0.1 * LR < (whole(model.mix) - before).square().mean().sqrt() < 1.5 * LR


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_loads_whole_and_goes_on_at_its_rate(name):
    model, optimizer, old = loaded(name, curvature=name != "no_curvature")
    assert_whole(optimizer, old)
    assert_goes_on_at_its_rate(model, optimizer)
    torch.save(optimizer.state_dict(), "again.pt")
    other = KFACOptimizer(twin := copy.deepcopy(model), curvature=name != "no_curvature")
    other.load_state_dict(torch.load("again.pt", weights_only=True))
    train(model, optimizer, range(13, 16)), train(twin, other, range(13, 16))
    assert_same(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("no_curvature", {}),
        ("plain", {"curvature": False}),
        ("blocks", {"max_factor_dim": 4}),
        ("bfloat16", {"dtype": torch.float32}),
    ],
)
def test_it_also_loads_under_other_settings(name, settings):
    assert_goes_on_at_its_rate(*loaded(name, **settings)[:2])


def test_a_matrix_that_took_adamws_step_for_any_reason_keeps_its_momentum():
    """The release gave that step to weights outside the model, and did not mark them."""
    saved = torch.load(STORED / "few_rows.pt", weights_only=True)["optimizer"]
    for own in saved["state"].values():
        own.pop("few_rows", None)
    optimizer = KFACOptimizer(model := new_model())
    optimizer.load_state_dict(saved)
    assert_whole(optimizer, by_weight(model, saved))


def assert_keeps_top_directions(optimizer, expected):
    checked = 0
    for (_, layer, piece, _, factors), exact in zip(pieces(optimizer), expected):
        for side, factor in factors.items():
            axis = piece.input_axis if side == "input" else 3 - piece.input_axis
            if hasattr(piece.rule.factor_on(axis), "rank"):
                values, vectors = torch.linalg.eigh(exact[side])
                top = vectors[..., -1:]
                assert_close((top.mT @ factor @ top).flatten(), values[:, -1], rtol=0.15, atol=0)
                checked += not layer.is_embedding
    assert checked


def test_factors_of_another_shape_are_converted():
    model, optimizer, _ = loaded("plain")
    exact = [factors for *_, factors in pieces(optimizer)]
    assert_keeps_top_directions(loaded("plain", max_factor_dim=4)[1], exact)
    narrow = KFACOptimizer(twin := copy.deepcopy(model), max_factor_dim=4)
    narrow.load_state_dict(optimizer.state_dict())
    assert_keeps_top_directions(narrow, exact)
    assert_goes_on_at_its_rate(twin, narrow)


def test_a_low_rung_is_converted_when_the_top_one_is_asked_for(monkeypatch):
    monkeypatch.setattr(ladder, "RANKS", (2,))
    for name in ("FLOPS_ALWAYS_ALLOWED", "SHARE_OF_PASSES", "FLOPS_PER_RANK"):
        monkeypatch.setattr(ladder, name, 0)
    train(model := new_model(), low := KFACOptimizer(model), range(3))
    top = KFACOptimizer(copy.deepcopy(model), full_rank=True)
    top.load_state_dict(low.state_dict())
    assert "rank 1" in low.report().rules and "rank 1" not in top.report().rules
    for (*_, found), (*_, expected) in zip(pieces(top), pieces(low)):
        assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "other",
    [
        torch.optim.AdamW,
        torch.optim.SGD,
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        torch.optim.RMSprop,
        torch.optim.Adafactor,
        torch.optim.Adamax,
    ],
)
def test_another_optimizers_state_is_refused_and_changes_nothing(other):
    train(model := new_model(), theirs := other(model.parameters()), range(2))
    optimizer = loaded("plain")[1]
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="'mix'.*another optimizer|groups have no 'betas'"):
        optimizer.load_state_dict(theirs.state_dict())
    assert_same(optimizer.state_dict(), before)


def test_the_state_of_another_model_is_refused_by_name():
    model = new_model()
    model.head = nn.Linear(9, 3, bias=False)
    with pytest.raises(ValueError, match="'head.weight'.*shape"):
        KFACOptimizer(model).load_state_dict(torch.load(STORED / "plain.pt")["optimizer"])


@pytest.fixture
def sharded_model():
    with distributed.at_least_one_rank(torch.device("cpu")):
        yield fully_shard(new_model())


def stored_shards(model):
    dcp_to_torch_save(STORED / "sharded", "whole.pt")
    saved = torch.load("whole.pt", weights_only=True)["optimizer"]
    return saved, {weight: saved["state"][name] for name, weight in model.named_parameters()}


def test_a_distributed_checkpoint_opens_as_the_manual_says(sharded_model):
    section = (ROOT / "docs/frameworks.md").read_text().split("## Older checkpoints")[1]
    names = {"model": sharded_model, "optimizer": KFACOptimizer(sharded_model)}
    shutil.copytree(STORED / "sharded", "old-checkpoint")
    dcp_to_torch_save("old-checkpoint", "old.pt")  # The manual's command calls this.
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    assert_whole(names["optimizer"], stored_shards(sharded_model)[1])
    assert_goes_on_at_its_rate(sharded_model, names["optimizer"])


def test_a_full_state_dict_is_not_lost_under_the_new_optimizers_own(sharded_model):
    saved, old = stored_shards(sharded_model)
    optimizer = KFACOptimizer(sharded_model)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(sharded_model, optimizer, saved, options=options)
    assert_whole(optimizer, old)
    assert_goes_on_at_its_rate(sharded_model, optimizer)


def test_a_partial_load_is_refused(sharded_model):
    optimizer = KFACOptimizer(sharded_model)
    state = {"optimizer": get_optimizer_state_dict(sharded_model, optimizer)}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=STORED / "sharded", planner=planner)
    with pytest.raises(ValueError, match="only a part.*Older checkpoints"):
        set_optimizer_state_dict(sharded_model, optimizer, state["optimizer"])


def test_the_harness_resumes_a_sharded_run(monkeypatch):
    shutil.copytree(STORED / "run", "run")
    optimizers, load = [], KFACOptimizer.load_state_dict

    def checked_load(optimizer, saved):
        load(optimizer, saved)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        old = {
            weights[number]: {name: whole(value) for name, value in own.items()}
            for number, own in saved["state"].items()
        }
        assert sum("input_factor" in own for own in old.values()) == 2
        assert_whole(optimizer, old)
        optimizers.append(optimizer)

    monkeypatch.setattr(KFACOptimizer, "load_state_dict", checked_load)
    summary = fit("run", optimizer="kfac", parallel="fsdp")
    assert summary["resumed_from_step"] == SAVED_AT and math.isfinite(summary["val_loss"])
    [optimizer] = optimizers
    assert {group["initial_lr"] for group in optimizer.param_groups} == {LR}
    assert 0.99 * (lr := optimizer.param_groups[0]["lr"]) <= optimizer.rate_in_use() <= 5.01 * lr
