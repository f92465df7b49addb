"""`race`, on loops that are small enough to run hundreds of times."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT
from torch import nn

from kfac_train import race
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


def test_a_rival_warms_up_and_decays_linearly():
    seen = []
    race(scored_by(lambda rates, _: seen.append(rates) or 1.0), 100, arms="adamw", trials=0)
    expected = [0.2, 0.4, 0.6, 0.8, 1.0, *(left / 95 for left in range(95, 0, -1))]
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
        (regression, {"arms": ["lion"]}, "choose from"),
        (regression, {"arms": [torch.optim.AdamW]}, "takes parameters"),
    ],
)
def test_mistakes(train, keywords, words):
    with pytest.raises(UsageError, match=words):
        race(train, 4, **keywords)


def test_a_bug_in_the_loop_is_not_taken_for_divergence():
    with pytest.raises(RuntimeError, match="shapes"):
        race(scored_by(lambda *_: torch.ones(2, 3) @ torch.ones(2, 3)), 4)


def test_runs_are_reused_until_a_variable_of_the_loop_changes(capsys):
    calls, data = [], torch.ones(3)
    train = scored_by(lambda rates, seed: calls.append(seed) or float(data.sum()))

    def again():
        return race(train, 2, arms=["adamw"], trials=0, seeds=1, log_dir="out")

    assert "reused" not in str(again())
    assert "2 of the 2 runs were reused" in str(again()) and len(calls) == 2
    assert "(reused from out)" in capsys.readouterr().out
    data[0] = 5
    assert again().scores == {"adamw": 7}
    assert "data changed" in capsys.readouterr().err


SCRIPT = """
import sys, torch, kfac_train
from kfac_train import KFACOptimizer
assert not {"optuna", "matplotlib", "kfac_train.comparison"} & set(sys.modules)
loader = torch.utils.data.DataLoader(torch.arange(8.0)[:, None], shuffle=True)

class Net(torch.nn.Linear):
    kinds = {"a", "b", "c"}

    def forward(self, x):
        return super().forward(x) * SCALE

@torch.enable_grad()
def train(make_optimizer, steps, seed):
    model = Net(1, 1)
    optimizer = make_optimizer(model)
    for _, batch in zip(range(steps), loader):
        model(batch).sum().backward()
        optimizer.step()
    return 1.0

for SCALE in sys.argv[1:]:
    SCALE = float(SCALE)
    print(SCALE, "reused" in str(kfac_train.race(train, 1, arms="adamw", trials=0, log_dir="out")))
"""


def test_a_scripts_runs_are_reused_by_another_process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("script.py").write_text(SCRIPT)
    for scales in (["1"], ["1", "2"]):
        done = subprocess.run(
            [sys.executable, "script.py", *scales], text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
    assert "1.0 True" in done.stdout and "2.0 False" in done.stdout
    assert "SCALE changed" in done.stderr
