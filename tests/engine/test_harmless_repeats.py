"""Repeats hold nothing back where the data covers its possible inputs, or is a tiny set."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer import examples
from kfac_train.optimizer.hybrids import spliced


def share_of(batches, gradient_of=lambda batch: torch.zeros(()), error=1.0):
    """Each batch is a tensor, or a tuple of the model's arguments."""
    state = {key: torch.zeros(shape).flatten() for key, shape in examples.HASHES.items()}
    share = zero = torch.zeros(())
    for step, batch in enumerate(batches):
        inputs = batch if type(batch) is tuple else [batch]
        found = examples.hashes_and_probes(inputs, gradient_of(batch), step)
        seen = examples.gathered(examples.for_sum([found], 0, 1, zero))
        share = examples.share_of_step(seen, state, zero + 1, zero, zero + error, share, zero + 1e4)
    return share.item()


def one_hot_fields(count, sizes):
    return torch.cat([F.one_hot(torch.randint(n, (count,)), n) for n in sizes], 1).float()


def test_a_hybrid_has_a_part_of_each_parent_and_whole_one_hot_codes():
    rows, others = one_hot_fields(400, [5, 5, 5]).long().chunk(2)
    hybrids, rows, others = (own.view(-1, 3, 5) for own in (spliced(rows, others), rows, others))
    assert ((hybrids == rows).all(2) | (hybrids == others).all(2)).all()
    differ = (rows != others).any(2).sum(1) > 1
    assert ((hybrids != rows).any((1, 2)) & (hybrids != others).any((1, 2)))[differ].all()


COVERED = {
    "one id": lambda n: torch.randint(300, (n,)),
    "two ids": lambda n: torch.randint(20, (n, 2)),
    "two arguments": lambda n: tuple(torch.randint(20, (2, n))),
    "bits": lambda n: torch.randn(n, 8).sign(),
    "a one-hot state": lambda n: one_hot_fields(n, [150]),
    "one-hot fields": lambda n: one_hot_fields(n, [4, 6, 8]),
    "a grid": lambda n: torch.randint(15, (n, 2)) / 15,
}
SCARCE = {
    "floats": lambda: torch.randn(200, 12),
    "one column of floats": lambda: torch.randn(200, 1),
    "two ids": lambda: torch.randint(60, (200, 2)),
    "bits": lambda: torch.randint(2, (200, 14)),
    "one-hot fields": lambda: one_hot_fields(200, [5] * 6),
    "padded texts": lambda: F.pad(torch.randint(1, 9, (200, 5)), (0, 20)),
}


@pytest.mark.parametrize("name", COVERED)
def test_inputs_that_recur_by_chance_are_not_repeats(name):
    assert share_of(COVERED[name](64) for _ in range(12)) == 0


@pytest.mark.parametrize("order", ["with replacement", "one batch with a duplicate"])
@pytest.mark.parametrize("name", SCARCE)
def test_a_scarce_set_repeats_although_equal_inputs_meet_in_its_batches(name, order):
    data = SCARCE[name]()
    if order == "with replacement":
        assert share_of(data[torch.randint(200, (12, 64))]) == pytest.approx(64 / 200, rel=0.2)
    else:
        data[5] = data[100]
        assert share_of([data] * 12) == pytest.approx(1, rel=0.1)


def test_pairs_that_are_batched_by_their_first_id_repeat():
    items = torch.randint(500, (20, 30))
    items[:, 0] = items[:, 1]
    batches = [torch.stack([torch.full_like(own, n), own], 1) for n, own in enumerate(items)]
    assert share_of(batches * 3) == pytest.approx(1 / 20, rel=0.3)


@pytest.mark.parametrize(
    ("size", "batch", "is_tiny"), [(4, 1, True), (32, 32, True), (32, 8, False), (64, 64, False)]
)
def test_a_set_is_tiny_only_if_it_is_about_one_small_batch(size, batch, is_tiny):
    share = share_of(torch.randn(size, 5).split(batch) * 4)
    assert share == pytest.approx(0 if is_tiny else batch / size)


@pytest.mark.parametrize(("bits", "is_drawn"), [(3, False), (7, True)])
def test_parity_is_learned_from_its_whole_truth_table(bits, is_drawn):
    table = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=bits)))
    labels, hidden = (table.prod(1) > 0).long(), [nn.Linear(bits, 48), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2))
    optimizer = KFACOptimizer(model, total_steps=200)
    for _ in range(200):
        batch = torch.randint(len(table), (64,)) if is_drawn else slice(None)
        optimizer.zero_grad()
        F.cross_entropy(model(table[batch]), labels[batch]).backward()
        optimizer.step()
    assert F.cross_entropy(model(table), labels) < 0.01
    assert "Nothing is held back for repeats" in str(optimizer.report())


def test_a_run_in_which_hybrids_count_resumes_exactly():
    batches = torch.randint(7, (14, 32, 3))

    def trained(stop_at):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(7, 4), nn.Flatten(), nn.Linear(12, 7))
        optimizer = KFACOptimizer(model, total_steps=100, update_freq=1)
        for step, batch in enumerate(batches):
            if step == stop_at:
                saved, _ = optimizer.state_dict(), optimizer.close()
                optimizer = KFACOptimizer(model, total_steps=100, update_freq=1)
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            F.cross_entropy(model(batch), batch[:, 0]).backward()
            optimizer.step()
        return optimizer.state[model[0].weight]["hybrids_seen"], *model.parameters()

    whole = trained(None)
    assert whole[0].any() and all(map(torch.equal, whole, trained(6)))


def test_equal_inputs_with_other_labels_are_different_examples():
    contexts, labels = torch.randint(30, (400, 6)), torch.randint(10, (400,))
    order = torch.randint(400, (20, 32))

    def share(labels_of, error=1.0):
        gradients = (0.1 - F.one_hot(labels_of(own), 10) for own in order)
        return share_of(contexts[order], lambda batch: next(gradients), error)

    assert share(lambda own: labels[own]) == pytest.approx(32 / 400, rel=0.3)
    assert share(lambda own: torch.randint(10, own.shape)) == 0
    # Labels that a model has fitted only seem to conflict.
    assert share(lambda own: torch.randint(10, own.shape), 0.4) == share(lambda own: labels[own])


def test_one_input_with_several_questions_has_no_conflicts():
    images, labels = torch.randn(50, 20), torch.randint(10, (400,))
    questions = torch.randint(400, (400,))
    batches = [(images[own % 50], questions[own]) for own in torch.randint(400, (20, 32))]
    found = share_of(batches, lambda batch: 0.1 - F.one_hot(labels[batch[1]], 10))
    assert found == pytest.approx(32 / 400, rel=0.3)


@pytest.mark.parametrize("outputs", [1, 2, 3, 8])
def test_a_regressions_changing_errors_are_not_taken_for_other_labels(outputs):
    data = torch.randn(400, 6)
    batches = data[torch.randint(400, (20, 32))]
    assert share_of(batches, lambda _: torch.randn(32, outputs)) > 0.6 * share_of(batches) > 0
