"""The CUDA path. These skip without a card."""

import contextlib
import copy
import gc
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from optimizer_runs import TOKENS, batch, distance, loss_of, net, weights
from oracles import attach, grads, images, repeating_model, small_cnn, solved, wavy
from processes import DIGITS, torchrun
from torch.testing import assert_close

from kfac_train import KFACOptimizer, lm
from kfac_train.cifar import RECIPE
from kfac_train.optimizer import replay

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
RANKS_CHOICES = ["--kfac-strategy=comm-opt", "--kfac-strategy=mem-opt", "--optimizer=kfac"]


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


@pytest.mark.parametrize("optimizer", ["sgd", "kfac"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_recipe_learns(precision, optimizer):
    flags = [*DIGITS, "--device", "cuda", "--max-steps", "60", "--precision", precision]
    flags += ["--optimizer", optimizer]
    assert RECIPE.run(flags)["val_accuracy"] > 0.9


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "kfac", "kfac --cuda-graphs"])
def test_a_language_model_learns(optimizer, captures):
    Path("text.txt").write_text("the cat sat on the mat\n" * 200)
    flags = "--data text.txt --layers 2 --width 32 --heads 2 --context 16 --max-steps 100"
    flags += f" --device cuda --precision bf16 --optimizer {optimizer}"
    assert lm.RECIPE.run(flags.split())["val_loss"] < 0.5


@pytest.mark.parametrize("optimizer", ["sgd", "kfac"])
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(first, second, optimizer):
    flags = [*DIGITS, "--optimizer", optimizer, "--log-dir", "run"]
    RECIPE.run([*flags, "--device", first, "--max-steps", "13"])
    summary = RECIPE.run([*flags, "--device", second, "--max-steps", "60"])
    assert summary["resumed_from_step"] == 13
    assert summary["val_accuracy"] > 0.9


@pytest.mark.parametrize("choice", RANKS_CHOICES)
def test_two_ranks_share_a_card_over_gloo(choice):
    flags = ["--device", "cuda:0", "--dist-backend", "gloo", choice]
    torchrun(2, "-m", "kfac_train.cifar", *DIGITS, *flags, "--max-steps", 60, "--log-dir", "run")
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("choice", RANKS_CHOICES)
def test_nccl(choice):
    flags = ["--device", "cuda", "--max-steps", 60, choice, "--log-dir", "run"]
    torchrun(2, "-m", "kfac_train.cifar", *DIGITS, *flags)
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9


def test_a_sharded_model_learns_over_nccl():
    flags = ["--device", "cuda", "--max-steps", 60, "--optimizer", "kfac", "--parallel", "fsdp"]
    torchrun(1, "-m", "kfac_train.cifar", *DIGITS, *flags, "--log-dir", "run")
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.9


@contextlib.contextmanager
def waits_raise(enabled=True):
    torch.cuda.set_sync_debug_mode("error" if enabled else "default")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def logits(model):
    return model.cpu().double()(torch.arange(TOKENS))


@pytest.mark.parametrize(
    ("dtype", "settings", "tolerance"),
    [
        (torch.float64, {"lr": 0.01}, 1e-4),
        (torch.float64, {}, 1e-4),
        (torch.float32, {}, 0.2),  # A card's products are in bfloat16.
        (torch.bfloat16, {"lr": 0.01}, 0.2),
    ],
)
def test_the_optimizer_steps_as_on_a_cpu_and_never_waits(dtype, settings, tolerance, rung):
    results, ends = [], []
    for device in ("cpu", "cuda"):
        model = net(dtype).to(device)
        optimizer = KFACOptimizer(model, **settings)
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, batch(step).to(device)).backward()
            with waits_raise(step > 0):
                optimizer.step()
        ends.append(weights(model.cpu()))
        results.append(logits(model))
    # In bfloat16 the weights also differ along what no token reaches, as whitening lifts rounding.
    if dtype != torch.bfloat16:
        assert distance(*ends) < tolerance * distance(ends[0], weights(net(dtype)))
    assert (results[0] - results[1]).norm() < tolerance * (results[0] - logits(net(dtype))).norm()


@pytest.fixture
def captures(monkeypatch):
    """It counts them. One that fails is an error."""
    monkeypatch.setattr(replay, "capture", spy := mock.Mock(wraps=replay.capture))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "KFACOptimizer could not capture")
        yield spy


def steps_on_a_card(dtype=torch.float32, **settings):
    """Each item is the weights after a step. No step but the first waits for the card."""
    model = net(dtype).cuda()
    optimizer = KFACOptimizer(model, total_steps=45, update_freq=3, **settings)
    for step in range(45):
        optimizer.zero_grad()
        (loss_of(model, batch(step).cuda()) * (torch.nan if step in (10, 36) else 1)).backward()
        with waits_raise(step > 0):
            optimizer.step()
        yield weights(model)


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_graphs_are_replayed_by_default_and_take_the_eager_steps(dtype, rung, captures):
    *_, eager = steps_on_a_card(dtype, cuda_graph=False)
    assert not captures.called
    *_, replayed = steps_on_a_card(dtype)
    assert captures.call_count >= 4
    assert distance(eager, replayed) < 0.01 * distance(eager, weights(net(dtype).cuda()))


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
def test_graphs_outlive_those_of_another_optimizer_and_cublas_workspaces(captures):
    *_, expected = steps_on_a_card()
    dropped, kept = steps_on_a_card(), steps_on_a_card()
    for _ in range(35):
        next(dropped), next(kept)
    del dropped
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    *_, found = kept
    assert distance(expected, found) < 0.01 * distance(expected, weights(net().cuda()))


def test_a_capture_leaves_random_numbers_alone_even_if_it_fails():
    def draw():
        return torch.rand(3, device="cuda")

    def draw_in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(draw).result())
        return ones + 1

    torch.manual_seed(1)
    expected, drawn, ones = [draw(), draw()], [], torch.ones(1, device="cuda")
    torch.manual_seed(1)
    assert replay.capture(draw_in_another_thread, ones.device, None).play() == 2
    with pytest.raises(torch.OutOfMemoryError):
        replay.capture(lambda: (ones + 1).new_empty(1 << 40), ones.device, None)
    assert_close([*drawn, draw()], expected, rtol=0, atol=0)
    assert replay.capture(lambda: ones + 2, ones.device, None).play() == 3


def test_a_dropped_optimizer_gives_back_the_memory_of_its_graphs(captures):
    def reserved_after_a_run():
        model = torch.nn.Linear(2048, 2048).cuda()
        optimizer = KFACOptimizer(model, cuda_graph=True)
        for _ in range(8):
            model(torch.randn(8, 2048, device="cuda")).square().mean().backward()
            optimizer.step()
        del model, optimizer
        captures.reset_mock()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first, *_, last = (reserved_after_a_run() for _ in range(4))
    assert last <= first + 2**22


def test_a_step_inside_the_users_graph_is_refused():
    optimizer = KFACOptimizer(model := net().cuda())
    loss_of(model, batch(0).cuda()).backward()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="captured"):
        optimizer.step()


def test_the_optimizers_hooks_never_wait():
    model, x = small_cnn().cuda(), images().cuda()
    optimizer = KFACOptimizer(model, update_freq=1)
    for step in range(3):
        optimizer.zero_grad()
        with waits_raise(step > 0):
            wavy(model(x)).backward()
        optimizer.step()


def test_a_scaler_finds_its_scale_with_no_wait():
    model, tokens = net().cuda(), batch(0).cuda()
    optimizer, scaler = KFACOptimizer(model), torch.amp.GradScaler(init_scale=2.0**30)
    before = loss_of(model, tokens)
    for step in range(50):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model, tokens)
        scaler.scale(loss).backward()
        with waits_raise(step > 0):
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**30 and loss_of(model, tokens) < 0.8 * before


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
def test_a_run_of_bad_gradients_reaches_the_host():
    model, tokens = net().cuda(), batch(0).cuda()
    optimizer, before = KFACOptimizer(model), weights(model)
    with pytest.raises(FloatingPointError, match="not finite"):
        for _ in range(15):
            (loss_of(model, tokens) * torch.nan).backward()
            optimizer.step()
            torch.cuda.synchronize()
    assert_close(weights(model), before, rtol=0, atol=0)
