import math
from pathlib import Path

import pytest
from oracles import attach
from processes import torchrun
from toys import fit

from kfac_train.curvature.stacks import group_alike
from kfac_train.models.resnet import CifarResNet
from kfac_train.preconditioner.placement import Placement, share_out
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.stack import FactorStack


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_real_ranks_agree_with_one_process(ranks):
    output, _ = torchrun(ranks, Path(__file__).with_name("worker.py"))
    assert output.count("agreed") == ranks
    # What they saved goes on in one process.
    assert fit(resume="unbroken/checkpoint-00000007.pt", batch_size=4)["resumed_from_step"] == 7


@pytest.mark.parametrize("ranks", [1, 2, 5, 7, 64])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.5, 1])
def test_every_receiver_group_has_a_rank_of_every_worker_group(ranks, fraction):
    placement = Placement(ranks, Settings(grad_worker_fraction=fraction))
    assert (
        sorted(sum(placement.worker_groups(), []))
        == sum(placement.receiver_groups(), [])
        == [*range(ranks)]
    )
    for receivers in placement.receiver_groups():
        assert all(
            receivers[number] in workers for number, workers in enumerate(placement.worker_groups())
        )


def test_mem_opt_shares_out_the_memory():
    layers = attach(CifarResNet(20))._observer.layers
    stacks = [FactorStack(alike, "inverse") for alike in group_alike(layers, parts=4)]
    held = [0] * 4
    for stack, owner in zip(stacks, share_out([stack.solve_cost for stack in stacks], 4)):
        held[owner] += sum(map(math.prod, stack.decomposition_shapes))
    assert max(held) <= 0.4 * sum(held)
