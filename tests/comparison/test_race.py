"""`race`, on loops that are small enough to run hundreds of times."""

import math
import runpy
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


def test_a_file_that_the_loop_reads_is_checked_and_one_that_it_writes_is_not():
    def score(rates, seed):
        Path("log.txt").write_text(str(seed))
        return int(Path("log.txt").read_text()) * int(Path("data.txt").read_text())

    def again():
        return race(scored_by(score), 1, arms=["adamw"], trials=0, seeds=1, log_dir="out")

    Path("data.txt").write_text("1")
    again()
    Path("log.txt").unlink()
    assert "reused" in str(again())
    Path("data.txt").write_text("10")
    assert again().scores == {"adamw": 10}


def test_a_race_in_which_everything_diverges_still_reports():
    result = race(scored_by(lambda *_: math.nan), 2, arms=["muon", "adamw"], seeds=1, log_dir="out")
    assert "adamw diverged, so it sets no target" in str(result)


IMPORTS_LITTLE = """
import sys
from kfac_train import KFACOptimizer
assert not {"optuna", "matplotlib", "kfac_train.comparison"} & set(sys.modules)
"""
SCRIPT = """
import sys, torch, kfac_train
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


def test_a_scripts_runs_are_reused_by_another_process(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "-c", IMPORTS_LITTLE + SCRIPT, "1"], check=True)
    monkeypatch.setattr(sys, "argv", ["script.py", "1", "2"])
    runpy.run_path("script.py", run_name="__main__")
    said = capsys.readouterr()
    assert "1.0 True" in said.out and "2.0 False" in said.out and "SCALE changed" in said.err
