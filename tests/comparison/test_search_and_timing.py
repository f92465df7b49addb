import math
import time

import torch

from kfac_train.comparison import timing
from kfac_train.comparison.outcome import ArmResult
from kfac_train.comparison.search import Search, Space


def searched(loss, start, ranges, trials, **choices):
    arm = ArmResult("", False, 1)
    Search(arm, Space(start, ranges, choices), False, lambda settings, _: loss(**settings)).run(
        trials
    )
    return arm


def test_the_search_finds_an_optimum_past_diverged_trials_and_flags_an_edge():
    def loss(lr, momentum):
        return None if lr > 0.5 else abs(math.log(lr / 0.03)) + momentum

    arm = searched(loss, {"lr": 1.0, "momentum": 0.9}, {"momentum": (0.5, 0.99)}, 12)
    assert 0.02 < arm.settings["lr"] < 0.045 and arm.settings["momentum"] == 0.5
    assert arm.at_edge == ["momentum"] and len(arm.trials) <= 12


def test_the_rate_is_bracketed_at_the_final_values_of_the_other_settings():
    def loss(lr, weight_decay):
        return abs(math.log(lr * weight_decay**0.5 / 1e-3)) + abs(math.log(weight_decay / 0.3))

    arm = searched(loss, {"lr": 0.01, "weight_decay": 0.01}, {}, 12)
    alike = [t.settings for t in arm.trials if t.settings["weight_decay"] > 0.2]
    assert min(s["lr"] for s in alike) < arm.settings["lr"] < max(s["lr"] for s in alike)
    assert loss(**arm.settings) < 0.5


def test_a_rate_is_found_beyond_a_noisy_plateau():
    def loss(lr):
        return abs(math.log(lr / 3e-5)) if lr < 2e-4 else 7 + abs(math.log(lr / 3e-3)) / 100

    assert searched(loss, {"lr": 3e-3}, {"lr": (3e-5, 3e-2)}, 8).settings == {"lr": 3e-5}


def test_a_setting_that_does_nothing_costs_one_trial_a_pass_and_none_is_repeated():
    start = {"lr": 0.01, "idle": 1.0, "switch": False}
    arm = searched(
        lambda lr, idle, switch: abs(lr - 0.01) - switch, start, {}, 100, switch=[False, True]
    )
    assert arm.settings == start | {"switch": True} and not arm.at_edge
    assert sum(trial.settings["idle"] != 1 for trial in arm.trials) == 3
    assert len({str(trial.settings) for trial in arm.trials}) == len(arm.trials)


def test_a_card_is_waited_for_only_between_runs_of_steps(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("|"))
    timing.time_interleaved({name: lambda name=name: events.append(name) for name in "ab"}, 13)
    assert "".join(events) == "|aaaaaaaaaa|bbbbbbbbbb|bbb|aaa|"


def test_a_graph_that_compiles_late_is_not_timed(monkeypatch):
    clock, flags = [0.0], iter([True, True, True, False, False, True])

    def slow_compiler(graph, inputs):
        clock[0] += 1000
        return graph

    compiled = torch.compile(lambda x, flag: x + 1 if flag else x * 2, backend=slow_compiler)

    def step():
        compiled(torch.ones(2), next(flags))
        clock[0] += 1

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert timing.time_interleaved({"step": step}, 6) == {"step": 1}
    assert clock[0] == 2006
