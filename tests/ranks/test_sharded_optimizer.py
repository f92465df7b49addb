"""KFACOptimizer under DDP, FSDP2 and ZeroRedundancyOptimizer. The checks are in the worker."""

from pathlib import Path

from processes import python


def test_any_number_of_ranks_takes_the_same_steps_and_resumes_on_any_other():
    output, _ = python(Path(__file__).with_name("optimizer_worker.py"))
    assert "passed: one process" in output
