"""A card draws the CPU's conclusions about a problem, and never makes the host wait for them."""

from functools import partial

import pytest
import torch
from test_cuda import captures, waits_raise  # noqa: F401
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
STEPS, BATCH, FEW = 130, 48, 144
REPEATS, NO_REPEATS = "The data repeats", "Nothing is held back"


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def in_epochs(*parts):
    order = torch.cat([torch.randperm(len(parts[0])) for _ in range(STEPS * BATCH // FEW + 1)])
    return [[part[own] for part in parts] for own in order.split(BATCH)[:STEPS]]


def classify(model, *batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


def table(count=FEW):
    rows = torch.randn(count, 8)
    return mlp(8, 3), classify, in_epochs(rows, (rows[:, :3] + torch.randn(count, 3)).argmax(1))


def jittered_images():
    images = F.interpolate(torch.randn(FEW, 3, 4, 4), 16, mode="bilinear")
    batches = in_epochs(images, torch.randint(3, (FEW,)))
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), mlp(392, 3))
    return model, classify, [(x + 0.05 * torch.randn_like(x), y) for x, y in batches]


def categories():
    fields = torch.randint(4, (STEPS * BATCH, 3))
    return mlp(12, 4), classify, in_epochs(F.one_hot(fields).flatten(1).float(), fields.amax(1))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(8, 6), mlp(8, 6)

    def forward(self, left, right):
        return self.left(left) @ self.right(right).T


def retrieval():
    batches = in_epochs(*torch.randn(FEW, 8) + torch.randn(2, FEW, 8))
    return Towers(), classify, [(*own, torch.arange(BATCH)) for own in batches]


def learned_variance():
    def loss(model, rows, targets):
        mean, log_variance = model(rows).unbind(1)
        return ((mean - targets).square() / log_variance.exp() + log_variance).mean()

    rows = torch.randn(FEW, 8)
    return mlp(8, 2), loss, in_epochs(rows, rows[:, 0] + 0.3 * torch.randn(FEW))


def rare_class():
    def loss(model, rows, labels):
        return F.binary_cross_entropy_with_logits(model(rows)[:, 0], labels)

    rows = torch.randn(STEPS * BATCH, 8)
    return mlp(8, 1), loss, in_epochs(rows, (rows[:, 0] - 4).sigmoid().bernoulli())


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 16), nn.Linear(16, 3)

    def forward(self, steps):
        return self.head(self.cell(steps)[0].mean(0))


def sequences():
    batches = in_epochs(torch.randn(FEW, 6, 4), torch.randint(3, (FEW,)))
    return Reader(), classify, [(x.swapaxes(0, 1), y) for x, y in batches]


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.head = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, nodes, edges):
        nodes = self.atoms(nodes)
        nodes = nodes.index_add(0, edges[1], nodes[edges[0]]).tanh()
        return self.head(nodes.view(BATCH, -1, 16).mean(1))


def graphs():
    edges = torch.arange(BATCH * 6).view(BATCH, 6).unfold(1, 2, 1).flatten(0, 1).T
    batches = in_epochs(torch.randn(FEW, 6, 4), torch.randint(3, (FEW,)))
    return GraphNet(), classify, [(x.flatten(0, 1), edges, y) for x, y in batches]


CASES = {
    "fresh rows": (partial(table, STEPS * BATCH), NO_REPEATS),
    "a small table": (table, REPEATS),
    "jittered images": (jittered_images, REPEATS),
    "categories": (categories, NO_REPEATS),
    "retrieval": (retrieval, "could learn it by heart"),
    "a learned variance": (learned_variance, "predict its own variance"),
    "a rare class": (rare_class, "A few examples hold most"),
    "sequences": (sequences, REPEATS),
    "graphs": (graphs, REPEATS),
}


def trained(build, device):
    """The report, and the mean loss of the last steps."""
    torch.manual_seed(0)
    model, loss_of, batches = build()
    optimizer, losses = KFACOptimizer(model.to(device), total_steps=STEPS + 1), []
    for step, batch in enumerate(batches):
        batch = [part.to(device) for part in batch]
        with waits_raise(step > 0):
            optimizer.zero_grad()
            (loss := loss_of(model, *batch)).backward()
            optimizer.step()
        losses.append(loss.detach())
    return str(optimizer.report()), torch.stack(losses[-30:]).mean().item()


@pytest.mark.parametrize("case", CASES)
def test_a_card_finds_what_a_cpu_finds_and_ends_at_its_loss(case, captures):  # noqa: F811
    build, finding = CASES[case]
    (of_cpu, expected), (of_card, found) = trained(build, "cpu"), trained(build, "cuda")
    assert finding in of_cpu and finding in of_card
    assert found == pytest.approx(expected, rel=0.15, abs=0.05)
    assert captures.called


def test_a_card_recognises_a_gan(captures):  # noqa: F811
    generator, critic = mlp(4, 2).cuda(), mlp(2, 1).cuda()
    of_generator, of_critic = (KFACOptimizer(own, total_steps=99) for own in (generator, critic))
    for step in range(60):
        with waits_raise(step > 0):
            real, fake = torch.randn(32, 2, device="cuda"), torch.randn(32, 4, device="cuda")
            fake = generator(fake)
            of_critic.zero_grad()
            (F.softplus(-critic(real + 1)) + F.softplus(critic(fake.detach()))).mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            of_generator.step()
    assert "the generator of a GAN" in str(of_generator.report())
    assert "the discriminator of a GAN" in str(of_critic.report())
    assert captures.called
