import logging
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from framework_runs import forget_accelerator


def log_levels():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}


@pytest.fixture(autouse=True)
def offline_and_leaving_no_global_state(monkeypatch):
    # TRL's trainers report their use to the hub unless it is offline.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    python_state, numpy_state, levels = random.getstate(), np.random.get_state(), log_levels()
    forget_accelerator()
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"), torch.random.fork_rng([]):
        yield
    forget_accelerator()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    for logger, level in levels.items():
        logger.setLevel(level)
