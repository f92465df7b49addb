"""The CUDA path. These skip without a card."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from oracles import attach, images, small_cnn, solved, wavy
from processes import DIGITS, torchrun
from torch.testing import assert_close

from kfac_train.cifar import RECIPE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize("method", ["inverse", "eigen"])
def test_the_update_equals_the_cpus(method):
    on_cpu, on_card = small_cnn(), small_cnn().cuda()
    assert_close(
        solved(on_card, lambda: wavy(on_card(images().cuda())), method=method),
        solved(on_cpu, lambda: wavy(on_cpu(images())), method=method),
        check_device=False,
    )


def test_a_step_without_a_decomposition_waits_for_the_card_once():
    model, x = small_cnn().cuda(), images(100).cuda()
    preconditioner = attach(model, factor_update_freq=1)
    for step in range(12):
        model.zero_grad()
        loss = wavy(model(x))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if step == 11 else "default")
            loss.backward()
            preconditioner.step()
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_recipe_learns(precision):
    flags = [*DIGITS, "--device", "cuda", "--max-steps", "60", "--precision", precision]
    assert RECIPE.run(flags)["val_accuracy"] > 0.9


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("strategy", ["comm-opt", "mem-opt"])
def test_nccl(strategy):
    flags = ["--device", "cuda", "--max-steps", 60, "--kfac-strategy", strategy, "--log-dir", "run"]
    torchrun(2, "-m", "kfac_train.cifar", *DIGITS, *flags)
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9
