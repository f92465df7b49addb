"""K-FAC worked out densely in float64, with rows read off autograd's Jacobian."""

import torch
from torch import nn
from torch.func import functional_call

from kfac_train import KFAC

DAMPING = 0.05
EXACT = {"method": "eigen", "damping": DAMPING, "step_control": "none", "max_rows": None}


def attach(model, lr=0.1, **settings):
    return KFAC(model, torch.optim.SGD(model.parameters(), lr), **settings)


def grads(model):
    return {n: p.grad.to_dense().clone() for n, p in model.named_parameters() if p.grad is not None}


def solved(model, loss, **settings):
    """The gradients after one exact K-FAC step on `loss()`."""
    model.zero_grad()
    preconditioner = attach(model, **EXACT | settings)
    loss().backward()
    assert preconditioner.step()
    preconditioner.close()
    return grads(model)


def factors(inputs, output_grads, terms):
    return inputs.T @ inputs / len(inputs), terms * output_grads.T @ output_grads


def dense_solve(a, g, gradient, damping=DAMPING):
    curvature = torch.kron(g.contiguous(), a.contiguous())
    curvature += damping * torch.eye(len(curvature), dtype=a.dtype)
    return torch.linalg.solve(curvature, gradient.flatten()).view(gradient.shape)


def with_ones(rows):
    return torch.cat([rows, rows.new_ones(len(rows), 1)], 1)


def linear_solve(inputs, output_grads, terms):
    """The solved (weight, bias) gradients of a linear layer with these rows."""
    kept = (output_grads.norm(dim=-1) > 1e-14).flatten() if inputs.ndim > 2 else slice(None)
    inputs, output_grads = with_ones(inputs.flatten(0, -2)[kept]), output_grads.flatten(0, -2)[kept]
    result = dense_solve(*factors(inputs, output_grads, terms), output_grads.T @ inputs)
    return result[:, :-1], result[:, -1]


def weight_places(layer):
    """For each group, output and input: the place of that entry in the flat weight."""
    places = torch.arange(layer.weight.numel()).view(layer.weight.shape)
    if isinstance(layer, nn.Linear):
        return places[None]
    if not hasattr(layer, "groups"):
        return places.T[None]
    places = places.unflatten(0, (layer.groups, -1))
    return (places.transpose(1, 2) if layer.transposed else places).flatten(2)


def autograd_solve(layer, inputs, loss_of_output):
    """What K-FAC should leave in `.grad`, using nothing but the layer's own forward."""
    channels = 1 if hasattr(layer, "groups") else -1
    places = weight_places(layer)
    groups, outputs, _ = places.shape

    def rows_of(tensor):
        return tensor.movedim(channels, -1).reshape(-1, groups, outputs)

    def first_outputs(weight):
        return rows_of(functional_call(layer, {"weight": weight}, (inputs,)))[:, :, 0]

    jacobian = torch.autograd.functional.jacobian(first_outputs, layer.weight.detach()).flatten(2)
    output = layer(inputs)
    parameters = dict(layer.named_parameters())
    output_grad, *raw = torch.autograd.grad(loss_of_output(output), [output, *parameters.values()])
    result = {name: grad.contiguous() for name, grad in zip(parameters, raw)}
    for group, own in enumerate(places):
        rows, gradient = jacobian[:, group, own[0]], result["weight"].flatten()[own]
        if "bias" in result:
            bias = result["bias"].view(groups, outputs)[group]
            rows, gradient = with_ones(rows), torch.cat([gradient, bias[:, None]], 1)
        solution = dense_solve(
            *factors(rows, rows_of(output_grad)[:, group], len(inputs)), gradient
        )
        result["weight"].view(-1)[own] = solution[:, : own.shape[1]]
        if "bias" in result:
            bias.copy_(solution[:, -1])
    return result


def wavy(output):
    """A mean over examples whose gradient differs at every output."""
    weights = torch.arange(output[0].numel(), device=output.device).view(output.shape[1:]).cos()
    return (output + weights).sin().sum() / len(output)


def small_cnn(inplace=False):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ReLU(inplace),
        nn.Conv2d(4, 4, 3, stride=2, groups=2),
        nn.ReLU(inplace),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).double()


def repeating_model():
    """Equal shapes of each storage: diagonal, grouped, and padded blocks with a bias."""
    convolutions = [nn.Conv1d(6, 6, 3, padding=1, groups=2) for _ in range(2)]
    linears = [nn.Linear(10, 10) for _ in range(3)]
    return nn.Sequential(nn.Embedding(9, 10, sparse=True), *convolutions, *linears).double()


def images(count=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 2, 5, 5, dtype=torch.float64, generator=generator)


def assert_same(actual, expected):
    """Bit-equal, through nested state."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected):
            assert_same(one, other)
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected)
    else:
        assert actual == expected
