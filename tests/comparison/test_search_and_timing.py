import time

import pytest
import torch

from kfac_train.comparison import search, timing
from kfac_train.comparison.outcome import Trial


def first_trials(ranges, count):
    trials = []
    for _ in range(count):
        trials.append(Trial(search.propose(ranges, trials, higher_is_better=False), 1.0))
    return [trial.settings for trial in trials]


@pytest.mark.parametrize("dimensions", [1, 3, 4])
def test_the_first_trials_fill_every_range(dimensions):
    ranges = {f"setting {number}": (1, 1e4) for number in range(dimensions)}
    trials = first_trials(ranges, 5)
    for name in ranges:
        values = [trial[name] for trial in trials]
        assert sorted(values) == [3.2, 32, 100, 320, 3200]
        assert min(values[:4]) < 100 < max(values[:4])
    assert [trial["setting 0"] for trial in trials[:3]] == [100, 3.2, 3200]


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
