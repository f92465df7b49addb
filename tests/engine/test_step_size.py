"""The length of KFACOptimizer's steps, and its automatic decay."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.models.llama import Llama
from kfac_train.optimizer.scales import Scales
from kfac_train.optimizer.step_size import Shapes, StepSize


@pytest.mark.parametrize(("count", "kept"), [(500, 500), (200, 16), (16, 16), (200, 1)])
def test_the_automatic_step_moves_the_output_by_the_allowed_amount(count, kept):
    """With one output, K-FAC's estimate of the movement is exact.

    The loss reaches `kept` of the `count` outputs in each step. Only those are targets.
    """
    layer = nn.Linear(60, 1, bias=False).double()
    nn.init.zeros_(layer.weight)
    optimizer = KFACOptimizer(layer, betas=(0.0, 0.0), weight_decay=0, total_steps=300)
    inputs, targets = 15 * torch.randn(count, 60).double(), 1e6 * torch.randn(kept, 1).sign()
    inputs.requires_grad_()  # So they do not count as data that repeats.
    for step in range(4):
        before = layer(inputs).detach()
        optimizer.zero_grad()
        (layer(inputs)[:kept] * targets).mean().backward()
        optimizer.step()
        movement = (layer(inputs) - before).square().mean().sqrt().item()
        if step:  # The first step measures, and the warm-up takes 15.
            gain = min(4, (kept * 300 / 60 / 1.5) ** 0.25)
            pace = 1 if kept > 1 else 0.6 + 1 / 32  # One target counts as a rare example.
            assert movement == pytest.approx(0.1 * gain * pace * (step + 1) / 15, rel=1e-3)


@pytest.mark.parametrize(
    ("width", "batch", "multiple"),
    [(192, 1, 0.04), (192, 16, 0.0144), (192, 64, 0.01), (768, 256, 0.04)],
)
@pytest.mark.parametrize("is_head", [False, True])
def test_decay_falls_with_the_targets_unless_it_is_wide_or_a_head(
    monkeypatch, width, batch, multiple, is_head
):
    monkeypatch.setattr("kfac_train.optimizer.radial.RADIAL_RATE", 0.0)
    layer = nn.Linear(width, 1, bias=False).double()
    nn.init.constant_(layer.weight, 1e-4)
    last = nn.Identity() if is_head else nn.PReLU(init=1).double().requires_grad_(False)
    multiple = 0.04 * width / 768 if is_head else multiple
    optimizer = KFACOptimizer(net := nn.Sequential(layer, last), total_steps=50)
    undecayed = KFACOptimizer(twin := copy.deepcopy(net), total_steps=50, weight_decay=0)
    for _ in range(2):
        inputs, signs = 3 * torch.randn(batch, width).double(), torch.randn(batch, 1).sign()
        before, rate = layer.weight[0, 0].item(), optimizer.rate_in_use()
        twin.load_state_dict(net.state_dict())
        for model, own in ((net, optimizer), (twin, undecayed)):
            own.zero_grad()
            (model(inputs) * signs).mean().backward()
            own.step()
    fraction = 0.2 * rate / (0.5 / width**0.5)
    shrunk = (twin[0].weight - layer.weight)[0, 0].item() / before
    assert shrunk == pytest.approx(multiple * fraction, rel=1e-3)


def test_trained_layers_take_shorter_steps_than_new_ones():
    def lengths(trained):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
        for layer in model[:trained]:  # Training leaves a few large singular values.
            layer.weight.data += 0.1 * torch.randn(32, 1) * torch.randn(32)
        optimizer = KFACOptimizer(model, total_steps=300, weight_decay=0)
        for _ in range(2):  # The first step only measures.
            before = [layer.weight.detach().clone() for layer in model]
            optimizer.zero_grad()
            (model(torch.randn(64, 32)) * torch.randn(64, 32)).mean().backward()
            optimizer.step()
        return [(layer.weight - old).norm().item() for layer, old in zip(model, before)]

    new, with_new_head, trained = lengths(trained=0), lengths(trained=2), lengths(trained=3)
    assert all(3 * short < long for short, long in zip(trained, new))
    assert with_new_head[2] > 2 * max(with_new_head[:2]) and trained[2] < 2 * max(trained[:2])


def test_a_pretrained_table_does_not_make_a_new_model_pretrained():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 4))
    model[0].weight.data += torch.randn(50, 1) * torch.randn(32)
    optimizer = KFACOptimizer(model, total_steps=100)
    model(torch.arange(50)).square().mean().backward()
    optimizer.step()
    assert "The model is new." in optimizer.report().notes


def test_an_embeddings_step_does_not_shrink_with_the_others_when_the_output_moves_further():
    def lengths(head_size):
        torch.manual_seed(0)
        model = Llama(50, context=16, layers=2, width=32, heads=2)
        model.head.weight.data *= head_size
        optimizer = KFACOptimizer(model, total_steps=300, weight_decay=0)
        weights = model.tokens.weight, model.blocks[0].mlp.up_proj.weight
        for _ in range(2):
            before, tokens = [w.detach().clone() for w in weights], torch.randint(50, (64, 17))
            optimizer.zero_grad()
            model(tokens[:, :-1], tokens[:, 1:])[0].mean().neg().backward()
            optimizer.step()
        return [(weight - old).norm().item() for weight, old in zip(weights, before)]

    (embedding, matrix), (embedding_after, matrix_after) = lengths(1), lengths(5)
    assert matrix_after < 0.5 * matrix and embedding_after == pytest.approx(embedding, rel=0.1)


@pytest.mark.parametrize("loss_scale", [1e-12, 1, 1e12])
def test_a_low_rates_step_is_five_times_adamws_at_any_scale_of_the_loss(loss_scale):
    model = nn.Sequential(nn.Linear(40, 90), nn.ReLU(), nn.Linear(90, 10))
    optimizer = KFACOptimizer(model, 1e-4, weight_decay=0)
    for step in range(12):
        before = [layer.weight.detach().clone() for layer in model[::2]]
        optimizer.zero_grad()
        (
            F.cross_entropy(model(torch.randn(64, 40)), torch.randint(10, (64,))) * loss_scale
        ).backward()
        optimizer.step()
        for layer, old in zip(model[::2], before) if step else ():
            assert (layer.weight - old).square().mean().sqrt().item() == pytest.approx(
                1e-4, rel=0.1
            )


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("how", ["plain", "zero head", "autocast", "tiny loss", "skips", "eval"])
def test_only_matrices_whose_scale_a_norm_cancels_step_further(how):
    normed = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten()]
    model = nn.Sequential(*normed, nn.Linear(32, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    if how == "zero head":
        nn.init.zeros_(model[-1].weight)
    optimizer = KFACOptimizer(model.train(how != "eval"), total_steps=300)
    for step in range(9):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=how == "autocast"):
            loss = F.cross_entropy(model(torch.randn(32, 3, 6, 6)), torch.randint(4, (32,)))
        loss = loss * (torch.inf if how == "skips" and step < 5 else 1)
        (loss * (1e-8 if how == "tiny loss" else 1)).backward()
        optimizer.step()
    rows = [optimizer.state[model[index].weight]["scales"] for index in (0, 3, 5, 7)]
    found = [Scales(*row).is_scale_free.item() for row in rows]
    assert found == ([0, 0, 0, 0] if how == "eval" else [1, 0, 1, 0])
    assert ("cancels the scale of 2 of" in str(optimizer.report())) == (how != "eval")


def peak_step_of(width, targets):
    """An embedding, a hidden matrix and a head, as torch starts a linear layer."""
    sizes = torch.full((3,), 0.5 / width**0.5)
    scales = Scales(*torch.zeros(len(Scales._fields), 3))._replace(
        first_rms=sizes,
        spectral_size=sizes,
        sensitivity=(torch.tensor([0, 0.01, 0.01]) / sizes).square(),
        is_head=torch.tensor([0.0, 0, 1]),
        targets=torch.full((3,), float(targets)),
    )
    shapes = Shapes([width] * 3, [True, False, False], [True] * 3, 3200, 3200, False, width)
    return StepSize(shapes, sizes.device, sizes.dtype).automatic(torch.stack(scales, 1), 4800)


def test_the_steps_of_embeddings_and_vectors_do_not_shrink_as_the_model_widens():
    narrow, wide = peak_step_of(64, targets=1), peak_step_of(4096, targets=1)
    assert (narrow.lengths / wide.lengths).tolist() == pytest.approx([1, 8, 8])
    assert narrow.vector_lengths == wide.vector_lengths


class TiedByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(20, 8), nn.Linear(8, 8)

    def forward(self, tokens, gives_logits):
        features = self.hidden(self.table(tokens))
        return F.linear(features, self.table.weight) if gives_logits else features


def test_a_table_stays_a_head_through_a_batch_that_does_not_use_it_as_one():
    optimizer = KFACOptimizer(model := TiedByHand())
    for gives_logits in (True, False):
        optimizer.zero_grad()
        model(torch.randint(20, (32,)), gives_logits).square().mean().backward()
        optimizer.step()
    assert Scales(*optimizer.state[model.table.weight]["scales"]).is_head == 1


@pytest.mark.parametrize(
    ("targets", "peak", "factor"),
    [(100, 1, 0.6), (4320, 1, 0.6), (7680, 1, 0.8), (12_000, 1, 1), (100_000, 1, 1), (1e5, 2, 0.6)],
)
def test_a_large_batch_undoes_the_cut_for_a_wide_new_model(targets, peak, factor):
    def length(weights, targets):
        size = torch.tensor([0.02])
        scales = Scales(*torch.zeros(len(Scales._fields), 1))._replace(
            first_rms=size, spectral_size=peak * size, targets=torch.tensor([float(targets)])
        )
        shapes = Shapes([768], [False], [False], weights, weights, False, 768)
        rule = StepSize(shapes, size.device, size.dtype)
        return rule.automatic(torch.stack(scales, 1), 300).lengths.item()

    usual = length(weights=200, targets=1)  # That is 1.5 targets for each weight.
    assert length(10**9, targets) == pytest.approx(factor * usual)
