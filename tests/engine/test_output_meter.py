"""The step size measures the gradient at the model's output, however the model is written."""

import copy

import pytest
import torch
from oracles import wavy
from torch import nn
from torch.nn import functional as F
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
    """The last sum, of logits alone, is tested with the kinds of loss."""
    return optimizer._bind().attachment.outputs.totals(torch.device("cpu"))[:3]


def expected(model, x, run):
    """The squared gradient at the outputs, their variances weighted by it, and its magnitude."""
    outputs = run(copy.deepcopy(model), x)
    grads = torch.autograd.grad(sum(map(wavy, outputs)), outputs)
    energies = torch.stack([grad.square().sum() for grad in grads])
    variances = torch.stack([output.var(1, correction=0).mean() for output in outputs])
    return torch.stack([energies.sum(), energies @ variances, sum(g.abs().sum() for g in grads)])


def measured(model, x, call=None):
    optimizer = KFACOptimizer(model)
    sum(map(wavy, (model if call is None else call)(x))).backward()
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


PRODUCTS = {
    "all pairs of a sum": lambda a, b: (a.sum(1) ** 2 - (a * a).sum(1)) / 2 + b[:, 0],
    "a sum of products": lambda a, b: (a * b).sum(1) + 3,
    "all pairs": lambda a, b: a @ b.T / 2,
    "an einsum": lambda a, b: torch.einsum("nd,nd->n", a, b),
    "cosines": F.cosine_similarity,
    "all pairs of one call": lambda a, b: a @ a.T,
}
NO_PRODUCTS = {
    "a sum": lambda a, b: a + b,
    "a gate": lambda a, b: a * b.sigmoid(),
    "a mixture": lambda a, b: (a * b.softmax(1)).sum(1),
    "a length": lambda a, b: (a * a).sum(1) + b[:, 0],
    "a constant matrix": lambda a, b: torch.ones(6, 6) @ (a + b),
}


class Towers(nn.Module):
    def __init__(self, join, wrap=lambda scores: scores):
        super().__init__()
        self.left, self.right, self.join, self.wrap = nn.Linear(3, 4), nn.Linear(3, 4), join, wrap

    def forward(self, x):
        return self.wrap(self.join(self.left(x), self.right(x)))


@pytest.mark.parametrize("how", ["alone", "in a tuple", "in a dict"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_dot_products_that_the_model_returns_are_its_output(name, how):
    wraps = {"in a tuple": lambda z: (z, None), "in a dict": lambda z: {0: z}}
    model, x = Towers(PRODUCTS[name], wraps.get(how, lambda z: z)), torch.randn(6, 3)

    def run(m, x):
        return [torch.atleast_2d(m(x)[0] if how in wraps else m(x))]

    assert_close(measured(model, x, lambda x: run(model, x)), expected(model, x, run))


@pytest.mark.parametrize("name", PRODUCTS | NO_PRODUCTS)
def test_the_factors_of_a_dot_product_are_not_heads(name):
    model = Towers((PRODUCTS | NO_PRODUCTS)[name], lambda z: (z,))
    assert bool(heads_of(model)) == (name in NO_PRODUCTS)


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


class SecondLoss(nn.Module):
    """The main loss is of the net's output, and a second one is of a later module's."""

    def __init__(self, is_frozen, run=lambda part, x: part(x)):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        self.critic.requires_grad_(not is_frozen)
        self.run = run

    def forward(self, x):
        output = self.run(self.net, x)
        return output, self.run(self.critic, 2 * output)


def compile_part(name):
    return lambda model: model.get_submodule(name).compile(backend="aot_eager")


def checkpoint_parts(reentrant):
    def run(part, x):
        return checkpoint(part, x, use_reentrant=reentrant)

    return lambda model: setattr(model, "run", run)


WAYS = {
    "eager": lambda model: None,
    "compiled": compile_part(""),
    "compiled by the eager backend": lambda model: model.compile(backend="eager"),
    "compiled net": compile_part("net"),
    "compiled critic": compile_part("critic"),
    "checkpointed": checkpoint_parts(False),
    "reentrant": checkpoint_parts(True),
}


def direct_sums(gradients):
    return torch.stack([sum(g.abs().pow(power).sum() for g in gradients) for power in (2, 1)])


@pytest.mark.parametrize(("way", "is_frozen"), [("eager", False), *((way, True) for way in WAYS)])
def test_each_loss_counts_with_its_own_gradient_however_light_it_is(way, is_frozen):
    torch.compiler.reset()
    model, x = SecondLoss(is_frozen), torch.randn(6, 3, requires_grad=True)
    outputs = [output.detach().requires_grad_() for output in model(x)]
    WAYS[way](model)
    optimizer = KFACOptimizer(model)
    for weight in (0, 0.006, 1, 100):
        optimizer.zero_grad()
        output, score = model(x)
        (wavy(output) + weight * wavy(score)).backward()
        direct = torch.autograd.grad(wavy(outputs[0]) + weight * wavy(outputs[1]), outputs)
        assert_close(totals(optimizer)[::2], direct_sums(direct), rtol=1e-3, atol=0)


@pytest.mark.parametrize("on_a_card", [False, True])
def test_a_light_second_loss_leaves_the_heads_as_they_were(on_a_card, request):
    if on_a_card:
        request.getfixturevalue("as_on_a_card")
    model, x, found = SecondLoss(False), torch.randn(6, 3), []
    attachment = KFACOptimizer(model)._bind().attachment
    for weight in (0.006, 1, 1e4):
        model.zero_grad()
        output, score = model(x)
        (wavy(output) + weight * wavy(score)).backward()
        found.append(attachment.outputs.heads(attachment.observer.layers, x.device).tolist())
    assert found[0] == pytest.approx([0, 1, 0, 0], abs=0.02)
    assert found[1][::2] == [0, 0] and min(found[1][1::2]) > 0.5
    assert found[2] == pytest.approx([0, 0, 0, 1], abs=0.02)


def test_a_light_penalty_on_a_hidden_layer_does_not_make_it_the_output():
    model, x = Heads(lambda m, x: [m.head(hidden := m.body(x)), 1e-4 * hidden]), torch.randn(6, 3)
    assert_close(measured(model, x), expected(model, x, plain), rtol=1e-2, atol=0)


def test_an_output_that_is_a_sum_with_its_input_counts_once():
    model, x = Heads(lambda m, x: [m.body(x)]), torch.randn(6, 3)
    assert_close(measured(model, x)[::2], expected(model, x, model.run)[::2])


def test_a_light_second_loss_does_not_stall_the_model():
    def final_loss(weight):
        torch.manual_seed(0)
        model, teacher = SecondLoss(True), torch.randn(3, 4)
        optimizer = KFACOptimizer(model, total_steps=60)
        for _ in range(60):
            optimizer.zero_grad()
            output, score = model(x := torch.randn(64, 3))
            loss = (output - (x @ teacher).tanh()).square().mean()
            (loss + weight * score.square().mean() if weight else loss).backward()
            optimizer.step()
        return loss.item()

    assert final_loss(0.006) < 1.5 * final_loss(0) < 0.1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_every_head_of_a_model_counts_compiled_or_not(is_compiled):
    torch.compiler.reset()
    model, x = Heads(two_heads), torch.randn(6, 3)
    wanted = expected(model, x, two_heads)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    assert_close(measured(model, x, call), wanted)


@pytest.mark.parametrize("last", [nn.LSTM(4, 5), nn.MultiheadAttention(4, 2)], ids=["lstm", "mha"])
def test_a_last_layer_may_return_a_tuple(last):
    def run(m, x):
        hidden = m.body(x)
        return [m.head(*[hidden] * (1 if isinstance(last, nn.LSTM) else 3))[0]]

    model, x = Heads(run), torch.randn(6, 3)
    model.head = last
    assert_close(measured(model, x), expected(model, x, run))


class FusedLoss(torch.autograd.Function):
    """A head and a cross-entropy in one node, as in Liger."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        logits = hidden @ weight.T
        errors = logits.softmax(1) - F.one_hot(targets.clamp_min(0), len(weight))
        errors *= (targets >= 0)[:, None] / (targets >= 0).sum()
        ctx.save_for_backward(errors @ weight, errors.T @ hidden)
        return F.cross_entropy(logits, targets)

    @staticmethod
    def backward(ctx, grad):
        return *(grad * part for part in ctx.saved_tensors), None


class Language(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.tokens, self.norm, self.loss = nn.Embedding(200, 32), nn.LayerNorm(32), loss
        self.head = nn.Linear(32, 200, bias=False)
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, tokens, targets):
        return self.loss(self, self.norm(self.tokens(tokens)), targets)


def called(m, hidden, targets):
    return F.cross_entropy(m.head(hidden), targets)


def fused(m, hidden, targets):
    return FusedLoss.apply(hidden, m.head.weight, targets)


def as_a_function(m, hidden, targets):
    return F.cross_entropy(hidden @ m.head.weight.T, targets)


def language_totals(loss, how=""):
    torch.manual_seed(0)
    model, (tokens, targets) = Language(loss), torch.randint(200, (2, 400))
    targets[:340] = -100
    model.head.requires_grad_("frozen" not in how)
    if "compiled" in how:
        model.compile(backend="aot_eager")
    optimizer = KFACOptimizer(model)
    model(tokens, targets).backward()
    return totals(optimizer)


@pytest.mark.parametrize(
    ("loss", "how"),
    [(fused, ""), (fused, "frozen"), (as_a_function, "frozen"), (as_a_function, "compiled")],
)
def test_a_head_that_is_never_called_is_measured_all_the_same(loss, how):
    assert_close(language_totals(loss, how), language_totals(called), rtol=0.15, atol=0)


def test_a_head_that_the_loss_does_not_use_is_not_imagined():
    energy = language_totals(lambda m, hidden, _: (hidden * torch.randn_like(hidden).sign()).sum())
    assert energy[0] == pytest.approx(400 * 32)
