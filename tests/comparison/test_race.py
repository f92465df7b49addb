"""`race`, on loops that are small enough to run hundreds of times."""

import copy
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT
from torch import nn

import kfac_train
from kfac_train import race
from kfac_train.comparison.outcome import Outcome
from kfac_train.runtime.errors import UsageError


def regression(make_optimizer, steps, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = make_optimizer(model)

    def loss(count):
        inputs = torch.randn(count, 4)
        return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))

    for _ in range(steps):
        optimizer.zero_grad()
        loss(32).backward()
        optimizer.step()
    with torch.no_grad():
        return loss(256)


def scored_by(score):
    """A loop whose score is a known function of the rates that its optimizer went through."""

    def train(make_optimizer, steps, seed):
        optimizer, rates = make_optimizer(nn.Linear(1, 1)), []
        for _ in range(steps):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
        return score(rates, seed)

    return train


def test_the_default_race_its_report_and_its_files(capsys):
    result = race(regression, 20, trials=2, seeds=2, log_dir="out")
    text, outcome = str(result), result.outcome
    assert "adamw, search trial 1" in capsys.readouterr().out
    assert "kfac-optimizer is KFACOptimizer, run with no search" in text
    assert "To reach adamw's score after 20 steps" in text and "noise" in text
    assert [bool(arm.trials) for arm in outcome.arms] == [False, True, True]
    assert Outcome.read(Path("out")).arm("muon").runs == outcome.arm("muon").runs
    assert Path("out/budgets.png").exists() and "| muon " in Path("out/report.md").read_text()

    for arm in outcome.arms:  # The printed line makes the optimizer that was scored.

        def make(model, arm=arm):
            assert arm.python in text
            optimizer = eval(arm.python, {"torch": torch, "kfac_train": kfac_train, "model": model})
            if arm.trials:
                schedule = torch.optim.lr_scheduler.LambdaLR(
                    optimizer, lambda step: min((step + 1) / 2, 1, (20 - step) / 12)
                )
                optimizer.register_step_post_hook(lambda *_: schedule.step())
            return optimizer

        again = sum(float(regression(make, 20, seed)) for seed in (1, 2)) / 2
        assert again == pytest.approx(result.scores[arm.name], rel=1e-3)


def test_a_rival_warms_up_holds_and_decays_linearly():
    seen = []
    race(scored_by(lambda rates, _: seen.append(rates) or 1.0), 100, arms="adamw", trials=0)
    expected = [*(n / 10 for n in range(1, 11)), *[1] * 30, *(n / 60 for n in range(60, 0, -1))]
    assert seen[0] == pytest.approx([3e-3 * share for share in expected])


@pytest.mark.parametrize("ideal", [2e-7, 3e-5, 0.01, 5.0])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_rate_is_found_wherever_it_lies(ideal, sign):
    train = scored_by(lambda rates, _: sign * abs(math.log(max(rates) / ideal)))
    arm = race(
        train, 4, arms=["adamw"], trials=10, seeds=1, higher_is_better=sign < 0
    ).outcome.arms[0]
    rates = [trial.settings["lr"] for trial in arm.trials]
    assert ideal / 2.5 < arm.settings["lr"] < ideal * 2.5
    assert min(rates) < arm.settings["lr"] < max(rates) and "lr" not in arm.at_edge


def raise_(error):
    raise error


@pytest.mark.parametrize(
    "fail",
    [
        lambda: math.nan,
        lambda: torch.tensor(math.inf),
        lambda: math.exp(1e4),
        lambda: int(math.nan),
        lambda: raise_(RuntimeError("the gradient is non-finite")),
        lambda: torch.multinomial(torch.tensor([math.nan]), 1),
        lambda: raise_(ValueError("the loss is NaN/Inf.")),
    ],
)
def test_a_diverged_trial_counts_and_the_race_goes_on(fail):
    train = scored_by(lambda rates, _: fail() if max(rates) > 1e-5 else -max(rates))
    arm = race(train, 4, arms=["adamw"], trials=2, seeds=1).outcome.arms[0]
    assert arm.trials[0].score is None and 1e-6 < arm.settings["lr"] <= 1e-5


def test_an_arm_that_always_diverges_is_reported_as_such():
    def poisoned(model, lr, weight_decay):
        nn.init.constant_(model[0].weight, math.nan)
        return torch.optim.SGD(model.parameters(), lr)

    result = race(regression, 4, arms=[poisoned, "adamw"], trials=1, seeds=1, log_dir="out")
    assert result.scores["poisoned"] is None and result.scores["adamw"] > 0
    assert "poisoned diverged" in str(result)


def test_a_rate_that_diverges_on_a_new_seed_is_lowered():
    limits = {0: 4e-3, 1: 4e-3, 2: 2e-3}
    train = scored_by(lambda rates, seed: -max(rates) if max(rates) < limits[seed] else math.nan)
    result = race(train, 4, arms=["adamw"], trials=1, seeds=2)
    assert result.scores["adamw"] == -1.5e-3 and "half that rate" in str(result)


@pytest.mark.parametrize(
    ("train", "keywords", "words"),
    [
        (scored_by(lambda *_: None), {}, "must return one number.*None"),
        (scored_by(lambda *_: "0.5"), {}, "must return one number.*str"),
        (scored_by(lambda *_: torch.ones(3)), {}, r"must return one number.*\(3,\)"),
        (lambda make, steps, seed: 1.0, {}, "asked for 4 steps, but took 0"),
        (lambda make, steps, seed: regression(make, 3, seed), {}, "but took 3"),
        (lambda make, steps, seed: regression(make, 9, seed), {}, "but took 9"),
        (lambda make, steps, seed: make(nn.Linear(1, 1).parameters()), {}, "takes the model"),
        (regression, {"seeds": [1, 2]}, "seeds is a count"),
        (regression, {"resume": True}, "needs the log_dir"),
        (regression, {"budgets": [0]}, "must be positive"),
        (regression, {"baselines": "sgd"}, "not one of the arms"),
        (regression, {"arms": ["lion"]}, "choose from"),
        (regression, {"arms": [torch.optim.AdamW]}, "takes parameters"),
    ],
)
def test_mistakes(train, keywords, words):
    with pytest.raises(UsageError, match=words):
        race(train, 4, **keywords)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
        FileNotFoundError(2, "No such file", "runs/inf/score.txt"),
        OSError("cannot open inf"),
        ImportError("No module named nan"),
        RuntimeError("failed reading data/inf/model.pt"),
        ValueError("nan.csv has no column 'inf' or inf_time"),
        torch.OutOfMemoryError("tried to allocate inf GiB"),
    ],
)
def test_a_bug_in_the_loop_is_not_taken_for_divergence(error):
    with pytest.raises(type(error)):
        race(scored_by(lambda *_: raise_(error)), 4, arms="adamw")


def test_nothing_diverges_before_its_first_step():
    with pytest.raises(ValueError):
        race(lambda *_: raise_(ValueError("Input contains NaN.")), 4)


def small_race(train, **keywords):
    return race(train, 1, **{"arms": "adamw", "trials": 0, "seeds": 2, "log_dir": "out"} | keywords)


def test_runs_are_reused_only_on_request_and_none_is_lost(monkeypatch):
    train = scored_by(lambda *_: float(os.environ["SCORE"]))
    for score in (1, 2, 3):
        monkeypatch.setenv("SCORE", str(score))
        result = small_race(train)
        assert result.scores == {"adamw": score} and "reused" not in str(result)
    kept = [Outcome.read(Path(f"out/earlier-{n}")).arms[0].runs[0].score for n in (1, 2)]
    assert kept == [1, 2]
    monkeypatch.delenv("SCORE")
    result = small_race(train, resume=True)
    assert result.scores == {"adamw": 3} and "2 of the 2 runs were reused" in str(result)
    assert small_race(train, resume=True, log_dir="out/earlier-1").scores == {"adamw": 1}


def test_a_resumed_race_takes_nothing_from_the_race_before_it():
    small_race(scored_by(lambda *_: 1.0))
    with pytest.raises(KeyboardInterrupt):
        small_race(scored_by(lambda _, seed: 2.0 if seed == 1 else raise_(KeyboardInterrupt)))
    result = small_race(scored_by(lambda *_: 4.0), resume=True)
    assert [run.score for run in result.outcome.arms[0].runs] == [2, 4]


def classifier(score):
    def train(make_optimizer, steps, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        optimizer, inputs = make_optimizer(model), torch.randn(steps + 8, 32, 4)
        labels = inputs[..., :3].argmax(-1)
        for step in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[step]), labels[step]).backward()
            optimizer.step()
        with torch.no_grad():
            return score(model(inputs[steps:]).flatten(0, 1), labels[steps:].flatten())

    return train


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).float().mean()


@pytest.mark.parametrize("score", [accuracy, nn.functional.cross_entropy])
@pytest.mark.parametrize("higher_is_better", [False, True])
def test_a_score_that_is_read_the_wrong_way_round_gives_no_verdict(score, higher_is_better):
    settings = {"arms": ["sgd", "adamw"], "trials": 6, "budgets": [1]}
    text = str(race(classifier(score), 12, higher_is_better=higher_is_better, **settings))
    is_wrong = higher_is_better != (score is accuracy)
    assert (f"higher_is_better={not higher_is_better}" in text) == is_wrong
    assert ("At full length sgd is" in text) != is_wrong


def test_a_small_gain_is_no_mistake_if_new_seeds_show_it():
    def fine_tuned(rates, seed):
        return 2 + seed - min(max(rates), 3e-5) * 1000 + 5 * (max(rates) > 2e-4)

    assert not race(scored_by(fine_tuned), 1, arms="adamw", trials=6).outcome.mistake


def test_untuned_rivals_give_no_verdict():
    text = str(race(regression, 4, arms=["sgd", "adamw"], trials=0, seeds=1))
    assert "no verdict" in text and "At full length" not in text and "sgd takes" not in text


def on(make_model):
    def train(make_optimizer, steps, seed):
        optimizer = make_optimizer(model := make_model())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return 1.0

    return train


def test_a_model_that_an_earlier_run_trained_is_refused_and_one_that_is_reset_is_not():
    shared, first = nn.Linear(2, 2), nn.Linear(2, 2).state_dict()
    for make_model in (lambda: shared, lambda: nn.Sequential(shared, nn.Linear(2, 1))):
        with pytest.raises(UsageError, match="same model in every call"):
            small_race(on(make_model), log_dir=None)
    frozen = copy.deepcopy(shared).requires_grad_(False)
    for make_model in (
        lambda: shared.load_state_dict(first) and shared,
        lambda: copy.deepcopy(shared),
        lambda: nn.Sequential(frozen, nn.Linear(2, 1)),
    ):
        assert small_race(on(make_model), log_dir=None).scores == {"adamw": 1}


def test_data_that_an_earlier_run_used_up_is_refused():
    batches = iter(range(1))

    def train(make_optimizer, steps, seed):
        optimizer = make_optimizer(nn.Linear(1, 1))
        for _ in itertools.islice(batches, steps):
            optimizer.step()
        return 1.0

    with pytest.raises(UsageError, match="but took 0"):
        small_race(train)


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_every_rival_decays_matrices_and_nothing_else(name):
    def train(make_optimizer, steps, seed):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2))
        before, optimizer = copy.deepcopy(model), make_optimizer(model)
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        for weight, was in zip(model.parameters(), before.parameters()):
            assert torch.equal(weight, was) == (weight.ndim == 1)
        return 1.0

    assert small_race(train, arms=name, log_dir=None).scores == {name: 1}


def test_muons_search_reaches_a_high_rate_for_embeddings_and_a_strong_decay():
    def train(make_optimizer, steps, seed):
        optimizer = make_optimizer(
            nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        )
        own, tables = optimizer.param_groups[0], optimizer.param_groups[-1]
        ratios = own["lr"] / 0.02, tables["lr"] / own["lr"] / 30, own["weight_decay"] / 0.7
        optimizer.step()
        return sum(abs(math.log(ratio)) for ratio in ratios)

    best = race(train, 1, arms="muon", seeds=1).outcome.arms[0].settings
    assert best["embedding_lr"] / best["lr"] == pytest.approx(30, rel=0.2)
    assert 0.7 / 3 < best["weight_decay"] < 0.7 * 3


def test_several_targets_longer_runs_and_an_arm_that_needs_no_search():
    def slow(model, total_steps):
        return torch.optim.SGD(model.parameters(), 0.01 / total_steps)

    settings = {"baselines": ["adamw", "sgd"], "budgets": [2], "trials": 1, "seeds": 1}
    result = race(regression, 8, arms=[slow, "adamw", "sgd"], **settings)
    assert result.outcome.arm("slow").budgets() == [8, 16] and not result.outcome.arms[0].trials
    assert "To reach sgd's" in str(result) and "slow(model, total_steps=8)" in str(result)


def test_an_arm_that_takes_total_steps_is_searched_but_keeps_its_own_schedule():
    made = []

    def steady(model, lr, weight_decay, total_steps):
        made.append((lr, total_steps, torch.optim.SGD(model.parameters(), lr)))
        return made[-1][-1]

    result = race(regression, 8, arms=[steady], trials=3, seeds=1, budgets=())
    assert len(result.outcome.arms[0].trials) >= 3
    assert all((own.param_groups[0]["lr"], steps) == (lr, 8) for lr, steps, own in made)


def test_a_race_in_which_everything_diverges_still_reports():
    result = race(scored_by(lambda *_: math.nan), 2, arms=["muon", "adamw"], seeds=1, log_dir="out")
    assert "adamw diverged, so it sets no target" in str(result)


IMPORTS_LITTLE = """
import sys
from kfac_train import KFACOptimizer
assert not {"matplotlib", "kfac_train.comparison"} & set(sys.modules)
"""


def test_the_optimizer_alone_imports_none_of_it():
    subprocess.run([sys.executable, "-c", IMPORTS_LITTLE], check=True, cwd=ROOT)
