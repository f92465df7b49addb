"""What a step would ask of a GPU. The counts are exact, and the same on any machine."""

import pytest
import torch
from budget import count
from optimizer_runs import held_bytes
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from kfac_train import KFAC, KFACOptimizer

DOORS = {
    "KFAC": lambda model: KFAC(model, torch.optim.SGD(model.parameters()), update_freq=10),
    "KFACOptimizer": lambda model: KFACOptimizer(model, update_freq=10),
}
PLAIN, REFRESH = 3, 4
TOKENS = torch.arange(48).view(3, 16)
pytestmark = [pytest.mark.parametrize("door", DOORS), pytest.mark.usefixtures("as_on_a_card")]


def language_model(kind="llama", layers=3, **settings):
    shape = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        kind, num_hidden_layers=layers, num_key_value_heads=2, **shape, **settings
    )
    return AutoModelForCausalLM.from_config(config)


def budgets(model, door, autocast=False):
    """For each step: of both passes, and of the step itself."""
    stepper, counted = DOORS[door](model) if door else None, []
    for _ in range(REFRESH + 1):
        model.zero_grad()
        with count() as passes:
            with torch.autocast("cpu", enabled=autocast):
                loss = model(TOKENS, labels=TOKENS).loss
            loss.backward()
        with count() as step:
            stepper and stepper.step()
        counted.append((passes, step))
    return counted


def test_operations_and_waits_do_not_follow_the_depth(door):
    shallow, deep = (budgets(language_model(layers=layers), door) for layers in (3, 12))
    assert deep[PLAIN][1].operations == shallow[PLAIN][1].operations
    assert deep[REFRESH][1].operations == shallow[REFRESH][1].operations
    assert [step.host_reads for _, step in deep] == [int(door == "KFAC")] * len(deep)


def test_the_passes_gain_no_wait_and_without_statistics_no_operation(door):
    bare, attached = budgets(language_model(), None), budgets(language_model(), door)
    assert attached[PLAIN][0].by_name == bare[PLAIN][0].by_name
    assert attached[REFRESH][0].host_reads == bare[REFRESH][0].host_reads


def test_operations_do_not_follow_the_number_of_experts(door):
    few, many = (budgets(language_model("mixtral", 1, num_local_experts=n), door) for n in (4, 32))
    for step in (PLAIN, REFRESH):
        assert many[step][1].operations <= 1.1 * few[step][1].operations


@pytest.mark.parametrize("how", ["float32", "autocast", "weights"])
def test_products_are_in_bfloat16_where_that_is_enough(door, how):
    model = language_model().to(torch.bfloat16 if how == "weights" else torch.float32)
    if door == "KFAC":
        _, step = budgets(model, door, autocast=how == "autocast")[PLAIN]
        assert set(step.flops) == {torch.float32 if how == "float32" else torch.bfloat16}
        return
    optimizer = KFACOptimizer(model.to("meta"))  # It stands for a card.
    for _ in range(PLAIN + 1):
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter)
        with count() as step:
            optimizer.step()
    assert step.flops[torch.bfloat16] > 0.99 * step.flops.total()


def test_the_report_gives_the_memory_that_is_taken(door):
    model = nn.Sequential(nn.Embedding(9, 20), nn.Linear(20, 30), nn.LayerNorm(30))
    stepper = DOORS[door](model)
    promised = stepper.report().memory_bytes
    model(TOKENS % 9).sin().sum().backward()
    stepper.step()
    if door == "KFAC":
        held = sum(t.nbytes for s in stepper._state.stacks for t in (*s.factors, *s.decomposition))
    else:
        held = held_bytes(stepper)
    assert held == promised == stepper.report().memory_bytes
