from pathlib import Path

import pytest
from optimizer_worker import SAVED_AT, STEPS, load, new_model, train, with_optimizer
from processes import torchrun
from torch.testing import assert_close


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_any_number_of_ranks_takes_the_same_steps_and_resumes_on_any_other():
    for ranks in (2, 3, 4):
        output, _ = torchrun(ranks, Path(__file__).with_name("optimizer_worker.py"), "saved-on-2")
        assert output.count("agreed") == ranks
    expected = train(with_optimizer(new_model()), range(STEPS))
    for folder in ("saved-on-2", "saved-on-4"):
        resumed = load(with_optimizer(new_model()), folder)
        assert_close(train(resumed, range(SAVED_AT, STEPS)), expected)
