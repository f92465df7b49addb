"""The step size measures the gradient at the model's output, however the model is written."""

import copy

import pytest
import torch
from oracles import wavy
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFACOptimizer
from kfac_train.optimizer.scales import SCALES, Scales


class Heads(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 4)
        self.head, self.other_head, self.run = nn.Linear(4, 5), nn.Linear(4, 2), run

    def body(self, x):
        x = self.first(x).tanh()
        return x + self.second(x)

    def forward(self, x):
        return self.run(self, x)


def plain(m, x):
    return [m.head(m.body(x))]


def two_heads(m, x):
    return [m.head(hidden := m.body(x)), m.other_head(hidden)]


def unused_head(m, x):
    m.other_head(output := m.second(m.first(x)))
    return [output]


def called_twice(m, x):
    return [m.head(m.body(x)), m.head(m.body(-x))]


def functional_head(m, x):
    return [m.body(x) @ m.first.weight]


def totals(optimizer):
    return optimizer._bind().attachment.outputs.totals(torch.device("cpu"))


def expected(model, x, run):
    """The squared gradient at the outputs, their variances weighted by it, and its magnitude."""
    outputs = run(copy.deepcopy(model), x)
    grads = torch.autograd.grad(sum(map(wavy, outputs)), outputs)
    energies = torch.stack([grad.square().sum() for grad in grads])
    variances = torch.stack([output.var(1, correction=0).mean() for output in outputs])
    return torch.stack([energies.sum(), energies @ variances, sum(g.abs().sum() for g in grads)])


def measured(model, x, call=None):
    optimizer = KFACOptimizer(model)
    sum(map(wavy, (call or model)(x))).backward()
    return totals(optimizer)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("run", [plain, two_heads, unused_head, called_twice, functional_head])
def test_every_head_that_the_loss_uses_counts(run, frozen):
    model, x = Heads(run), torch.randn(6, 3)
    model.head.requires_grad_(not frozen)
    assert_close(measured(model, x), expected(model, x, run))


def heads_of(model):
    optimizer = KFACOptimizer(model)
    sum(map(wavy, model(torch.randn(6, 3)))).backward()
    optimizer.step()
    matrices = {name: optimizer.state[p] for name, p in model.named_parameters() if p.ndim > 1}
    scales = {name: Scales(*own[SCALES]) for name, own in matrices.items() if SCALES in own}
    return [name.removesuffix(".weight") for name, own in scales.items() if own.is_head]


@pytest.mark.parametrize(
    ("run", "heads"),
    [
        (plain, ["head"]),
        (two_heads, ["head", "other_head"]),
        (unused_head, ["second"]),
        (functional_head, ["first"]),
    ],
)
def test_a_head_is_a_matrix_whose_output_reaches_the_loss_directly(run, heads):
    assert heads_of(Heads(run)) == heads


def test_the_hidden_matrices_of_a_single_module_are_not_heads():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.last = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.eye(4))

        def forward(self, x):
            return [(x @ self.hidden).tanh() @ self.last]

    assert "hidden" not in heads_of(Bare())


def test_the_model_may_compute_its_loss():
    model, x = Heads(lambda m, x: sum(map(wavy, two_heads(m, x)))), torch.randn(6, 3)
    optimizer = KFACOptimizer(model)
    model(x).backward()
    assert_close(totals(optimizer), expected(model, x, two_heads))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["body", "heads", "everything"])
def test_activation_checkpointing_changes_nothing(part, reentrant):
    def run(m, x):
        def wrapped(name, function, x):
            return checkpoint(function, x, use_reentrant=reentrant) if name == part else function(x)

        def everything(x):
            hidden = wrapped("body", m.body, x)
            return tuple(wrapped("heads", head, hidden) for head in (m.head, m.other_head))

        return wrapped("everything", everything, x)

    model, x = Heads(run), torch.randn(6, 3, requires_grad=True)
    assert_close(measured(model, x), expected(model, x, two_heads))


@pytest.mark.parametrize("part", ["", "second", "head"])
def test_compiling_the_model_or_a_part_changes_nothing(part):
    model, x = Heads(plain), torch.randn(6, 3)
    wanted = expected(model, x, plain)
    model.get_submodule(part).compile(backend="aot_eager")
    assert_close(measured(model, x), wanted)


def test_probes_and_discarded_passes_do_not_count_and_accumulated_ones_do():
    model, x = Heads(plain), torch.randn(6, 3, requires_grad=True)
    optimizer = KFACOptimizer(model)
    wavy(model(5 * x)[0]).backward()
    model.zero_grad()
    for _ in range(2):
        loss = wavy(model(x)[0])
        torch.autograd.grad(9 * loss, x, retain_graph=True)
        torch.autograd.grad(9 * loss, model.head.weight, retain_graph=True)
        loss.backward()
    assert_close(totals(optimizer), 2 * expected(model, x, plain))


def test_a_loop_that_trains_by_autograd_grad_alone_is_measured():
    model, x = Heads(plain), torch.randn(6, 3)
    optimizer = KFACOptimizer(model)
    torch.autograd.grad(wavy(model(x)[0]), model.first.weight)
    assert_close(totals(optimizer), expected(model, x, plain))


def test_a_generator_is_measured_at_its_own_output():
    generator, critic, x = nn.Linear(3, 4), nn.Linear(4, 2), torch.randn(6, 3)
    optimizers = [KFACOptimizer(part.parameters()) for part in (generator, critic)]
    score = critic(fake := generator(x))
    wanted = [g.square().sum() for g in torch.autograd.grad(wavy(score), [fake, score])]
    wavy(critic(generator(x))).backward()
    assert_close([totals(optimizer)[0] for optimizer in optimizers], wanted)
