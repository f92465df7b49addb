"""What would go wrong on a GPU, found on a pretend device. One subprocess runs every case."""

import os
from pathlib import Path

import pytest
import torch
from accelerator_cases import CASES
from filelock import FileLock
from oracles import assert_same
from processes import python

each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share one run.
        folder = folder.parent
    path = folder / "accelerator.pt"
    with FileLock(folder / "accelerator.lock"):
        if not path.exists():
            python(Path(__file__).with_name("accelerator_worker.py"), path)
    return torch.load(path, weights_only=True)


@pytest.fixture
def result(results, case):
    assert "error" not in results[case], results[case]["error"]
    return results[case]


def assert_same_training(result, name, case):
    """The distance from the CPU's weights is a small part of the distance that they travelled."""

    def distance(one, other):
        return sum((one[key].double() - other[key].double()).square().sum() for key in one).sqrt()

    has_16_bits = case.endswith(("mixed types", "bfloat16"))
    tolerance = 0.05 if has_16_bits else 1e-3  # bfloat16 magnifies any rounding.
    travelled = distance(result["cpu"], result["initial"])
    assert distance(result[name], result["cpu"]) < tolerance * travelled


def test_the_device_notices_each_kind_of_fault(results):
    found = dict(results["device"])
    assert "two devices" in found.pop("two devices")
    assert found == {
        **{name: ["waits"] for name in ("item", "to the host", "from the host", "mask")},
        **{name: ["slow_calls"] for name in ("gaps", "types", "strides")},
        "none": [],
    }


def test_a_scalar_on_the_host_is_trained_beside_matrices_on_the_device(results):
    assert 0 < results["scalar"] < 1


@each_case
def test_training_gives_the_numbers_of_the_cpu(result, case):
    assert_same_training(result, "device", case)
    assert ("% rank " in result["report"]) == ("low rung" in case)


@each_case
def test_a_saved_state_resumes_exactly(result):
    assert_same(result["resumed"], result["device"])


@each_case
def test_training_goes_on_after_a_move_to_the_device_and_back(result, case):
    assert_same_training(result, "moved", case)


@each_case
def test_the_optimizer_never_waits_and_the_preconditioner_waits_once(result, case):
    for step in result["steps"]:
        assert len(step["waits"]) == (0 if case.startswith("KFACOptimizer") else 1), step["waits"]


@each_case
def test_every_foreach_call_takes_the_fast_path(result):
    assert {call for step in result["steps"] for call in step["slow_calls"]} == set()
