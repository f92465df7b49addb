"""The rival optimizers are run as their authors run them, and cards have their own peaks."""

import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kfac_train import cifar, imagenet, lm
from kfac_train.arms import muon_optimizer, newton_schulz
from kfac_train.arms.muon import muon_for
from kfac_train.comparison import search
from kfac_train.comparison.command import compare
from kfac_train.runtime.errors import UsageError
from kfac_train.training.records import usage


@pytest.mark.parametrize("shape", [(24, 24), (24, 96), (96, 24), (1, 8)])
@pytest.mark.parametrize("power", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_newton_schulz_applies_its_polynomial_to_singular_values(
    monkeypatch, shape, power, dtype, tolerance
):
    monkeypatch.setattr(newton_schulz, "MIN_BFLOAT16_WORK", 0)
    u, _, v = torch.linalg.svd(torch.randn(3, *shape, dtype=torch.float64), full_matrices=False)
    values = torch.arange(1.0, min(shape) + 1).double() ** -power
    found = newton_schulz.orthogonalise(u * values @ v, dtype)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = u * values @ v
    assert (found - expected).norm() < tolerance * expected.norm()


def test_newton_schulz_leaves_bfloat16_to_stacks_that_are_faster_in_it():
    shapes = (1, 64, 64), (1, 64, 576), (8, 96, 96), (1, 768, 128)
    found = [newton_schulz.orthogonalise(torch.randn(s), torch.bfloat16).dtype for s in shapes]
    assert found == [torch.float32, torch.float32, torch.bfloat16, torch.bfloat16]


def test_muon_orthogonalises_each_expert_alone_and_flattens_a_filter(monkeypatch):
    monkeypatch.setattr(newton_schulz, "MIN_BFLOAT16_WORK", 0)
    monkeypatch.setattr(muon_optimizer, "fastest_dtype", lambda device: torch.bfloat16)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(2, 6, 3), nn.Linear(4, 2))
    model.experts = nn.Parameter(torch.randn(3, 12, 8))

    def matrices(experts, filters):
        return [*experts, filters.flatten(1)]

    ours = [model.experts, model[1].weight]
    theirs = [nn.Parameter(matrix.detach().clone()) for matrix in matrices(*ours)]
    optimizers = [muon_for(model, 0.1, weight_decay=0.1), torch.optim.Muon(theirs, 0.1)]
    for _ in range(3):
        for weight in ours:
            weight.grad = torch.randn_like(weight)
        for weight, grad in zip(theirs, matrices(*(weight.grad for weight in ours))):
            weight.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(matrices(*ours), theirs, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("command", "given"),
    [(cifar, []), (imagenet, ["--train-dir", "photos"]), (lm, ["--data", "text"])],
)
def test_soap_starts_from_its_authors_betas(command, given):
    options = command.RECIPE.resolve(
        command.RECIPE.read_flags(["--optimizer", "soap", *given])
    ).options
    first = search.propose(command.RECIPE.search_ranges(options), [], higher_is_better=False)
    assert (options.momentum, options.beta2) == (first["momentum"], first["beta2"]) == (0.95, 0.95)


def test_a_missing_soap_is_named_before_any_arm_trains(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pytorch_optimizer", None)
    flags = "cifar --dataset digits --model resnet8 --max-steps 1 --no-download --arms soap adamw"
    with pytest.raises(UsageError, match="pip install pytorch_optimizer"):
        compare([*flags.split(), "--log-dir", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("GRID A100-4C", None),
        ("NVIDIA L40S-12Q", None),
    ],
)
def test_a_card_has_its_own_peak_or_none(name, teraflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert usage.peak_flops(torch.device("cuda")) == (teraflops and teraflops * 1e12)
