"""The invariants of the automatic step that docs/method.md states, at any scale."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer.scales import Scales
from kfac_train.optimizer.step_size import Shapes, StepSize

FAN_INS = [64, 64, 16, 256]
USUAL = 0.5 / torch.tensor(FAN_INS).sqrt()
SEEDS = st.integers(0, 1 << 30)


def powers_of_ten(limit):
    return st.integers(-limit, limit).map(lambda power: 10.0**power)


def rule(is_mostly_frozen=False):
    shapes = Shapes(
        FAN_INS, [True, False, False, False], [True] * 4, 10_000, 12_000, is_mostly_frozen, 64
    )
    return StepSize(shapes, torch.device("cpu"), torch.float32)


def any_scales(seed):
    """Each measurement is zero, or anywhere from 1e-30 to 1e30."""
    torch.manual_seed(seed)
    shape = len(FAN_INS), len(Scales._fields)
    reach = torch.tensor([1.0, 3.0, 30.0])[torch.randint(3, shape)]
    values = 10 ** (reach * (2 * torch.rand(shape) - 1)) * (torch.rand(shape) > 0.15)
    scales = Scales(*values.unbind(1))
    return scales._replace(
        first_rms=scales.first_rms.clamp_max(1e18),  # Its square was finite.
        persistence=2 * torch.rand(shape[0]) - 1,
        is_head=torch.randint(2, shape[:1]).float().index_fill(0, torch.tensor(1), 0),
        is_scale_free=torch.randint(2, shape[:1]).float(),
        growth=scales.growth * torch.randn(shape[0]).sign(),
        error=scales.error.minimum(scales.first_error.max()),
        data_share=scales.data_share.clamp_max(1e6),
        is_sorted=scales.is_sorted.clamp_max(1),
        is_generator=torch.zeros(shape[0]),
        is_discriminator=torch.zeros(shape[0]),
    )


def peak_step(scales, run_length=300, is_mostly_frozen=False):
    return rule(is_mostly_frozen).automatic(torch.stack(scales, 1), run_length)


@settings(max_examples=300)
@given(SEEDS, st.sampled_from([1, 300, 10**7]), st.booleans())
def test_no_measurement_takes_a_length_past_half_its_reference(seed, run_length, is_frozen):
    scales = any_scales(seed)
    peak = peak_step(scales, run_length, is_frozen)
    lengths, decays, radial_rates, vectors, overshoot, horizon, rarity = peak
    assert 1 <= horizon <= 4 and 0 <= rarity <= 1
    sizes = scales.first_rms.maximum(USUAL)
    references = sizes.sqrt() * sizes.median().sqrt()
    if is_frozen:
        references = references.where(scales.first_rms > USUAL / 100, 4 * references)
    references[0].clamp_min_(0.1)  # It is an embedding.
    assert (lengths >= 0).all() and (lengths <= 0.5001 * references).all()
    assert overshoot >= 0 and (overshoot * lengths <= 0.2501 * references).all()
    assert 0 < vectors <= 1.5001 * max(references.median(), 0.1)
    assert (decays >= 0).all() and (decays <= min(1 / 16, 40.001 / run_length)).all()
    assert (radial_rates >= 0).all() and (radial_rates <= 0.1601).all()


@given(SEEDS, st.sampled_from(["is_generator", "is_discriminator"]))
def test_a_net_of_a_gan_has_no_radial_step_and_decays_by_at_most_a_sixteenth(seed, role):
    scales = any_scales(seed)
    peak = peak_step(scales._replace(**{role: torch.ones(len(FAN_INS))}))
    assert peak.horizon == 0.2 and not peak.radial_rates.any()
    assert (peak.decays >= 0).all() and (peak.decays <= 1 / 16).all()


@settings(max_examples=150)
@given(SEEDS, powers_of_ten(8))
def test_a_misjudged_output_costs_a_bounded_factor(seed, error):
    scales = any_scales(seed)._replace(sensitivity=10 ** (1 + torch.rand(4)))
    scales = scales._replace(first_rms=USUAL, spectral_size=USUAL, needed_variance=torch.ones(4))
    wrong = scales._replace(sensitivity=error * scales.sensitivity)
    ratios = peak_step(wrong).lengths / peak_step(scales).lengths
    assert (ratios >= 0.999 / 16).all() and (ratios <= 16 / 0.999).all()


@settings(max_examples=150)
@given(SEEDS)
def test_once_the_error_has_fallen_neither_agreement_nor_a_wider_output_lengthens_a_step(seed):
    scales, ones = any_scales(seed), torch.ones(4)
    share, fitted = [(ones, 0.15), (0 * ones, 0.15**2)][seed % 2]
    scales = scales._replace(first_error=ones, error=fitted * torch.rand(4), logit_share=share)
    grown = scales._replace(persistence=torch.ones(4), output_variance=9 * scales.output_variance)
    before = peak_step(scales)
    is_shortened = before.decays >= 0.999 * 10 / 300  # Its decay may be at the limit.
    assert (peak_step(grown).lengths <= before.lengths * 4**is_shortened).all()


def model_of_size(size):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    for parameter in model.parameters():
        parameter.data *= size
    return model


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@settings(max_examples=25)
@given(SEEDS, powers_of_ten(30), powers_of_ten(12), powers_of_ten(8), st.booleans())
def test_no_matrix_moves_by_more_than_its_reference(seed, loss, inputs, weights, is_erratic):
    """With `is_erratic`, each step's gradient is replaced by noise of any finite size."""
    torch.manual_seed(seed)
    model = model_of_size(weights)
    matrices = [layer.weight for layer in model[::2]]
    sizes = [max(w.square().mean().sqrt().item(), 0.5 / w.shape[1] ** 0.5) for w in matrices]
    optimizer = KFACOptimizer(model, weight_decay=0, update_freq=2)
    for _ in range(30):
        before = [weight.detach().clone() for weight in matrices]
        optimizer.zero_grad()
        logits = model(inputs * torch.randn(16, 8))
        (loss * F.cross_entropy(logits, torch.randint(3, (16,)))).backward()
        for parameter in model.parameters():
            if is_erratic:
                parameter.grad = torch.randn_like(parameter) * 10 ** (
                    80 * torch.rand(()).item() - 43
                )
            parameter.grad.nan_to_num_(0)
        optimizer.step()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        for weight, old, size in zip(matrices, before, sizes):
            assert (weight - old).square().mean().sqrt() <= 1.001 * (size * min(sizes)) ** 0.5


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**30])
def test_the_scale_of_the_loss_changes_no_step(scale):
    def weights(scale):
        torch.manual_seed(0)
        model, inputs, labels = model_of_size(1), torch.randn(40, 8), torch.randint(3, (40,))
        optimizer = KFACOptimizer(model, total_steps=100)
        for _ in range(22):  # Longer runs amplify rounding.
            optimizer.zero_grad()
            (scale * F.cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters())

    torch.testing.assert_close(weights(scale), weights(1.0), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize("is_the_weight", [True, False])
def test_the_error_says_whether_a_weight_or_the_data_is_not_finite(is_the_weight):
    model, inputs = model_of_size(1), torch.randn(4, 8)
    optimizer = KFACOptimizer(model)
    (model[2].weight.data if is_the_weight else inputs)[0, 0] = torch.nan
    cause = "'2.weight' is itself not finite" if is_the_weight else "the data holds NaN"
    with pytest.raises(FloatingPointError, match=cause):
        for _ in range(10):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
