"""KFACOptimizer under DDP, ZeRO and any mesh of shards. The checks are in the workers."""

from pathlib import Path

from processes import python


def test_any_number_of_ranks_takes_the_same_steps_and_resumes_on_any_other():
    output, _ = python(Path(__file__).with_name("optimizer_worker.py"))
    assert "passed: one process" in output


def test_any_mesh_takes_the_steps_of_one_process_and_resumes_on_any_other():
    output, _ = python(Path(__file__).with_name("mesh_worker.py"))
    assert "passed: 1 ranks" in output
