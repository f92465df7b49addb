"""The frameworks under DDP and FSDP2. The checks are in the worker."""

from pathlib import Path

from processes import python


def test_each_framework_steps_as_in_one_process_and_resumes_exactly():
    output, _ = python(Path(__file__).with_name("ranks_worker.py"), HF_HUB_OFFLINE="1")
    assert "passed: in_lightning, fsdp" in output
