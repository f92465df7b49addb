"""Whatever PyTorch does with the bare model, it does with the attached one, to the same result.

The uses are those of torch's manuals for autograd, torch.func, TorchScript, fx and export.
"""

import copy
import io
import pickle
import random

import pytest
import torch
from oracles import attach
from torch import func, nn
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFACOptimizer

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning",
    "ignore::DeprecationWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:There is a performance drop",
    "ignore:K-FAC covers only",
    "ignore:The loss seems to contain derivatives",
)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.weight


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2.0, self.bias)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]


PARTS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(3, 3, 3, padding=1),
    lambda: nn.ConvTranspose1d(3, 3, 1, groups=3),
    lambda: Scaled(4, 4),
    Bare,
    Attention,
]


def random_model(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    parts = draw.sample(PARTS, len(PARTS))
    between = [nn.Tanh, lambda: nn.LeakyReLU(inplace=True), lambda: nn.LayerNorm(4)]
    return nn.Sequential(*(m() for part in parts for m in (part, draw.choice(between))))


def loss(model, x):
    return model(x).sin().sum()


def backward(model, x, run=None):
    model.zero_grad()
    x = x.clone().requires_grad_()
    (output := (run or model)(x)).sin().sum().backward()
    return [output, x.grad, *(p.grad for p in model.parameters())]


def twice(model, x):
    (value := loss(model, x)).backward(retain_graph=True)
    value.backward()
    return [p.grad for p in model.parameters()]


def penalty(model, x):
    [slope] = torch.autograd.grad(loss(model, x.requires_grad_()), x, create_graph=True)
    slope.square().sum().backward()
    return [p.grad for p in model.parameters()]


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))))


def per_example(model, x):
    def one(parameters, example):
        return func.functional_call(model, parameters, example[None]).sum()

    return func.vmap(func.grad(one), (None, 0))(dict(model.named_parameters()), x)


def other_weights(model, x):
    weights = {name: (2 * p).detach().requires_grad_() for name, p in model.named_parameters()}
    return torch.autograd.grad(func.functional_call(model, weights, x).sum(), [*weights.values()])


def batched(model, x):
    output = model(x)
    seeds = torch.ones(2, *output.shape)
    return torch.autograd.grad(output, [*model.parameters()], seeds, is_grads_batched=True)


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return backward(model, x)


def saved_script(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    with torch.no_grad():
        return torch.jit.load(io.BytesIO(file.getvalue()))(x)


def pickled(model, x):
    assert b"kfac_train" not in (content := pickle.dumps(model))
    loaded = pickle.loads(content)
    assert not (loaded._forward_hooks_with_kwargs or loaded._forward_pre_hooks_with_kwargs)
    return backward(loaded, x)


def raising(model, x):
    with pytest.raises((RuntimeError, AssertionError)):
        model(x[..., :1, :3])
    return [torch._C._len_torch_function_stack(), *backward(model, x)]


USES = {
    "backward": backward,
    "autocast": lambda m, x: backward(m, x, torch.autocast("cpu")(m.__call__)),
    "retain_graph": twice,
    "double backward": penalty,
    "forward mode": dual,
    "batched gradients": batched,
    "jacobian": lambda m, x: functional.jacobian(m, x, vectorize=True),
    "hessian": lambda m, x: functional.hessian(lambda x: loss(m, x), x, vectorize=True),
    "hvp": lambda m, x: functional.hvp(lambda x: loss(m, x), x, x),
    "saved tensor hooks": offloaded,
    "checkpoint": lambda m, x: backward(m, x, lambda x: checkpoint(m, x, use_reentrant=False)),
    "reentrant": lambda m, x: backward(m, x, lambda x: checkpoint(m, x, use_reentrant=True)),
    "inference": lambda m, x: torch.inference_mode()(m.eval().__call__)(x),
    "jacrev": lambda m, x: func.jacrev(m)(x),
    "jacfwd": lambda m, x: func.jacfwd(m)(x),
    "vmap, then backward": lambda m, x: backward(m, x[None], func.vmap(m)),
    "per-example gradients": per_example,
    "functional_call": other_weights,
    "deepcopy": lambda m, x: backward(copy.deepcopy(m), x),
    "pickle": pickled,
    "trace": lambda m, x: backward(m, x, torch.jit.trace(m, x, check_trace=False)),
    "script": saved_script,
    "script of a copy": lambda m, x: torch.jit.script(copy.deepcopy(m).requires_grad_(False))(x),
    "symbolic_trace": lambda m, x: torch.fx.symbolic_trace(m)(x),
    "make_fx": lambda m, x: make_fx(m)(x)(x),
    "export": lambda m, x: torch.export.export(m, (x,)).module()(x),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module()(x),
    "an error": raising,
}


@pytest.mark.parametrize("door", [attach, KFACOptimizer])
@pytest.mark.parametrize("name", USES)
def test_the_result_is_the_bare_models(name, door):
    if name == "strict export" and torch.__version__ < "2.10":
        pytest.skip("this torch cannot export a model with hooks strictly, whoever added them")
    seed = 2 * list(USES).index(name) + (door is attach)
    bare, model, x = random_model(seed), random_model(seed), torch.randn(2, 3, 4)
    stepper = door(model)
    # Only attention's fast path for inference rounds otherwise, and hooks turn that off.
    tolerance = {} if name == "inference" else {"rtol": 0, "atol": 0}
    assert_close(USES[name](model, x.clone()), USES[name](bare, x.clone()), **tolerance)
    backward(model.train(), x)
    stepper.step()
    assert all(row.has_rows for row in stepper.report().layers if row.preconditioned)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_input_gives_a_dense_ones_update(layout):
    layer, x, results = nn.Linear(6, 3), torch.randn(5, 6).relu(), []
    for inputs in (x, x.to_sparse(layout=layout)):
        preconditioner = attach(layer)
        layer.zero_grad()
        loss(layer, inputs).backward()
        preconditioner.step()
        results.append(layer.weight.grad)
    assert_close(*results)


def test_compiled_blocks_in_an_eager_model():
    eager, mixed, x = random_model(0)[:6], random_model(0)[:6], torch.randn(2, 3, 4)
    mixed[1] = torch.compile(mixed[1], backend="aot_eager", fullgraph=True)
    for model in (eager, mixed):
        model.append(nn.Linear(4, 4))
    mixed[-1].load_state_dict(eager[-1].state_dict())
    mixed[-1].compile(backend="aot_eager", fullgraph=True)
    for model in (eager, mixed):
        optimizer = KFACOptimizer(model, 0.1)
        for _ in range(5):
            backward(model, x)
            optimizer.step()
    assert_close([*mixed.parameters()], [*eager.parameters()], rtol=0, atol=1e-4)
