"""The rungs that large models get, and what they cost. The models are on the meta device."""

import pytest
import torch
import torchvision
from budget import count
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from kfac_train import KFACOptimizer
from kfac_train.optimizer import layout
from kfac_train.optimizer.schedule import PERIODS, is_refresh_due

PERIOD = PERIODS[0][1]


@pytest.fixture(autouse=True)
def as_on_a_cpu(monkeypatch):
    monkeypatch.setattr(layout, "is_bfloat16_card", lambda device: False)


def language_model(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def llama():
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    return language_model(LlamaConfig(num_hidden_layers=3, vocab_size=8000, **shape))


def train(model, optimizer, inputs, steps):
    """The operations of each step, the hooks' included."""
    flops = []
    for _ in range(steps):
        model.zero_grad()
        with count() as budget:
            output = model(inputs)
            getattr(output, "logits", output).sum().backward()
            optimizer and optimizer.step()
        flops.append(budget.flops.total())
    return flops


def tokens(number):
    return torch.zeros(number // 128, 128, dtype=torch.long, device="meta")


def state_over_adamws(model, optimizer):
    held = [t for s in optimizer.state.values() for t in s.values() if torch.is_tensor(t)]
    return sum(t.nbytes for t in held) / sum(2 * p.nbytes for p in model.parameters())


@pytest.mark.parametrize(("batch", "operations", "memory"), [(512, 0.5, 1.0), (4096, 0.35, 1.5)])
def test_a_step_costs_a_share_of_the_passes(batch, operations, memory):
    [passes] = train(model := llama(), None, tokens(batch), 1)
    optimizer = KFACOptimizer(model)
    *_, plain, refresh = train(model, optimizer, tokens(batch), 5)
    assert 0.1 < (0.9 * plain + 0.1 * refresh) / passes - 1 < operations
    assert state_over_adamws(model, optimizer) < memory
    report = optimizer.report()
    assert report.covered_share > 0.99
    assert report.step_flops == pytest.approx(plain + (refresh - plain) / PERIOD - passes, rel=0.15)


def rules(batches, **settings):
    optimizer = KFACOptimizer(model := llama(), **settings)
    for batch in batches:
        model(tokens(batch)).logits.sum().backward()
    optimizer.step()
    return optimizer.report().rules


def test_a_larger_batch_buys_a_higher_rung_however_it_is_accumulated():
    small, large, huge = (next(iter(rules([batch]))) for batch in (256, 2048, 65536))
    assert int(small.split()[1]) < int(large.split()[1]) and huge == "full rank"
    assert rules([512] * 4) == rules([2048])


@pytest.mark.parametrize("width", [256, 768])
def test_a_gpts_dense_factors_fit_in_the_memory_that_they_are_allowed(width):
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape, device="meta") for shape in shapes * 4))
    optimizer = KFACOptimizer(model, full_rank=True)
    train(model, optimizer, torch.zeros(8, width, device="meta"), 1)
    assert f"inputs {width}, outputs {width}\n" in str(optimizer.report())


def test_a_card_buys_the_top_rung_at_any_batch_unless_the_model_is_very_wide(monkeypatch):
    monkeypatch.undo()
    assert rules([128]) == rules([128], full_rank=True)
    model = nn.Linear(4096, 4096, device="meta")
    train(model, optimizer := KFACOptimizer(model), torch.zeros(128, 4096, device="meta"), 1)
    assert "rank 256" in optimizer.report().rules


@pytest.mark.parametrize("kind", ["new", "trained", "mostly frozen"])
def test_a_trained_model_keeps_its_low_rank_on_a_card(monkeypatch, kind):
    monkeypatch.setattr(layout, "is_bfloat16_card", lambda device: True)
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    for layer in model if kind == "trained" else ():
        layer.weight.data += 0.005 * torch.randn(512, 1) * torch.randn(512)
    if kind == "mostly frozen":
        model.append(nn.Linear(512, 2048).requires_grad_(False))
    train(model, optimizer := KFACOptimizer(model), torch.randn(8, 512), 1)
    assert ("full rank" in optimizer.report().rules) == (kind == "new")


def test_full_rank_puts_every_matrix_on_the_top_rung():
    assert set(rules([128], full_rank=True)) == {"full rank", "embedding", "AdamW"}


def squares():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))


@pytest.mark.parametrize(
    "make", [squares, torchvision.models.resnet50, lambda: language_model(GPT2Config(n_layer=2))]
)
def test_the_top_rung_keeps_at_most_one_and_a_half_times_adamws_state(make):
    with torch.device("meta"):
        model = make()
    report = KFACOptimizer(model, full_rank=True).report()
    assert report.memory_bytes <= 1.5 * 8 * report.trainable_weights


def test_an_image_model_is_covered_at_a_batch_of_two():
    with torch.device("meta"):
        model, images = torchvision.models.resnet18(), torch.zeros(2, 3, 64, 64)
    train(model, optimizer := KFACOptimizer(model), images, 1)
    assert optimizer.report().covered_share > 0.99
    assert "rank 8," in next(x for x in optimizer.report().layers if x.name == "fc").treatment


def test_a_low_rung_forms_no_dense_factor():
    class Largest(count):
        largest = 0

        def __torch_dispatch__(self, *arguments):
            result = super().__torch_dispatch__(*arguments)
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    model = nn.Linear(8192, 512, device="meta")
    optimizer = KFACOptimizer(model)
    with Largest() as seen:
        for _ in range(3):
            model(torch.zeros(32, 8192, device="meta")).sum().backward()
            optimizer.step()
    assert seen.largest == model.weight.numel()


def test_refreshes_are_dense_at_first_and_then_thin_out():
    due = [step for step in range(1150) if is_refresh_due(step, None)]
    assert due[:8] == [0, 1, 2, 4, 8, 13, 20, 28]
    assert [step // 20 for step in due[8:17]] == list(range(1, 10))
    assert [step // 80 for step in due[-2:]] == [12, 13]
    assert [step for step in range(12) if is_refresh_due(step, 5)] == [0, 1, 2, 4, 5, 10]
