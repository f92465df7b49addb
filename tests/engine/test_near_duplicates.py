"""KFACOptimizer notices examples that come again with changes, and in any order."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer import examples, near_duplicates
from kfac_train.optimizer.schedule import is_refresh_due, last_refresh
from kfac_train.optimizer.simhashes import BITS, signs_of, simhashes_of


def gathered(*ranks):
    """Each rank has a list of batches, which may be pairs of inputs and the output's gradient."""
    pairs = [[b if type(b) is tuple else (b, torch.zeros(())) for b in rank] for rank in ranks]
    own = [[examples.hashes_and_probes([x], grad, 0) for x, grad in rank] for rank in pairs]
    like = torch.zeros(())
    sums = [examples.for_sum(batches, n, len(ranks), like) for n, batches in enumerate(own)]
    return examples.gathered(sum(sums))


def estimated_size(batches):
    state = {key: torch.zeros(shape).flatten() for key, shape in examples.HASHES.items()}
    share, steps = torch.zeros(()), torch.tensor(1e4)
    for batch in batches:
        seen = gathered([batch])
        share = examples.share_of_step(seen, state, *torch.ones(3), share, steps)
    return (seen.number / share).item()


def photographs(count):
    """Smooth blends of each one's own colours."""
    colours = torch.randn(count, 3, 1, 1) + 0.4 * torch.randn(count, 3, 4, 4)
    return F.interpolate(colours, 20, mode="bicubic")


def zoomed(images):
    side = int(torch.randint(17, 21, ()))
    top, left = torch.randint(21 - side, (2,)).tolist()
    images = images[..., top : top + side, left : left + side].flip(3)
    return F.interpolate(images, 20, mode="bilinear") + 0.01 * torch.randn(len(images), 3, 20, 20)


def windows(texts):
    return texts.gather(1, torch.randint(12, (len(texts), 1)) + torch.arange(48))


def mixed(rows):
    share = 0.25 * torch.rand(len(rows), 1)
    return rows.lerp(rows.roll(1, 0), share)


AUGMENTED = {
    "noise": (lambda n: torch.randn(n, 24), lambda x: x + 0.1 * torch.randn_like(x)),
    "masking": (lambda n: torch.randn(n, 700), lambda x: F.dropout(x, 0.05)),
    "mixup": (lambda n: torch.randn(n, 50), mixed),
    "colours": (photographs, lambda x: x * (0.5 + torch.rand(len(x), 1, 1, 1)) + torch.randn(())),
    "crops": (photographs, zoomed),
    "windows": (lambda n: torch.randint(50, (n, 60)), windows),
}


@pytest.mark.parametrize("name", AUGMENTED)
def test_the_size_of_an_augmented_data_set_is_estimated(name):
    make, augment = AUGMENTED[name]
    data = make(640)
    order = torch.cat([torch.randperm(640) for _ in range(30)]).split(32)
    assert 450 < estimated_size(augment(data[batch]) for batch in order[::17]) < 2000


FRESH = {
    **{name: lambda n, own=own: own[1](own[0](n)) for name, own in AUGMENTED.items()},
    **{f"{d} columns": lambda n, d=d: torch.randn(n, d) for d in (1, 2, 3, 5, 8)},
    "an offset": lambda n: 30 + torch.randn(n, 20),
    "sparse rows": lambda n: torch.rand(n, 3000) * (torch.rand(n, 3000) < 0.003),
    "spikes": lambda n: (3 * torch.randn(n, 500)).exp(),
    "bits": lambda n: torch.randint(2, (n, 40)),
    "boards": lambda n: torch.randint(3, (n, 1, 9, 9), dtype=torch.uint8),
    "a few near-blank rows": lambda n: 1 + torch.randn(n, 30) * (torch.rand(n, 1) < 0.98).add(0.01),
}


@pytest.mark.parametrize("name", FRESH)
def test_fresh_data_does_not_seem_to_be_a_small_set(name):
    assert estimated_size(FRESH[name](64) for _ in range(25)) > 30_000


@pytest.mark.parametrize("count", [4, 40, 150])
def test_fresh_data_in_tight_clusters_does_not_seem_to_repeat(count):
    centres = torch.randn(count, 24)
    batches = (centres[torch.randint(count, (64,))] + 0.2 * torch.randn(64, 24) for _ in range(20))
    assert estimated_size(batches) > 30_000


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("count", [30, 300])
def test_clusters_whose_labels_conflict_are_fresh_even_in_small_batches(count, classes):
    centres = torch.randn(count, 24)
    inputs = (centres[torch.randint(count, (8,))] + 0.1 * torch.randn(8, 24) for _ in range(60))
    gradients = (0.25 - F.one_hot(torch.randint(4, (8,)), 4) for _ in range(60))
    gradients = gradients if classes > 1 else torch.randn(60, 8, 1)
    assert estimated_size(zip(inputs, gradients)) > 30_000


@pytest.mark.parametrize("count", [60, 500])
def test_a_tight_cluster_for_each_class_is_fresh(count):
    centres = torch.randn(count, 24)
    batches = (
        (centres[own] + 0.1 * torch.randn(32, 24), 1 / count - F.one_hot(own, count))
        for own in torch.randint(count, (30, 32))
    )
    assert estimated_size(batches) > 30_000


GRADIENTS = {
    "softmax": lambda n: 0.25 - F.one_hot(torch.randint(4, (n,)), 4),
    "one logit": lambda n: torch.randn(n, 1),
    "a logit for each label": lambda n: torch.randn(n, 30),
}


@pytest.mark.parametrize("noise", [0.01, 0.2])
@pytest.mark.parametrize("name", GRADIENTS)
def test_copies_that_meet_in_a_batch_are_known_by_their_labels(name, noise):
    data, gradients = torch.randn(100, 24), GRADIENTS[name](100)
    order = torch.randint(100, (15, 64))
    batches = ((data[own] + noise * torch.randn(64, 24), gradients[own]) for own in order)
    assert 25 < estimated_size(batches) * near_duplicates.DOUBTFUL_BELIEF < 200


def test_photographs_that_meet_in_a_batch_count_fully():
    data, gradients = photographs(100), GRADIENTS["softmax"](100)
    batches = ((zoomed(data[own]), gradients[own]) for own in torch.randint(100, (15, 64)))
    assert 25 < estimated_size(batches) < 200


def test_chance_neighbours_with_other_labels_do_not_hide_exact_repeats():
    centres, gradients = torch.randn(100, 24), GRADIENTS["softmax"](2000)
    data = centres[torch.randint(100, (2000,))] + 0.1 * torch.randn(2000, 24)
    batches = ((data[own], gradients[own]) for own in torch.randint(2000, (30, 64)))
    assert 1400 < estimated_size(batches) < 2800


def test_padded_texts_that_share_a_passage_do_not_seem_to_repeat():
    passages = torch.randint(1, 90, (600, 40))
    questions = (
        torch.cat([torch.randint(1, 90, (32, 4)), passages[torch.randperm(600)[:32]]], 1)
        for _ in range(25)
    )
    assert estimated_size(F.pad(batch, (0, 3)) for batch in questions) > 30_000


@pytest.mark.parametrize("length", [30, 2000])
def test_the_share_of_bits_that_differ_is_the_angle_over_pi(length):
    first = torch.randn(200, length)
    second = first + torch.rand(200, 1) * 2 * torch.randn(200, length)
    angles = F.cosine_similarity(first, second).acos() / torch.pi
    signs = [signs_of(simhashes_of(own))[0] for own in (first, second)]
    errors = (signs[0] != signs[1]).sum(1) / BITS - angles
    assert errors.mean().abs() < 0.02 and errors.std() < 0.08


def test_the_probes_do_not_depend_on_the_order_or_the_split_of_the_examples():
    data = torch.randint(50, (180, 20))
    parts = data[torch.randperm(180)].chunk(6)
    whole = gathered([data]).probes
    assert whole.all(1).sum() == 0 and whole[:, 0].all()  # A text has one view.
    assert torch.equal(gathered(parts[:2], parts[2:]).probes, whole)
    assert torch.equal(gathered([data], [data]).probes, whole)


def noisy_table():
    inputs = torch.randn(1800, 16)
    return inputs, (inputs[:, :3] + torch.randn(1800, 3)).argmax(1)


def classifier():
    return nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


def take_steps(model, optimizer, batches):
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("how", ["with noise", "with noise and replacement", "in a fixed order"])
def test_many_epochs_over_a_small_table_end_below_the_untrained_loss(how):
    (inputs, labels), model, count = noisy_table(), classifier(), 17 * 30
    is_noisy = "noise" in how
    order = torch.cat([(torch.randperm if is_noisy else torch.arange)(count) for _ in range(18)])
    order = torch.randint(count // 4, order.shape) if "replacement" in how else order
    noisy = inputs[order] + 0.05 * is_noisy * torch.randn(len(order), 16)
    optimizer = KFACOptimizer(model, total_steps=17 * 18)
    take_steps(model, optimizer, zip(noisy.split(30), labels[order].split(30)))
    assert "The data repeats" in str(optimizer.report())
    assert F.cross_entropy(model(inputs[count:]), labels[count:]) < 1.05  # Chance is 1.1.


def test_fresh_data_in_many_clusters_of_one_label_each_is_learned():
    centres, model = torch.randn(150, 16), classifier()
    batches = [
        (centres[own] + 0.1 * torch.randn(64, 16), own % 3) for own in torch.randint(150, (301, 64))
    ]
    take_steps(model, KFACOptimizer(model, total_steps=300), batches[1:])
    assert F.cross_entropy(model(batches[0][0]), batches[0][1]) < 0.4  # Chance is 1.1.


def test_a_regression_on_a_densely_sampled_surface_is_not_held_back():
    waves, model = 25 * torch.randn(2, 16), nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 1))
    optimizer = KFACOptimizer(model, total_steps=1000, update_freq=1)
    for angles in torch.rand(15, 64, 2) @ waves:
        optimizer.zero_grad()
        F.mse_loss(
            model(torch.cat([angles.sin(), angles.cos()], 1)), angles[:, :1].sin()
        ).backward()
        optimizer.step()
    assert near_duplicates.share_of_data(optimizer.state[model[0].weight]["first_examples"]) > 0
    assert "The data repeats" not in str(optimizer.report())


def test_a_run_on_augmented_data_resumes_exactly():
    (inputs, labels), model = noisy_table(), classifier()
    order = [torch.randperm(300)[:60] for _ in range(30)]
    batches = [(inputs[own] + 0.02 * torch.randn(60, 16), labels[own]) for own in order]
    optimizer = KFACOptimizer(model, total_steps=100)
    take_steps(model, optimizer, batches[:6])
    resumed = copy.deepcopy(model)
    of_resumed = KFACOptimizer(resumed, total_steps=100)
    of_resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(model, optimizer, batches[6:])
    take_steps(resumed, of_resumed, batches[6:])
    assert "The data repeats" in str(of_resumed.report())
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))


@pytest.mark.parametrize("goes_on_with", ["the same data", "fresh data"])
def test_a_finished_run_keeps_no_hashes_but_remembers_that_its_data_repeats(goes_on_with):
    (inputs, labels), model = noisy_table(), classifier()
    batches = [(inputs[own], labels[own]) for own in torch.randint(600, (20, 30))]
    optimizer = KFACOptimizer(model, total_steps=20, update_freq=1)
    take_steps(model, optimizer, batches[:-1])
    state = optimizer.state[model[0].weight]
    assert all(state[key].any() for key in examples.HASHES)
    take_steps(model, optimizer, batches[-1:])
    saved = copy.deepcopy(optimizer.state_dict())
    state = saved["state"][0]
    assert not any(state[key].any() for key in examples.HASHES)

    optimizer = KFACOptimizer(model, total_steps=100, update_freq=1)
    optimizer.load_state_dict(saved)
    take_steps(model, optimizer, batches[:1])
    assert "The data repeats" in str(optimizer.report())
    fresh = zip(torch.randn(19, 30, 16), torch.randint(3, (19, 30)))
    take_steps(model, optimizer, fresh if goes_on_with == "fresh data" else batches[1:])
    assert ("The data repeats" in str(optimizer.report())) == (goes_on_with == "the same data")


def test_refreshes_soon_meet_a_batch_again_whatever_the_length_of_a_fixed_order():
    due = [step for step in range(3000) if is_refresh_due(step, None)]
    for batches in range(2, 200):
        early = [step % batches for step in due if step < max(200, 12 * batches)]
        assert min(batches / 2, 8) <= len(set(early)) < len(early), batches


def test_the_last_refresh_is_the_latest_step_that_was_due():
    due = [step for step in range(1300) if is_refresh_due(step, None)]
    assert sum(step < 1000 for step in due) == 8 + 9 + 20
    for step in range(1300):
        assert last_refresh(step, None) == max(own for own in due if own <= step)
    assert [step for step in range(9, 40) if is_refresh_due(step, 10)] == [10, 20, 30]
