"""How much work KFACOptimizer gives each matrix."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracles import assert_same, wavy
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config

from kfac_train import KFACOptimizer
from kfac_train.optimizer import effort

FEW_ROWS = "they take AdamW's step"


@pytest.fixture
def no_allowance(monkeypatch):
    """So that a tiny model is judged as a large one would be."""
    monkeypatch.setattr(effort, "STEP_FLOPS_ALWAYS_ALLOWED", 0)


def pooled_net():
    """Its convolution has 400 rows for an image, and its linear layers one."""
    torch.manual_seed(0)
    pooled = [nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    return nn.Sequential(*pooled, nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).double()


def train(model, optimizer, steps):
    for step in steps:
        images = torch.randn(4, 1, 22, 22, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        wavy(model(images.double())).backward()
        optimizer.step()
    return model.state_dict()


def after_one_step(model, inputs, **settings):
    optimizer = KFACOptimizer(model, **settings)
    output = model(inputs)
    getattr(output, "logits", output).sum().backward()
    optimizer.step()
    return optimizer.report()


def test_fewer_rows_for_each_weight_mean_fewer_refreshes():
    with torch.device("meta"):
        few, many = (after_one_step(nn.Linear(512, 8), torch.empty(n, 512)) for n in (4, 300_000))
    assert "every 80 steps" in few.effort and "every 20 steps" in many.effort
    assert few.covered_share > 0.99


def test_a_large_model_takes_adams_step_only_on_a_small_batch_and_unasked():
    def covered(rows, **settings):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(8)))
            return after_one_step(model, torch.empty(rows, 768), **settings).covered_share

    with pytest.warns(UserWarning, match=f"100% of the weights, so {FEW_ROWS}"):
        assert covered(512) == 0
    assert covered(8192) > 0.99 and covered(512, update_freq=10) > 0.99
    assert covered(512, adam_for_few_rows=False) > 0.99 and covered(512, curvature=False) > 0.99


def test_matrices_with_few_rows_take_adamws_step(no_allowance):
    model = pooled_net()
    optimizer = KFACOptimizer(model, 0.01, weight_decay=0.1)
    other = copy.deepcopy(model[3:])
    adamw = torch.optim.AdamW(other.parameters(), 0.01, (0.9, 0.99), weight_decay=0.1)

    def follow(*_):
        for theirs, ours in zip(other.parameters(), model[3:].parameters()):
            theirs.grad = ours.grad.clone()
        adamw.step()

    optimizer.register_step_pre_hook(follow)
    with pytest.warns(UserWarning, match=FEW_ROWS) as said:
        train(model, optimizer, range(4))
    assert len(said) == 1
    assert_close(model[3:].state_dict(), other.state_dict())
    report = optimizer.report()
    assert [row.name for row in report.layers if row.preconditioned] == ["0"]
    assert "left to AdamW: too few rows" in str(report)
    held = sum(getattr(t, "nbytes", 0) for s in optimizer.state.values() for t in s.values())
    assert held == pytest.approx(report.memory_bytes, rel=1e-3)


@pytest.mark.filterwarnings(f"ignore:.*{FEW_ROWS}")
@pytest.mark.parametrize("skip_layers", [[], ["Conv2d"]])
@pytest.mark.parametrize("saved_at", [1, 3])
@pytest.mark.parametrize("after_empty_step", [False, True])
def test_the_choice_survives_a_resume_and_a_copy(
    no_allowance, skip_layers, saved_at, after_empty_step
):
    def new():
        optimizer = KFACOptimizer(model := pooled_net(), 0.01, skip_layers=skip_layers)
        if after_empty_step:
            get_state_dict(model, optimizer)
        return model, optimizer

    model, optimizer = new()
    weights = copy.deepcopy(train(model, optimizer, range(saved_at)))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    copied = copy.deepcopy((model, optimizer))
    expected = train(model, optimizer, range(saved_at, 10))
    assert optimizer.report().covered_share < 0.01
    model, optimizer = new()
    model.load_state_dict(weights)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for parts in ((model, optimizer), copied):
        assert_same(train(*parts, range(saved_at, 10)), expected)


def test_a_state_with_whitened_matrices_keeps_them(no_allowance):
    before = KFACOptimizer(model := pooled_net(), 0.01, update_freq=10)
    train(model, before, range(2))
    after = KFACOptimizer(other := pooled_net(), 0.01)
    with pytest.warns(UserWarning, match=FEW_ROWS):
        train(other, after, range(1))
    after.load_state_dict(before.state_dict())
    train(other, after, range(2, 4))
    assert after.report().covered_share == before.report().covered_share > 0.9


@pytest.mark.filterwarnings(f"ignore:.*{FEW_ROWS}")
def test_a_resumed_run_can_take_its_matrices_back(no_allowance):
    before = KFACOptimizer(model := pooled_net(), 0.01)
    train(model, before, range(6))
    after = KFACOptimizer(model, 0.01, adam_for_few_rows=False)
    after.load_state_dict(before.state_dict())
    train(model, after, [6])
    assert after.report().covered_share > 0.9 and after.state[model[3].weight]["input_factor"].any()


@pytest.mark.filterwarnings(f"ignore:.*{FEW_ROWS}")
@pytest.mark.parametrize("thawed_at", [3, 5])
def test_a_thaw_after_a_resume_with_no_matrix_left(no_allowance, thawed_at):
    def run(resume):
        (model := pooled_net())[0].requires_grad_(False)
        train(model, optimizer := KFACOptimizer(model, 0.01), range(3))
        assert optimizer.report().effort == "No curvature"
        if resume:
            state, optimizer = optimizer.state_dict(), KFACOptimizer(model, 0.01)
            optimizer.load_state_dict(state)
        train(model, optimizer, range(3, thawed_at))
        model.requires_grad_()
        return train(model, optimizer, range(thawed_at, 16))

    assert_same(run(True), run(False))


@pytest.mark.filterwarnings(f"ignore:.*{FEW_ROWS}", "ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_after_one_step(no_allowance):
    def state_of(parts):
        return dict(zip(("model", "optimizer"), get_state_dict(*parts)))

    saving, loading = ((m, KFACOptimizer(m, 0.01)) for m in (pooled_net(), pooled_net()))
    train(*saving, range(3))
    dcp.save(state_of(saving), checkpoint_id="saved")
    train(*loading, [9])
    dcp.load(state := state_of(loading), checkpoint_id="saved")
    set_state_dict(*loading, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(train(*loading, range(3, 10)), train(*saving, range(3, 10)))


def test_lora_stays_covered_with_small_blocks():
    with torch.device("meta"):
        adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(AutoModelForCausalLM.from_config(GPT2Config(n_layer=6)), adapters)
    report = KFACOptimizer(model).report()
    assert report.covered_share == 1 and "inputs 768 in 3 blocks" in str(report)
