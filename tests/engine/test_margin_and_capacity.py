"""The two measurements from which KFACOptimizer judges a model's overconfidence."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.logits import margin_of
from kfac_train.optimizer.overfitting import BROAD_RANK, TABLE_SHARE
from kfac_train.optimizer.scales import Scales
from kfac_train.optimizer.step_size import overconfidence_of


def test_the_margin_is_the_slope_of_the_loss_as_the_logits_widen():
    logits = torch.randn(64, 7).double() + torch.randn(7)
    labels = (logits + torch.randn(64, 7)).argmax(1)
    grad = logits.softmax(1) - F.one_hot(labels, 7)
    wider, narrower = (
        F.cross_entropy(logits + own * (logits - logits.mean(0)), labels, reduction="sum")
        for own in (1e-5, -1e-5)
    )
    expected = 64 / 63 * ((narrower - wider) / 2e-5 / grad.abs().sum()).item()
    assert margin_of(logits + 100 * torch.randn(64, 1), grad).item() == pytest.approx(
        expected, 1e-2
    )
    assert margin_of(logits, grad * torch.randn(64, 1)).isnan()


@pytest.mark.parametrize("classes", [1, 5])
def test_a_batch_of_one_class_shows_the_lead_of_its_logits(classes):
    logits = (0.3 * torch.randn(64, classes) + 2 * torch.eye(classes)[0]).requires_grad_()
    labels = torch.zeros(64, dtype=torch.long)
    loss = F.cross_entropy(F.pad(logits, (0, int(classes == 1))), labels)
    [grad] = torch.autograd.grad(loss, logits)
    # A softmax's gradient is split between the right class and the wrong ones.
    lead = margin_of(logits.T, grad.T) if classes == 1 else 2 * margin_of(logits, grad)
    assert lead.item() == pytest.approx(2, abs=0.3)


def test_a_wrong_offset_of_one_class_does_not_cancel_the_margin():
    labels = torch.arange(60) % 3
    logits = 2 * F.one_hot(labels) + torch.tensor([8.0, 0, 0])
    assert margin_of(logits, logits.softmax(1) - F.one_hot(labels)) > 0.5


def test_an_lstm_has_about_the_capacity_of_the_same_cell_made_of_linear_layers():
    lstm, head = nn.LSTM(8, 24), nn.Linear(24, 4)
    cell = nn.ModuleList([nn.Linear(8, 96), nn.Linear(24, 96)])
    for layer, name in zip(cell, ("ih", "hh")):
        layer.load_state_dict({k: getattr(lstm, f"{k}_{name}_l0") for k in ("weight", "bias")})

    def by_hand(steps):
        hidden = memory = torch.zeros(32, 24)
        for step in steps:
            opening, keeping, new, showing = (cell[0](step) + cell[1](hidden)).chunk(4, 1)
            memory = keeping.sigmoid() * memory + opening.sigmoid() * new.tanh()
            yield (hidden := showing.sigmoid() * memory.tanh())

    def capacity(body, call):
        optimizer = KFACOptimizer(nn.ModuleList([body, head]), step_scale=1e-4, update_freq=1)
        for inputs in torch.randn(8, 6, 32, 8):
            optimizer.zero_grad()
            logits = head(call(inputs)).flatten(0, 1)
            F.cross_entropy(logits, torch.randint(4, (192,))).backward()
            optimizer.step()
        matrices = [own for own in body.parameters() if own.ndim == 2]
        return sum(Scales(*optimizer.state[own]["scales"]).capacity for own in matrices)

    expected = capacity(cell, lambda inputs: torch.stack(list(by_hand(inputs))))
    assert 0.7 < capacity(lstm, lambda inputs: lstm(inputs)[0]) / expected < 1.4


def test_the_few_channels_of_an_lstm_are_not_taken_for_the_rank_of_its_sequences():
    lstm, head = nn.LSTM(2, 16), nn.Linear(16, 4)
    optimizer = KFACOptimizer(nn.ModuleList([lstm, head]))
    logits = head(lstm(torch.randn(12, 32, 2))[0][-1])
    F.cross_entropy(logits, torch.randint(4, (32,))).backward()
    optimizer.step()
    weights = lstm.weight_ih_l0, lstm.weight_hh_l0, head.weight
    ranks = [Scales(*optimizer.state[own]["scales"]).input_rank for own in weights]
    assert ranks[0] == ranks[1] == 0 and ranks[2] > 1


def overconfidence(rows=16, **measured):
    """Of a table and a head."""
    model = nn.Sequential(nn.Embedding(rows, 16), nn.Linear(16, 4))
    step_size = KFACOptimizer(model)._bind().layout.step_size
    known = {"data_share": 0.1, "targets": 6400, "logit_share": 1, "likelihood_share": 1}
    known |= {"capacity": [1, 1], "input_rank": [BROAD_RANK] * 2, "margin": 0.5, "logit_slope": 1}
    scales = Scales(*torch.zeros(len(Scales._fields), 2))._replace(
        **{name: torch.tensor(value).float() for name, value in (known | measured).items()}
    )
    return overconfidence_of(scales, step_size.start_of(scales)).item()


@pytest.mark.parametrize(("rows", "share"), [(16, 1), (17, TABLE_SHARE)])
def test_only_a_table_with_more_rows_than_its_width_counts_for_more_than_a_matrix(rows, share):
    ratio = overconfidence(rows, capacity=[1, 0]) / overconfidence(rows, capacity=[0, 1])
    assert ratio == pytest.approx(share)


def test_narrow_inputs_count_for_less_and_broad_ones_for_no_more_than_their_capacity():
    narrow, broad, huge = (overconfidence(input_rank=[5, rank]) for rank in (25, 100, 4000))
    assert 2 * narrow == pytest.approx(broad) == huge


def test_a_calibrated_model_does_not_seem_ever_more_overconfident_as_its_margin_vanishes():
    assert overconfidence(margin=0.0) < 1.1 * overconfidence(margin=0.1)
    # Behind a low temperature the same margin is a wide one.
    sharp = [overconfidence(margin=margin, logit_slope=40) for margin in (0.0, 0.1)]
    assert sharp[0] > 5 * sharp[1]


def test_the_capacity_is_the_norm_of_the_weight_times_the_traces_of_the_factors_roots():
    model, inputs = nn.Linear(20, 6), torch.randn(512, 20) * torch.linspace(1, 3, 20)
    optimizer, grad = KFACOptimizer(model, step_scale=1e-6), torch.randn(512, 6)
    model(inputs).backward(grad)
    optimizer.step()
    factors = inputs.T @ inputs / len(inputs), grad.T @ grad / grad.square().sum()
    first, second = (torch.linalg.eigvalsh(own).sqrt().sum() for own in factors)
    capacity = Scales(*optimizer.state[model.weight]["scales"]).capacity
    # Damping lowers each trace by a twentieth.
    assert capacity.item() == pytest.approx((model.weight.norm() * first * second).item(), rel=0.15)
