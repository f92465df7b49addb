"""Copies, reduced precision and kernels that are right on one device and wrong on another."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracles import attach, wavy
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from toys import fit

import kfac_train
from kfac_train.arms import sgd
from kfac_train.arms.options import UpdateOptions
from kfac_train.curvature.batching import sent_to, true_float32
from kfac_train.runtime.errors import UsageError


@pytest.mark.parametrize("device", ["cuda", "mps", "cpu", "xpu"])
def test_only_a_copy_to_cuda_does_not_wait(device):
    sent_to(tensor := mock.Mock(), torch.device(device))
    assert tensor.to.call_args.kwargs == {"non_blocking": device == "cuda"}


def test_no_other_copy_skips_the_wait_on_every_device():
    files = Path(kfac_train.__file__).parent.rglob("*.py")
    assert not [file.name for file in files if re.search("non_blocking=True", file.read_text())]


def test_mps_is_refused_by_name(monkeypatch):
    with pytest.raises(UsageError, match="MPS"):
        fit(device="mps")
    monkeypatch.setattr(nn.Parameter, "is_mps", True, raising=False)
    with pytest.raises(ValueError, match="MPS"):
        attach(nn.Linear(3, 2))


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


SWITCHES = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.fixture(params=SWITCHES)
def reduced_precision(request):
    before = precisions()
    SWITCHES[request.param]()
    yield request.param
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = before


def test_true_float32_puts_back_whichever_switch_was_used(reduced_precision):
    before = precisions()
    with true_float32():
        assert precisions() == ("ieee", "ieee") and not torch.backends.cuda.matmul.allow_tf32
    assert precisions() == before
    if reduced_precision == "medium":
        assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.parametrize("method", ["inverse", "eigen"])
def test_factors_are_decomposed_in_true_float32(reduced_precision, method, as_on_a_card):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if re.search("cholesky|triangular|eigh", str(function)):
                seen.add(precisions())
            return function(*args, **kwargs or {})

    preconditioner = attach(layer := nn.Linear(3, 2), method=method)
    wavy(layer(torch.randn(5, 3))).backward()
    with Watch():
        preconditioner.step()
    assert seen == {("ieee", "ieee")}


def test_sgd_on_16_bit_weights_has_momentum_on_a_cpu():
    options = UpdateOptions(lr=0.5, momentum=0.5, weight_decay=0.0, nesterov=False)
    layer = nn.Linear(64, 2, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = sgd.build(layer.bfloat16(), options)
    with mock.patch("torch._fused_sgd_"):  # As in the releases of torch where it stores nothing.
        for _ in range(2):
            layer.weight.grad = torch.ones_like(layer.weight)
            optimizer.step()
    assert_close(layer.weight, torch.full_like(layer.weight, -0.5 * (1 + 1.5)))
