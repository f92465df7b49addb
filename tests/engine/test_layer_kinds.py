"""Every layer kind against a dense solve of (G ⊗ A + λI) v = g."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DAMPING, attach, autograd_solve, linear_solve, solved, wavy
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import LayerKind, register_layer_kind

small = st.integers(1, 3)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def check(layer, inputs, reference=None):
    expected = autograd_solve(reference or layer, inputs, wavy)
    assert_close(solved(layer, lambda: wavy(layer(inputs))), expected, rtol=1e-7, atol=1e-9)


@given(st.lists(small, min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_linear(leading, inputs, outputs, bias):
    check(nn.Linear(inputs, outputs, bias).double(), torch.randn(*leading, inputs).double())


@settings(max_examples=120)
@given(st.data(), small, small, st.booleans(), st.booleans())
def test_convolution(data, rank, groups, bias, channels_last):
    def each_axis(high):
        return data.draw(st.tuples(*[st.integers(1, high)] * rank))

    kernel, dilation = each_axis(3 if rank < 3 else 2), each_axis(2)
    padding = data.draw(st.sampled_from(["same", "valid", tuple(p - 1 for p in each_axis(3))]))
    layer = [nn.Conv1d, nn.Conv2d, nn.Conv3d][rank - 1](
        groups * data.draw(st.integers(1, 2)),
        groups * data.draw(st.integers(1, 2)),
        kernel,
        1 if padding == "same" else each_axis(3),
        padding,
        dilation,
        groups,
        bias,
        data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    ).double()
    size = [max(3, d * (k - 1) + extra) for k, d, extra in zip(kernel, dilation, each_axis(2))]
    inputs = torch.randn(2, layer.in_channels, *size).double()
    if channels_last:
        inputs = inputs.movedim(1, -1).contiguous().movedim(-1, 1)
    check(layer, inputs)


@given(st.data(), small, st.integers(1, 2), st.booleans())
def test_transposed_convolution(data, rank, groups, bias):
    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    stride = each_axis(1, 3 if rank < 3 else 2)
    layer = [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d][rank - 1](
        groups * data.draw(st.integers(1, 2)),
        groups * data.draw(st.integers(1, 2)),
        each_axis(1, 3 if rank < 3 else 2),
        stride,
        each_axis(0, 1),
        tuple(data.draw(st.integers(0, s - 1)) for s in stride),
        groups,
        bias,
        each_axis(1, 2),
    ).double()
    check(layer, torch.randn(2, layer.in_channels, *[3] * rank).double())


@given(st.integers(2, 7), small, st.sampled_from([None, 0, 1]), st.booleans())
def test_embedding(words, width, padding_idx, sparse):
    layer = nn.Embedding(words, width, padding_idx).double()
    tokens = torch.randint(words, (3, 4))

    def without_padding(output):
        return wavy(torch.where((tokens == padding_idx)[..., None], output.detach(), output))

    loss = wavy if padding_idx is None else without_padding
    expected = autograd_solve(layer, tokens, loss)
    layer.sparse = sparse
    assert_close(solved(layer, lambda: wavy(layer(tokens))), expected)
    assert layer.weight.grad.is_sparse == sparse


@given(small, small)
def test_hugging_face_conv1d(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    check(Conv1D(outputs, inputs).double(), torch.randn(2, 3, inputs).double())


@given(st.integers(1, 2), st.booleans(), st.sampled_from([None, 3]), st.booleans())
def test_attention(heads, batch_first, memory_width, causal):
    width = 2 * heads
    layer = nn.MultiheadAttention(
        width, heads, batch_first=batch_first, kdim=memory_width, vdim=memory_width
    ).double()
    sources = [torch.randn(3, 3, size or width).double() for size in (None, *[memory_width] * 2)]
    mask = torch.ones(3, 3).triu(1).bool() if causal else None

    packed = memory_width is None
    names = ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
    weights = layer.in_proj_weight.chunk(3) if packed else [getattr(layer, n) for n in names]
    projected = [F.linear(*parts) for parts in zip(sources, weights, layer.in_proj_bias.chunk(3))]
    order = (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
    split = [part.unflatten(-1, (heads, -1)).permute(order) for part in projected]
    mixed = F.scaled_dot_product_attention(*split, is_causal=causal)
    mixed = mixed.permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3)).flatten(2)
    output = F.linear(mixed, layer.out_proj.weight, layer.out_proj.bias)
    output_grads = torch.autograd.grad(wavy(output), [*projected, output])
    *inner, outer = (linear_solve(x, g, 3) for x, g in zip([*sources, mixed], output_grads))
    expected = {"out_proj.weight": outer[0], "out_proj.bias": outer[1]}
    expected["in_proj_bias"] = torch.cat([bias for _, bias in inner])
    parts = [weight for weight, _ in inner]
    expected |= {"in_proj_weight": torch.cat(parts)} if packed else dict(zip(names, parts))

    assert_close(solved(layer, lambda: wavy(layer(*sources, attn_mask=mask)[0])), expected)


def test_stock_transformer_keeps_its_outputs_and_keys_and_is_covered():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    model = nn.TransformerEncoder(block, 2)
    plain = copy.deepcopy(model)
    preconditioner = attach(model)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [3], [4]])
    outputs = []
    for one in (model, plain):
        torch.manual_seed(0)
        outputs.append(one(x, src_key_padding_mask=padding))
    assert_close(*outputs)
    wavy(outputs[0]).backward()
    assert preconditioner.step()
    assert list(model.state_dict()) == list(plain.state_dict())
    left = {row.class_name for row in preconditioner.report().layers if not row.preconditioned}
    assert left == {"LayerNorm"}
    with torch.no_grad():
        assert_close(*(m.eval()(x, src_key_padding_mask=padding) for m in (model, plain)))


def test_an_unbatched_input_is_one_example():
    layer, x = nn.Conv2d(2, 2, 2).double(), torch.randn(2, 3, 3).double()
    relative = {"damping": None, "step_control": "fixed"}
    assert_close(
        solved(layer, lambda: layer(x).sin().sum(), **relative),
        solved(layer, lambda: layer(x[None]).sin().sum(), **relative),
    )


def test_a_registered_kind():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 3).double())

        def forward(self, x):
            return x @ self.weight

    @register_layer_kind(Projection)
    class ProjectionKind(LayerKind):
        def weight_view(self, weight):
            return weight.T[None]

    check(Projection(), torch.randn(5, 4).double())


def test_curvlinops_agrees():
    from curvlinops import KFACLinearOperator

    model = nn.Sequential(
        nn.Conv2d(2, 3, 2, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(48, 4)
    ).double()
    x, y = torch.randn(6, 2, 3, 3).double(), torch.randint(4, (6,))
    parameters = list(model.parameters())
    operator = KFACLinearOperator(
        model,
        nn.CrossEntropyLoss(),
        parameters,
        [(x, y)],
        fisher_type="empirical",
        separate_weight_and_bias=False,
    )
    raw = torch.autograd.grad(F.cross_entropy(model(x), y), parameters)
    result = list(solved(model, lambda: F.cross_entropy(model(x), y)).values())
    assert_close([f + DAMPING * v for f, v in zip(operator @ result, result)], list(raw))
