"""Nothing is left out silently, and memory stays in bounds."""

import gc

import pytest
import torch
from oracles import attach, grads, images, small_cnn, wavy
from processes import python
from torch import nn
from torch.nn import functional as F

from kfac_train import KFAC


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_each_layer_has_its_treatment_or_reason():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(4, 4),
            "norm": nn.LayerNorm(4),
            "lstm": nn.LSTM(4, 4),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "spectral": nn.utils.spectral_norm(nn.Linear(4, 4)),
            "doubled": Doubled(4, 4),
            "prelu": nn.PReLU(),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "skipped": nn.Sequential(nn.Linear(4, 4)),
            "outside": nn.Linear(4, 4),
        }
    )
    optimized = [p for name, p in model.named_parameters() if "outside" not in name]
    report = KFAC(model, torch.optim.AdamW(optimized), skip_layers=["^skipped$"]).report()
    treatments = {row.name: row.treatment for row in report.layers}
    for name, words in {
        "plain": "inputs 5, outputs 4",
        "norm": "normalisation",
        "lstm": "recurrent",
        "normed.parametrizations.weight": "re-parametrised",
        "spectral": "re-parametrised",
        "doubled": "overrides the forward",
        "prelu": "no layer kind",
        "frozen": "frozen",
        "skipped.0": "skip_layers",
        "outside": "not in the optimizer",
    }.items():
        assert words in treatments[name]
    assert report.covered_weights == 20
    assert sum(row.weights for row in report.layers) == sum(p.numel() for p in model.parameters())
    assert "lstm" in str(report)


@pytest.mark.filterwarnings("ignore:K-FAC covers only")
def test_a_weight_used_without_its_module_is_reported_and_untouched():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    preconditioner = attach(model)
    wavy(F.linear(model[0](torch.randn(4, 3)), model[1].weight)).backward()
    raw = grads(model)
    with pytest.warns(UserWarning, match="'1'.*never seen"):
        preconditioner.step()
    assert torch.equal(model[1].weight.grad, raw["1.weight"])
    assert [row.preconditioned for row in preconditioner.report().layers] == [True, False]


def test_models_and_patterns_that_give_nothing():
    with pytest.warns(UserWarning, match="matches no layer"):
        attach(nn.Linear(2, 2), skip_layers=["decoder"])
    with pytest.raises(ValueError, match="no supported layer.*recurrent"):
        attach(nn.GRU(2, 2))
    with pytest.raises(ValueError, match="lazy"):
        attach(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="optimizer"):
        KFAC(nn.Linear(2, 2), torch.optim.SGD(nn.Linear(2, 2).parameters()))


def test_the_engine_loads_only_torch_and_a_wide_layer_takes_little_memory():
    python(
        "-c",
        """
import pathlib, sys, torch
before = {name.split(".")[0] for name in sys.modules}
from kfac_train import KFAC
new = {name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert new == {"kfac_train"} and "kfac_train.training" not in sys.modules, new

layer = torch.nn.Linear(32, 60000)
preconditioner = KFAC(layer, torch.optim.SGD(layer.parameters()))
assert preconditioner.report().memory_bytes < 1e6
# ru_maxrss would start at the peak of the process that runs the tests, and so hide any growth.
def peak():
    status = pathlib.Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 if status.exists() else 0
start = peak()
layer(torch.randn(64, 32)).square().mean().backward()
assert preconditioner.step()
assert peak() - start < 3e8
""",
    )


def test_no_tensor_piles_up_over_a_thousand_steps():
    model, x = small_cnn(), images(4)
    preconditioner = attach(model)
    counts = []
    for step in range(1, 1001):
        model.zero_grad()
        wavy(model(x)).backward()
        preconditioner.step()
        if step in (100, 1000):
            gc.collect()
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    assert counts[1] <= counts[0]
