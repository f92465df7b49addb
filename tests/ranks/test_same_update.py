from pathlib import Path

import pytest
from oracles import attach
from processes import torchrun
from toys import fit

from kfac_train.models.resnet import CifarResNet
from kfac_train.preconditioner.parallel.placement import Placement
from kfac_train.preconditioner.report import memory_bytes
from kfac_train.preconditioner.settings import Settings


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_real_ranks_agree_with_one_process(ranks):
    output, _ = torchrun(ranks, Path(__file__).with_name("worker.py"))
    assert output.count("agreed") == ranks
    # What they saved goes on in one process.
    assert fit(resume="unbroken/checkpoint-00000007.pt", batch_size=4)["resumed_from_step"] == 7


@pytest.mark.parametrize("ranks", [1, 2, 5, 7, 64])
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.5, 1])
def test_every_rank_has_a_neighbour_in_every_team(ranks, fraction):
    placement = Placement([], ranks, Settings(grad_worker_fraction=fraction))
    assert (
        sorted(sum(placement.teams(), [])) == sum(placement.neighbourhoods(), []) == [*range(ranks)]
    )
    for neighbours in placement.neighbourhoods():
        assert all(neighbours[number] in team for number, team in enumerate(placement.teams()))


def test_mem_opt_shares_out_the_memory():
    layers = attach(CifarResNet(20))._layers
    placement = Placement(layers, 4, Settings(strategy="mem-opt"))
    sizes = {layer: memory_bytes(layer, "inverse")[1] for layer in layers}
    held = [sum(sizes[layer] for layer in layers if placement.holds(r, layer)) for r in range(4)]
    assert max(held) <= 0.4 * sum(sizes.values()) == 0.4 * sum(held)
