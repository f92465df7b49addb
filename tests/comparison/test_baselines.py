"""The rival optimizers are run as their authors run them, and cards have their own peaks."""

import sys

import pytest
import torch

from kfac_train import cifar, imagenet, lm
from kfac_train.comparison.command import compare
from kfac_train.runtime.errors import UsageError
from kfac_train.training.records import usage


@pytest.mark.parametrize(
    ("command", "given"),
    [(cifar, []), (imagenet, ["--train-dir", "photos"]), (lm, ["--data", "text"])],
)
def test_soap_starts_from_its_authors_betas(command, given):
    options = command.RECIPE.resolve(
        command.RECIPE.read_flags(["--optimizer", "soap", *given])
    ).options
    assert (options.momentum, options.beta2) == (0.95, 0.95)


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
