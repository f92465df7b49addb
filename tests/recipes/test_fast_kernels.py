"""The kernels that train the long experiments, against torch in float64."""

import copy
import importlib
import shutil

import pytest
import torch
from processes import DIGITS, ROOT, python
from torch.nn import functional as F

from kfac_train import KFAC
from kfac_train.comparison.outcome import Outcome
from kfac_train.models.resnet import CifarResNet

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="the kernels need gcc")


def one_step(model, images, labels, precondition):
    preconditioner = KFAC(model, torch.optim.SGD(model.parameters(), 0.1), max_rows=None)
    logits = model(images)
    F.cross_entropy(logits, labels).backward()
    if precondition:
        preconditioner.step()
    return [logits.detach(), *(p.grad for p in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("precondition", [False, True])
def test_logits_gradients_and_statistics_are_torchs(monkeypatch, precondition):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    kernels = importlib.import_module("fast_kernels")
    torch.manual_seed(0)
    model = CifarResNet(14).to(memory_format=torch.channels_last)
    for vector in (p for p in model.parameters() if p.ndim == 1):
        vector.data += torch.randn_like(vector) * 0.3
    # Five images leave the last batch of tiles part full.
    images, labels = torch.randn(5, 3, 32, 32), torch.randint(10, (5,))
    expected = one_step(copy.deepcopy(model).double(), images.double(), labels, precondition)
    called = set()
    call = kernels._call
    monkeypatch.setattr(kernels, "_call", lambda name, *rest: (called.add(name), call(name, *rest)))
    with kernels.installed():
        found = one_step(model, images, labels, precondition)
    assert called >= {"convolve", "convolve_backward", "activate_backward", "downsample_backward"}
    for ours, theirs in zip(found, expected, strict=True):
        # A ReLU input that rounds to the other side of zero moves a gradient by about 1e-3.
        assert (ours - theirs).double().norm() <= 1e-2 * theirs.double().norm()
    torch.testing.assert_close(found[0].double(), expected[0], rtol=1e-4, atol=1e-5)


def test_scored_runs_say_that_they_used_the_kernels_and_timed_runs_do_not_use_them(tmp_path):
    flags = ["--arms", "sgd", "--max-steps", 3, "--timing-steps", 1, "--confirm"]
    command = ["-m", "fast_kernels", "cifar", *DIGITS, *flags, "--log-dir", tmp_path]
    python(*command, PYTHONPATH=str(ROOT / "benchmarks"))
    outcome = Outcome.read(tmp_path)
    [arm] = outcome.arms
    assert arm.runs[0].machine == f"{outcome.machine}, with fast_kernels"
    assert arm.confirmation.machine == outcome.machine
