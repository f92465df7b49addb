"""Rates, users' factories, and the rivals."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import DIGITS, final_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from toys import SignalAt, bigram, counting_sgd, fit, points, records

from kfac_train import Callback, KFACOptimizer, cifar, lm
from kfac_train.runtime.errors import DivergedError, UsageError
from kfac_train.training.checkpoints.resume import restore_optimizer
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.schedule import rate_schedule


def resolved(flags):
    return cifar.RECIPE.resolve(cifar.RECIPE.read_flags(flags.split())).options


@pytest.mark.parametrize(
    ("flags", "growth"),
    [
        ("--kfac-update-freq 0", 8),
        ("", 1),
        ("--optimizer adamw", 1),
        ("--optimizer muon", 1),
        ("--optimizer kfac --kfac-update-freq 0", 1),
        ("--optimizer toys:counting_sgd", 1),
        ("--kfac-update-freq 0 --lr 0.3", 1),
        ("--optimizer adamw --base-lr 0.3", 8),
        ("--preset kaisa", 8),
    ],
)
def test_which_rates_grow_with_processes_and_accumulation(flags, growth, monkeypatch):
    alone = resolved(flags).lr
    assert alone == 0.3 or "lr" not in flags
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert resolved(f"{flags} --batches-per-allreduce 4").lr == alone * growth


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "kfac", "soap"])
def test_input_layers_take_a_multiple_of_their_rate(optimizer):
    def rates(scale):
        layers = [nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), nn.Embedding(5, 4), nn.Embedding(5, 4)]
        model = nn.Sequential(*layers, nn.Linear(4, 5))
        model[4].weight = model[3].weight
        options = resolved(f"--optimizer {optimizer} --lr 0.5 --input-lr-scale {scale}")
        groups = options.arm.build(model, options).param_groups
        assert groups[0]["lr"] == 0.5
        rate_of = {p: group["lr"] for group in groups for p in group["params"]}
        return {name: rate_of[p] for name, p in model.named_parameters()}

    plain, scaled = rates(1), rates(4)
    assert scaled == plain | {name: 4 * plain[name] for name in ("0.weight", "2.weight")}


def test_a_factory_refuses_an_input_scale():
    with pytest.raises(UsageError, match="makes its own groups"):
        fit(optimizer=counting_sgd, input_lr_scale=3)


def test_accumulation_gives_a_language_model_the_same_run():
    Path("text").write_text("".join(f"{n} is {n * n % 17}. " for n in range(900)))
    flags = "--data text --layers 1 --width 16 --context 8 --max-steps 12 --quiet --device cpu"
    whole, parts = (
        lm.RECIPE.run(f"{flags} --batch-size {16 // n} --batches-per-allreduce {n}".split())
        for n in (1, 8)
    )
    assert parts["val_loss"] == pytest.approx(whole["val_loss"], rel=0.03)
    [record, _] = [r for r in records(next(Path("runs").iterdir())) if "lr" in r]
    assert record["train_tokens_per_second"] > 0


def test_a_language_model_that_ends_far_above_its_first_loss_has_diverged(capsys):
    class Spoil(Callback):
        def on_step_end(self, trainer):
            if trainer.step == 2:
                trainer.model[-1].weight.data.normal_(std=5)

    data = TensorDataset(*torch.randint(6, (2, 64, 5)))
    settings = {"callbacks": [Spoil()], "lr": 1e-3, "max_steps": 8}
    with pytest.raises(DivergedError, match="began at [12].* and ends at"):
        fit("run", lambda: bigram(6), data, data, criterion="token_cross_entropy", **settings)
    assert not Path("run/summary.json").exists()
    fit("classifier", **settings)
    assert "the rate may be too high" in capsys.readouterr().err


@pytest.mark.parametrize(
    "optimizer", ["toys:counting_sgd", counting_sgd, functools.partial(counting_sgd), "soap"]
)
def test_an_optimizer_from_elsewhere_follows_the_schedule_and_resumes(optimizer):
    if optimizer == "soap":
        pytest.importorskip("pytorch_optimizer")
    settings = {"optimizer": optimizer, "lr": 0.05, "log_steps": 1}
    assert fit("whole", **settings)["val_loss"] < 0.7
    assert max(record.get("lr", 0) for record in records("whole")) == pytest.approx(0.05, rel=0.05)
    with pytest.raises(SystemExit):
        fit(callbacks=[SignalAt(12)], **settings)
    fit(**settings)
    assert_same(final_weights("run"), final_weights("whole"))
    name = json.loads(Path("run/config.json").read_text())["optimizer"]
    assert name in ("toys:counting_sgd", "soap")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optimizer lion", "--optimizer must be one of.*adamw.*factory"),
        ("--optimizer nowhere:lion", "--optimizer nowhere:lion"),
        ("--optimizer toys:mlp", r"called as factory\(model, lr="),
        ("--optimizer torch.optim:AdamW", r"model.parameters\(\)"),
        ("--optimizer toys:no_optimizer", "returned NoneType"),
        ("--optimizer kfac --kfac-damping 1", "--optimizer kfac has no --kfac-damping"),
        ("--optimizer adamw --step-scale 0.5", "--step-scale has no effect with --optimizer adamw"),
        ("--lr 1 --base-lr 1", "--lr or --base-lr"),
        ("--cuda-graphs --batches-per-allreduce 2", "--cuda-graphs"),
    ],
)
def test_mistakes(flags, words):
    with pytest.raises(UsageError, match=words):
        cifar.RECIPE.run([*DIGITS, *flags.split()])


@pytest.mark.parametrize("curvature", [True, False])
def test_optimizer_kfac_is_the_plain_loops_kfac_optimizer(curvature):
    data, model = points(8), nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()
    data.tensors = data.tensors[0].double(), data.tensors[1]
    by_hand = copy.deepcopy(model)
    settings = {"optimizer": "kfac", "lr": 0.02, "weight_decay": 0.1, "decay_all": True}
    settings |= {"lr_schedule": "step", "warmup_fraction": 0, "max_steps": 5, "momentum": 0.8}
    summary = fit("run", model, data, data, kfac_update_freq=2 * curvature, **settings)
    optimizer = KFACOptimizer(by_hand, 0.02, weight_decay=0.1, update_freq=2, curvature=curvature)
    for _ in range(5):
        nn.functional.cross_entropy(by_hand(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(final_weights("run"), by_hand.state_dict(), rtol=0, atol=1e-5)
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert ("kfac_angle_degrees/0" in tags) == ("covered_share" in summary) == curvature


def test_step_scale_multiplies_the_automatic_step():
    def moved(folder, **settings):
        torch.manual_seed(0)
        start = copy.deepcopy(model := nn.Linear(4, 2))
        fit(folder, model, optimizer="kfac", max_steps=3, **settings)
        return (final_weights(folder)["weight"] - start.weight).norm().item()

    assert moved("gentle", step_scale=0.1) == pytest.approx(0.1 * moved("usual"), rel=0.2)


def test_a_resume_late_in_a_long_run_keeps_its_place_in_the_schedule():
    def schedule_for(model):
        optimizer = KFACOptimizer(model)
        return optimizer, LambdaLR(optimizer, lambda step: 1.0 if step < 30 else 1e-4)

    optimizer, scheduler = schedule_for(model := nn.Linear(4, 2))
    for _ in range(32):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step(), scheduler.step()
    resumed = schedule_for(copy.deepcopy(model))
    restore_optimizer(*resumed, optimizer.state_dict(), 32)
    assert resumed[0].rate_in_use() == pytest.approx(optimizer.rate_in_use())


def test_warm_up_stable_decay():
    options = TrainingOptions(
        max_steps=10, lr_schedule="wsd", warmup_fraction=0.2, cooldown_fraction=0.4, batch_size=4
    )
    factor = rate_schedule(options, Plan(options, 4))
    expected = [1 / 3, 2 / 3, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [factor(step) for step in range(10)] == pytest.approx(expected)


def muon_for(model, **settings):
    options = TrainingOptions(optimizer="muon", lr=0.1, weight_decay=0.1, **settings)
    return options.arm.build(model, options)


def test_muon_leaves_the_first_convolution_and_positions_to_adamw():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(4, 2))
    model.pos_embed = nn.Parameter(torch.zeros(1, 5, 4))
    hidden = muon_for(model).param_groups[0]["params"]
    assert hidden == [model[1].weight]
    text = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 2))
    assert muon_for(text).param_groups[0]["params"] == [text[1].weight]


def test_averaged_weights_are_scored_and_saved_and_a_resume_is_exact():
    history = []

    class Watch(Callback):
        def on_step_end(self, trainer):
            history.append(trainer.model[0].weight.detach().clone())

    fit("plain", callbacks=[Watch()])
    summary = fit("whole", ema_decay=0.8)
    shares = 0.8 ** torch.arange(24.0).flip(0)
    expected = torch.tensordot(shares / shares.sum(), torch.stack(history), 1)
    assert_close(final_weights("whole")["0.weight"], expected)
    scored = fit("scoring", resume="whole/" + summary["checkpoint"], eval_only=True, ema_decay=0)
    assert scored["val_loss"] == summary["val_loss"] != fit("plain")["val_loss"]
    with pytest.raises(SystemExit):
        fit(ema_decay=0.8, callbacks=[SignalAt(12)])
    fit()
    assert_same(final_weights("run"), final_weights("whole"))


@pytest.mark.parametrize(
    ("flags", "stored", "expected"),
    [
        ("", {}, ("wsd", 0.05)),
        ("--optimizer adamw", {}, ("linear", 0.3)),
        ("--lr-decay 1", {}, ("step", 0.05)),
        ("--lr-schedule cosine --warmup-fraction 0.2", {}, ("cosine", 0.2)),
        (
            "",
            {"optimizer": "kfac", "lr_schedule": "linear", "warmup_fraction": 0.3},
            ("linear", 0.3),
        ),
    ],
)
def test_kfac_optimizers_own_schedule_yields_to_flags_and_to_a_stored_run(flags, stored, expected):
    given = lm.RECIPE.read_flags(["--data", "text", *flags.split()])
    options = lm.RECIPE.resolve(given, stored).options
    assert (options.lr_schedule, options.warmup_fraction) == expected


@pytest.mark.parametrize(
    ("schedule", "total_steps"),
    [({}, 8), ({"lr_schedule": "cosine"}, 8), ({"lr_schedule": "step"}, None)],
)
def test_kfac_optimizer_is_told_the_length_unless_that_would_cut_the_schedule(
    schedule, total_steps
):
    seen = []

    class Watch(Callback):
        def on_train_start(self, trainer):
            seen.append(trainer.optimizer.total_steps)

    fit(optimizer="kfac", max_steps=8, warmup_fraction=0.25, callbacks=[Watch()], **schedule)
    assert set(seen) == {total_steps}
