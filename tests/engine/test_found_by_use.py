"""A weight gets samples whichever module uses it, and padding gives none."""

import copy

import pytest
import torch
from oracles import EXACT, assert_same, attach, grads, solved, wavy
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFACOptimizer

pytestmark = pytest.mark.filterwarnings("ignore:K-FAC covers only")


class Using(nn.Module):
    def __init__(self, weight, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(weight.detach().clone()), use

    def forward(self, x):
        return self.use(x, self.weight)


class Borrowing(nn.Module):
    """It never calls the layer whose weight it uses."""

    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = copy.deepcopy(layer), use

    def forward(self, x):
        return self.use(x, self.layer.weight)


def trained(model, inputs, **settings):
    optimizer = KFACOptimizer(model, 0.1, **settings)
    for x in inputs:
        optimizer.zero_grad()
        wavy(model(x)).backward()
        optimizer.step()
    optimizer.close()
    return [p.detach() for p in model.parameters()], optimizer


def update(model, x):
    return list(solved(model, lambda: wavy(model(x))).values())


LINEAR_MAPS = {
    "linear": F.linear,
    "keywords": lambda x, w: F.linear(input=x, weight=w, bias=None),
    "matmul": lambda x, w: x @ w.T,
    "on the left": lambda x, w: torch.matmul(w, x.mT).mT,
    "addmm": lambda x, w: torch.addmm(x.new_zeros(5), x.flatten(0, 1), w.t()).view(3, 2, 5),
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "einsum, reordered": lambda x, w: torch.einsum("oi,bti->tob", w, x).permute(2, 0, 1),
    "a copy": lambda x, w: F.linear(x, w.clone() * 1),
    "then in place": lambda x, w: F.linear(x, w).mul_(1),
    "checkpointed": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("use", LINEAR_MAPS.values(), ids=LINEAR_MAPS)
def test_a_linear_map_is_a_linear_layer(use):
    layer, inputs = nn.Linear(4, 5, bias=False).double(), torch.randn(3, 3, 2, 4).double()
    others = [Using(layer.weight, use), Borrowing(layer, use)]
    for other in others:
        assert_close(update(other, inputs[0]), update(layer, inputs[0]))
    expected, _ = trained(layer, inputs)
    for other in others:
        assert_close(trained(other, inputs)[0], expected)


def test_a_weight_stored_transposed():
    layer, x = nn.Linear(4, 5, bias=False).double(), torch.randn(3, 2, 4).double()
    [result] = update(Using(layer.weight.T.contiguous(), torch.matmul), x)
    assert_close([result.T], update(layer, x))


def test_a_convolution_and_its_transpose():
    x = torch.randn(3, 4, 6, 5).double()
    for kind, function in ((nn.Conv2d, F.conv2d), (nn.ConvTranspose2d, F.conv_transpose2d)):
        layer = kind(4, 6, (3, 2), 2, 1, groups=2, bias=False).double()
        other = Borrowing(layer, lambda x, w, f=function: f(x, w, None, 2, padding=[1], groups=2))
        assert_close(update(other, x), update(layer, x))
    layer = nn.Conv2d(4, 6, 3, padding="same", bias=False).double()
    bare = Using(layer.weight, lambda x, w: F.conv2d(F.pad(x, [1] * 4), w))
    assert_close(update(bare, x), update(layer, x))


@pytest.mark.parametrize(
    "use",
    [F.embedding, lambda x, w: w[x - 7], lambda x, w: w.index_select(0, x.flatten()).view(3, 4, 5)],
)
def test_a_lookup_is_an_embedding(use):
    layer, tokens = nn.Embedding(7, 5).double(), torch.randint(7, (3, 4))
    for other in (Using(layer.weight, use), Borrowing(layer, use)):
        assert_close(update(other, tokens), update(layer, tokens))


def test_a_lookup_in_a_transpose():
    layer, tokens = nn.Embedding(7, 5).double(), torch.randint(7, (3, 4))
    [result] = update(Using(layer.weight.T.contiguous(), lambda x, w: F.embedding(x, w.T)), tokens)
    assert_close([result.T], update(layer, tokens))


def test_a_tied_head_that_is_never_called_leaves_the_rows_to_its_embedding():
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)).double()
    model[1].weight, tokens = model[0].weight, torch.randint(7, (3, 4))
    expected = update(model[0], tokens)
    assert_close(list(solved(model, lambda: wavy(model[0](tokens))).values()), expected)


@pytest.mark.parametrize("batched", [False, True])
def test_each_expert_is_a_matrix_and_an_idle_one_rests(batched):
    def run(x, weights):
        if batched:
            return torch.bmm(x, weights.mT) * busy[:, None, None]
        return torch.stack(
            [F.linear(x[e], weights[e]) if busy[e] else 0 * x[e, :, :3] for e in range(3)]
        )

    class Separate(nn.ModuleList):
        def forward(self, x):
            return torch.stack([layer(x[e]) * busy[e] for e, layer in enumerate(self)])

    separate = Separate(nn.Linear(4, 3, bias=False) for _ in range(3)).double()
    together = Using(torch.stack([layer.weight for layer in separate]), run)
    # At this rate no step is lengthened, so the lengths do not depend on how weights are grouped.
    optimizers = [KFACOptimizer(model, 0.9, weight_decay=0) for model in (separate, together)]
    busy = torch.ones(3)
    for chosen in torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 1]]):
        busy.copy_(chosen)
        x, before = torch.randn(3, 6, 4).double(), together.weight.detach().clone()
        for model, optimizer in zip((separate, together), optimizers):
            optimizer.zero_grad()
            wavy(model(x)).backward()
            optimizer.step()
        assert_close(together.weight, torch.stack([layer.weight for layer in separate]))
        assert (together.weight != before).flatten(1).any(1).tolist() == chosen.bool().tolist()


class Standardised(nn.Conv1d):
    def forward(self, x):
        centred = self.weight - self.weight.mean((1, 2), keepdim=True)
        return F.conv1d(x, centred / centred.std((1, 2), keepdim=True), self.bias)


@pytest.mark.parametrize(
    ("make", "has_rows"),
    [
        (lambda: Standardised(3, 4, 2), True),
        (lambda: parametrizations.weight_norm(nn.Conv1d(3, 4, 2)), True),
        (lambda: prune.l1_unstructured(nn.Linear(5, 4), "weight", 0.5), True),
        (lambda: parametrizations.orthogonal(nn.Linear(5, 4)), False),
        (lambda: nn.LSTM(5, 4), False),
        (lambda: nn.GRU(5, 4, bidirectional=True), False),
    ],
)
def test_every_matrix_is_covered_and_learns(make, has_rows):
    model, x = make(), torch.randn(8, 3, 5)
    optimizer, losses = KFACOptimizer(model, 0.03), []
    for _ in range(10):
        optimizer.zero_grad()
        output = model(x)
        (loss := wavy(output[0] if isinstance(output, tuple) else output)).backward()
        optimizer.step()
        losses.append(loss.item())
    report = optimizer.report()
    matrices = [p for p in model.parameters() if sum(size > 1 for size in p.shape) > 1]
    assert report.covered_weights == sum(p.numel() for p in matrices) and losses[-1] < losses[0]
    assert {row.has_rows for row in report.layers if row.preconditioned} == {has_rows}
    assert ("its own gradient" in str(report)) != has_rows


@pytest.mark.parametrize("door", ["KFAC", "KFACOptimizer"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "falcon"])
def test_padding_changes_nothing(door, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    def result(length):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).double().eval()
        stepper = attach(model, max_rows=None) if door == "KFAC" else KFACOptimizer(model, 0.1)
        padded, mask = F.pad(tokens, (0, length - 6)), (torch.arange(length) < 6).expand(3, -1)
        logits = model(padded, attention_mask=mask).logits
        F.cross_entropy(logits[:, :6].flatten(0, 1), tokens.flatten().roll(1)).backward()
        stepper.step()
        assert stepper.report().covered_share > 0.9
        return grads(model) if door == "KFAC" else model.state_dict()

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = AutoConfig.for_model(kind, intermediate_size=24, max_position_embeddings=16, **shape)
    tokens = torch.randint(20, (3, 6))
    assert_close(result(12), result(6), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("door", ["KFAC", "KFACOptimizer"])
@pytest.mark.parametrize("change", ["prune", "double", "resize", "thaw"])
def test_it_follows_a_model_that_changes(door, change):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].requires_grad_(change != "thaw")
    stepper = (
        attach(model, update_freq=2) if door == "KFAC" else KFACOptimizer(model, update_freq=2)
    )

    def steps():
        for _ in range(3):
            model.zero_grad()
            wavy(model(torch.arange(len(model[0].weight))[None])).backward()
            raw, before = grads(model), copy.deepcopy(model.state_dict())
            stepper.step()
        old, new = (raw, grads(model)) if door == "KFAC" else (before, model.state_dict())
        return {name for name in raw if "weight" in name and not torch.equal(old[name], new[name])}

    steps()
    if change == "prune":
        prune.l1_unstructured(model[1], "weight", 0.5)
    elif change == "double":
        model.double()
    elif change == "resize":
        model[0].weight.data = torch.randn(8, 4)
    model.requires_grad_()
    assert len(steps()) == 3
    assert [row.has_rows for row in stepper.report().layers if row.preconditioned] == [True] * 3


def test_a_loop_that_trains_by_autograd_grad_alone_is_served():
    layer, x = nn.Linear(4, 3).double(), torch.randn(5, 4).double()
    expected, preconditioner = solved(layer, lambda: wavy(layer(x))), attach(layer, **EXACT)
    layer.weight.grad, layer.bias.grad = torch.autograd.grad(wavy(layer(x)), [*layer.parameters()])
    preconditioner.step()
    assert_close(grads(layer), expected)


def test_a_state_that_lacks_a_weight_found_by_use_loads_and_gains_it():
    def step(preconditioner):
        model.zero_grad()
        wavy(model(x)).backward()
        raw = grads(model)
        preconditioner.step()
        return torch.equal(raw["1.weight"], model[1].weight.grad)

    model, x = nn.Sequential(nn.Linear(4, 4), Using(torch.randn(3, 4), F.linear)), torch.randn(5, 4)
    assert not step(first := attach(model))
    state = first.state_dict()
    first.close()
    (second := attach(model)).load_state_dict(state)
    assert_same(second.state_dict(), state)
    del state["layers"]["1"], state["in_bfloat16"]
    second.load_state_dict(state)
    assert not step(second)
    assert second.state_dict()["layers"]["1"]["factors"]


@pytest.mark.parametrize("door", [attach, KFACOptimizer])
def test_a_grouped_kernel_gives_the_rows_that_a_loop_over_experts_gives(door):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    shape |= {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 4}
    tokens, results = torch.randint(20, (3, 9)), []
    for kernel in ("eager", "grouped_mm"):
        torch.manual_seed(0)
        config = AutoConfig.for_model("mixtral", **shape)
        model = AutoModelForCausalLM.from_config(config, experts_implementation=kernel)
        stepper = door(model)
        wavy(model(tokens).logits).backward()
        stepper.step()
        assert all(row.has_rows for row in stepper.report().layers if "experts" in row.name)
        results.append(grads(model) if door is attach else model.state_dict())
    assert_close(*results, rtol=1e-3, atol=1e-5)
