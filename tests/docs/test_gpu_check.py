"""The benchmarks for a GPU, as far as a CPU can try them."""

from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.drawn import gpu_ladders
from benchmarks.gpu_check import PARTS, Part
from benchmarks.suite.problem import held_out_loss, on_device, train, untrained
from kfac_train import KFACOptimizer


def test_the_page_has_timings_failures_and_parts_that_ran_out_of_time():
    mlp = PARTS[1]._replace(arguments=[*PARTS[1].arguments, "--periods", "1", "--device", "cpu"])
    parts = [
        Part("Fails", ["-c", "raise MemoryError('the card is full')"], 60),
        Part("Hangs", ["-c", "import time; time.sleep(60)"], 0.2),
        mlp._replace(most_seconds=300),
    ]
    assert not gpu_check.write_page(parts, page := Path("page.md"), 600)
    fails, hangs, timings = page.read_text().split("## ")[1:]
    assert "exit code 1" in fails and "the card is full" in fails and "did not end" in hangs
    assert all(word in timings for word in ("over adamw", "muon", "without-graphs"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_says_so_and_fails():
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu_check.main()


def test_a_rung_of_the_gpu_ladders_learns_from_an_installed_packages_source(monkeypatch):
    for name, value in {"PACKAGES": ["pluggy", "tqdm"], "VOCABULARY": 300, "DEVICE": "cpu"}.items():
        monkeypatch.setattr(gpu_ladders, name, value)
    for name in ("CONTEXT", "HELD_OUT_WINDOWS", "HELD_OUT_ONE_IN"):
        monkeypatch.setattr(gpu_ladders, name, 8)
    problem = on_device(gpu_ladders.llama(Path(), 64, layers=1, rows=8), torch.device("cpu"))
    with torch.compiler.set_stance("force_eager"):
        model = train(problem, lambda model: KFACOptimizer(model, total_steps=15), 15, seed=1)
    before = held_out_loss(problem, untrained(problem, seed=1), "test")
    assert held_out_loss(problem, model, "test") < 0.9 * before
