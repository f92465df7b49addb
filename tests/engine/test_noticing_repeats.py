"""KFACOptimizer notices how often its examples come again."""

import re
import statistics
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.inputs import examples_first
from kfac_train.optimizer import hashes as hashing
from kfac_train.optimizer.graphs import as_examples
from kfac_train.optimizer.repeats import SKETCH_SIZE, first_epoch_of, merged, shares_of_data
from kfac_train.optimizer.scales import Scales


def share_of_data(sketch):
    return shares_of_data(sketch)[0]


def hashes_of(inputs):
    return hashing.hashes_of(inputs).of_all


def sketch_of(*batches):
    sketch = torch.zeros(SKETCH_SIZE)
    for batch in batches:
        sketch = merged(sketch, hashes_of([batch]))
    return sketch


@pytest.mark.parametrize(("size", "seen"), [(20, 200), (1000, 500), (1000, 9000), (50_000, 30_000)])
@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bfloat16])
def test_the_size_of_a_data_set_is_estimated_from_draws(size, seen, dtype):
    data = torch.randint(50, (size, 6)).to(dtype)
    sketch = sketch_of(*data[torch.randint(size, (seen,))].chunk(10))
    assert 1 / share_of_data(sketch).item() == pytest.approx(size, rel=0.4)


def test_fresh_data_with_a_few_common_examples_does_not_seem_to_repeat():
    data = torch.randn(5000, 4)
    data[::3], data[1::10] = 0, 1
    assert share_of_data(sketch_of(*data.chunk(20))) == 0


def test_a_sketch_does_not_depend_on_the_order_or_the_split_of_the_examples():
    data = torch.randint(8, (600, 3))
    of_ranks = [sketch_of(part) for part in data[torch.randperm(600)].chunk(3)]
    assert torch.equal(merged(*of_ranks), sketch_of(data))


def test_a_text_has_one_hash_however_it_is_padded_and_whatever_comes_first():
    texts, labels = F.pad(torch.randint(1, 9, (50, 8)), (0, 1)), torch.zeros(50)
    hashes = hashes_of([labels, texts])
    assert len(hashes.unique()) == 50
    assert torch.equal(hashes, hashes_of([labels, F.pad(texts, (0, 5)), torch.arange(14)[None]]))


def epochs_in(optimizer):
    found = re.search(r"repeats, about (\d+) times", str(optimizer.report()))
    return found and int(found[1])


HOW = ["whole", "accumulated", "by parts", "compiled", "zeroed late", "fresh", "fresh pairs"]


@pytest.mark.parametrize("how", HOW)
def test_the_report_counts_the_epochs(how):
    model, data = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(96, 6)
    optimizer = KFACOptimizer(model, total_steps=100)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    for step in range(9):
        batch = torch.randn(48, 6) if "fresh" in how else data.chunk(2)[step % 2]
        batch = batch.repeat(2 if "pairs" in how else 1, 1)
        optimizer.zero_grad()
        for part in batch.chunk(3 if how == "accumulated" else 1):
            output = model[2](model[0](part).tanh()) if how == "by parts" else call(part)
            if how == "zeroed late":
                optimizer.zero_grad()
            output.square().mean().backward()
        optimizer.step()
    torch.compiler.reset()
    # Only one half has come again at a refresh, so more is taken to be unseen.
    assert epochs_in(optimizer) == (None if "fresh" in how else 45)


@pytest.mark.parametrize(("channels", "side", "pad"), [(3, 32, 4), (1, 8, 1), (3, 100, 4)])
def test_a_shifted_photograph_often_keeps_its_hash(channels, side, pad):
    images = torch.randint(256, (200, channels, side, side)) / 255
    padded, hashes = F.pad(images, (pad,) * 4), hashes_of([images])
    shifted = hashes_of([padded[..., :side, pad : pad + side]])
    assert len(hashes.unique()) == 200
    assert 0.3 < (shifted == hashes).float().mean() < 1
    assert torch.isin(shifted, hashes).sum() == (shifted == hashes).sum()


@pytest.mark.parametrize("kind", ["boards", "one background"])
def test_different_images_that_share_patches_do_not_seem_to_repeat(kind):
    if kind == "boards":
        images = torch.randint(3, (640, 1, 9, 9)).float()
    else:
        images = torch.rand(3, 40, 40).repeat(640, 1, 1, 1)
        images[:, :, :8] = torch.rand(640, 3, 8, 40)
    assert share_of_data(sketch_of(*images.chunk(20))) == 0


def test_a_small_batch_of_frames_with_one_centre_has_different_hashes():
    images = torch.rand(3, 40, 40).repeat(4, 1, 1, 1)
    images[:, :, :8] = torch.rand(4, 3, 8, 40)
    for size in 1, 2, 4:
        assert len(torch.cat([hashes_of([own]) for own in images.split(size)]).unique()) == 4


@pytest.mark.parametrize("shape", [(40, 40), (500, 32)])
def test_a_large_constant_argument_does_not_make_fresh_data_seem_to_repeat(shape):
    constant = torch.rand(shape)
    hashes = [hashes_of([torch.randn(32, 16), constant]) for _ in range(10)]
    assert share_of_data(merged(*hashes)) == 0


def test_a_mask_and_positions_that_follow_the_padding_do_not_hide_repeats():
    def hashes(length):
        tokens = F.pad(texts, (0, length - 6))
        return hashes_of([tokens, torch.ones(length, length).tril(), torch.arange(length)])

    texts = torch.randint(1, 50, (32, 6))
    assert torch.equal(hashes(8), hashes(11))


def test_a_validation_pass_with_gradients_is_not_taken_for_the_next_batch():
    model, held_out = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 1)), torch.randn(48, 6)
    optimizer = KFACOptimizer(model, total_steps=100)
    for _ in range(9):
        model(held_out)
        optimizer.zero_grad()
        model[1](model[0](torch.randn(48, 6))).square().mean().backward()
        optimizer.step()
    assert epochs_in(optimizer) is None


def epochs_of(model, batches, call=None):
    """Two batches take turns unless they are fresh, so about 41 epochs are seen in 100 steps."""
    optimizer = KFACOptimizer(model, total_steps=100)
    for batch in batches:
        optimizer.zero_grad()
        (model if call is None else call)(*batch).square().mean().backward()
        optimizer.step()
    return epochs_in(optimizer)


def shuffled_halves(size, is_fresh=False):
    """Indices of nine batches, out of 9 × size examples."""
    return [size * (step if is_fresh else step % 2) + torch.randperm(size) for step in range(9)]


class Sequences(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.tokens, self.head = how, nn.Embedding(30, 8), nn.Linear(8, 4)
        is_recurrent = how in ("recurrent", "each step", "as long as the batch")
        self.body = nn.GRU(8, 8) if is_recurrent else nn.TransformerEncoderLayer(8, 2, 8)

    def forward(self, x):
        x = x if x.is_floating_point() else self.tokens(x)
        x = self.body(x.transpose(0, 1) if self.how == "transposed inside" else x)
        x = x[0] if isinstance(x, tuple) else x
        return self.head(x if self.how == "each step" else x.mean(int(self.how == "forgotten")))


SEQUENCE_FIRST = ["recurrent", "each step", "as long as the batch", "attention", "compiled"]


@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize("how", [*SEQUENCE_FIRST, "transposed inside", "forgotten"])
def test_examples_are_found_on_either_axis_of_sequences(how, is_fresh):
    model, data = Sequences(how), torch.randint(30, (9 * 48, 7))
    data = torch.randn(9 * 48, 48, 8) if how == "as long as the batch" else data
    axis = int(how in SEQUENCE_FIRST)
    batches = [[data[own].transpose(0, axis)] for own in shuffled_halves(48, is_fresh)]
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else None
    found = epochs_of(model, batches, call)
    torch.compiler.reset()
    assert found == (None if is_fresh else 45)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, *graphs):
        nodes, edges, owners = graphs if len(graphs) > 1 else map(graphs[0].get, "xeo")
        nodes = self.atoms(nodes)
        nodes = nodes.index_add(0, edges[1], nodes[edges[0]]).tanh()
        return self.head(torch.zeros(16, 8).index_add(0, owners, nodes))


@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_shuffled_graphs_of_few_kinds_of_node_are_recognised(is_wrapped, is_fresh):
    atoms, chain = torch.eye(4)[torch.randint(4, (9 * 16, 14))], torch.arange(14).unfold(0, 2, 1)
    edges = torch.cat([chain + 14 * graph for graph in range(16)]).T
    edges, owners = torch.cat([edges, edges.flip(0)], 1), torch.arange(16).repeat_interleave(14)
    batches = [[atoms[own].flatten(0, 1), edges, owners] for own in shuffled_halves(16, is_fresh)]
    if is_wrapped:
        batches = [[UserDict(e=edges, x=nodes, o=owners)] for nodes, *_ in batches]
    found = epochs_of(GraphNet(), batches)
    assert found is None if is_fresh else 35 < found < 50


def test_an_edge_list_that_does_not_join_the_rows_leaves_each_row_its_own_hash():
    edges, users, items = torch.randint(900, (2, 70)), torch.zeros(32).long(), torch.arange(32)
    forwards, backwards = (as_examples([edges, users, own]) for own in (items, items.flip(0)))
    assert len(hashes_of(forwards).unique()) == 32
    assert torch.equal(hashes_of(forwards), hashes_of(backwards).flip(0))


@pytest.mark.parametrize("rows", [20, 38, 1])
def test_a_graphs_further_inputs_count_for_its_nodes_its_edges_or_the_whole(rows):
    edges = torch.arange(20).unfold(0, 2, 1).T
    graph = torch.zeros(20).long(), torch.cat([edges, edges.flip(0)], 1)
    first, second = (hashes_of(as_examples([*graph, own])) for own in torch.randn(2, rows, 3))
    assert not torch.isin(first, second).any()


def test_fresh_pairs_of_the_same_nodes_do_not_seem_to_repeat():
    nodes, pairs = torch.randn(500, 4), torch.randint(500, (8, 2, 32))
    pairs[:, 0, 0] = 499
    assert share_of_data(merged(*(hashes_of(as_examples([nodes, own])) for own in pairs))) == 0


@pytest.mark.parametrize("is_sequence_first", [False, True])
def test_a_mask_that_is_larger_than_the_tokens_is_not_taken_for_the_data(is_sequence_first):
    tokens = torch.randint(50, (4, 24))
    given = tokens.T if is_sequence_first else tokens
    found = examples_first([given, torch.ones(24, 24)], torch.ones(96, 50), is_sequence_first)
    assert torch.equal(hashes_of(found), hashes_of([tokens]))


def test_repeats_are_seen_where_no_layer_gives_samples():
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 6))

        def forward(self, x):
            return (x[:, None] - self.weight).sin()

    data = torch.randn(96, 6)
    assert epochs_of(Weights(), [[data[own]] for own in shuffled_halves(48)]) == 45


def estimated_size(batches):
    sketch, first_epoch = torch.zeros(SKETCH_SIZE), torch.zeros(())
    for batch in batches:
        sketch = merged(sketch, hashes_of([batch]))
        first_epoch = first_epoch_of(sketch, first_epoch)
    return (1 / shares_of_data(sketch, first_epoch)[0]).item()


@pytest.mark.parametrize(("size", "batch"), [(2000, 64), (20_000, 512)])
def test_the_first_batch_of_a_second_epoch_gives_the_size_of_the_data(size, batch):
    def estimate():
        data = torch.randn(size, 3)
        return estimated_size([*data[: 6 * batch].chunk(6), data[torch.randperm(size)[:batch]]])

    # Were all pairs counted, it would be about three times too large. The first repeat is not
    # counted, so it errs on the large side.
    assert 0.8 < statistics.median(estimate() for _ in range(9)) / size < 1.5


def shares_in_use(batches):
    """After each step, the share of the data that a step is taken to see."""
    model, shares = nn.Linear(3, 1), []
    optimizer = KFACOptimizer(model, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        shares.append(Scales(*optimizer.state[model.weight]["scales"]).data_share.item())
    return shares


def test_a_few_common_examples_soon_stop_counting_as_repeats():
    data = torch.randn(150, 16, 3)
    data[:, :3] = data[0, :3]
    assert not any(shares_in_use(data)[20:])


def test_draws_that_meet_by_chance_count_only_once_an_epoch_can_have_passed():
    data = torch.randn(6400, 3)
    early, late = (shares_in_use(data[torch.randint(6400, (n, 128))])[-1] for n in (14, 150))
    assert early == 0 and late == pytest.approx(128 / 6400, rel=0.3)


def test_draws_with_replacement_give_the_size_of_the_data_too():
    data = torch.randn(3000, 3)
    sizes = [estimated_size(data[torch.randint(3000, (20, 16))]) for _ in range(9)]
    assert statistics.median(sizes) == pytest.approx(3000, rel=0.3)
