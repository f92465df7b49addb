"""The CUDA path. These skip without a card."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from oracles import attach, grads, images, repeating_model, small_cnn, solved, wavy
from processes import DIGITS, torchrun
from torch.testing import assert_close

from kfac_train import KFACOptimizer, lm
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


@pytest.mark.parametrize("method", ["inverse", "eigen"])
@pytest.mark.parametrize("max_factor_dim", [1, 4, 64])
def test_layers_solved_together_equal_the_cpus(method, max_factor_dim):
    on_cpu, tokens = repeating_model(), torch.randint(7, (5, 6))
    on_card = copy.deepcopy(on_cpu).cuda()
    for model, inputs in ((on_cpu, tokens), (on_card, tokens.cuda())):
        preconditioner = attach(model, method=method, max_factor_dim=max_factor_dim)
        wavy(model(inputs)).backward()
        assert preconditioner.step()
    assert_close(grads(on_card), grads(on_cpu), check_device=False)


def test_a_compiled_model_gets_the_same_update():
    model, x = small_cnn().cuda(), images().cuda()
    expected = solved(model, lambda: wavy(model(x)))
    compiled = torch.compile(model, fullgraph=True)
    assert_close(solved(model, lambda: wavy(compiled(x))), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_gradient_is_skipped(poison):
    model = small_cnn().float().cuda()
    preconditioner = attach(model)
    wavy(model(images().float().cuda())).backward()
    model[2].bias.grad[1] = poison
    assert not preconditioner.step()


def test_a_step_with_a_refresh_waits_for_the_card_once():
    model, x = small_cnn().cuda(), images(100).cuda()
    preconditioner = attach(model, update_freq=1)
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


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "kfac"])
def test_a_language_model_learns(optimizer):
    Path("text.txt").write_text("the cat sat on the mat\n" * 200)
    flags = "--data text.txt --layers 2 --width 32 --heads 2 --context 16 --max-steps 100"
    flags += f" --device cuda --precision bf16 --optimizer {optimizer}"
    assert lm.RECIPE.run(flags.split())["val_loss"] < 0.5


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(first, second):
    flags = [*DIGITS, "--log-dir", "run"]
    RECIPE.run([*flags, "--device", first, "--max-steps", "13"])
    summary = RECIPE.run([*flags, "--device", second, "--max-steps", "60"])
    assert summary["resumed_from_step"] == 13
    assert summary["val_accuracy"] > 0.9


@pytest.mark.parametrize("strategy", ["comm-opt", "mem-opt"])
def test_two_ranks_share_a_card_over_gloo(strategy):
    flags = ["--device", "cuda:0", "--dist-backend", "gloo", "--kfac-strategy", strategy]
    torchrun(2, "-m", "kfac_train.cifar", *DIGITS, *flags, "--max-steps", 60, "--log-dir", "run")
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("strategy", ["comm-opt", "mem-opt"])
def test_nccl(strategy):
    flags = ["--device", "cuda", "--max-steps", 60, "--kfac-strategy", strategy, "--log-dir", "run"]
    torchrun(2, "-m", "kfac_train.cifar", *DIGITS, *flags)
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9


@pytest.mark.parametrize("compile", [False, True])
def test_the_optimizer_steps_as_on_a_cpu_and_never_waits_for_the_card(compile):
    results = []
    for device in ("cpu", "cuda"):
        model = small_cnn().to(device)
        optimizer = KFACOptimizer(model, 0.05, compile=compile and device == "cuda")
        for step in range(6):
            optimizer.zero_grad()
            loss = wavy(model(images(seed=step).to(device)))
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                loss.backward()
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        results.append(model.state_dict())
    assert_close(*results, check_device=False, rtol=0, atol=1e-6)
