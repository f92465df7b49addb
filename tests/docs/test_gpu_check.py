"""`make gpu-check` writes one page, whatever becomes of its parts."""

from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import PARTS, Part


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
    assert all(word in timings for word in ("over adamw", "muon", "kfac-optimizer-replayed"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_says_so_and_fails():
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu_check.main()
