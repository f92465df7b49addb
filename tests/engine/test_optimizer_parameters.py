"""KFACOptimizer takes whatever AdamW takes, and finds the modules by itself."""

import copy
import gc
import weakref

import pytest
import torch
from optimizer_runs import TOKENS, batch, build, loss_of, net, train, weights
from oracles import assert_same, wavy
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import KFACOptimizer

STEPS = range(4)


FORMS = {
    "generator": lambda m, **k: KFACOptimizer(m.parameters(), **k),
    "list": lambda m, **k: KFACOptimizer(list(m.parameters()), **k),
    "named parameters": lambda m, **k: KFACOptimizer(m.named_parameters(), **k),
    "params=": lambda m, **k: KFACOptimizer(params=m.parameters(), **k),
    "model and params=": lambda m, **k: KFACOptimizer(m, params=m.parameters(), **k),
    "a group each": lambda m, **k: KFACOptimizer(({"params": p} for p in m.parameters()), **k),
    "another's defaults": lambda m, **k: KFACOptimizer(
        m.parameters(), **k | KFACOptimizer(net(), **k).defaults
    ),
}


@pytest.mark.parametrize(("form", "lr"), [*((form, None) for form in FORMS), ("generator", 0.01)])
def test_parameters_train_as_the_model_does(form, lr):
    model, reference = net(), build(lr=lr)
    optimizer = FORMS[form](model, lr=lr, update_freq=3)
    assert_close(train(model, optimizer, STEPS), train(*reference, STEPS))
    assert str(optimizer.report()) == str(reference[1].report())


def test_a_graph_that_shares_the_parameters_is_not_taken_for_the_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    exported = torch.export.export(model, (x := torch.randn(3, 4),)).module()
    optimizer = KFACOptimizer(model.parameters())
    wavy(model(x)).backward()
    optimizer.step()
    assert [line.has_rows for line in optimizer.report().layers] == [True, False] * 2
    assert_close(exported(x), model(x))


@pytest.mark.parametrize("arguments", [{}, {"model": [torch.ones(1)], "params": [torch.ones(1)]}])
def test_no_parameters_or_two_sets_are_refused(arguments):
    with pytest.raises(TypeError, match="a model, or parameters"):
        KFACOptimizer(**arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": -1},
        {"lr": "3e-4"},
        {"weight_decay": float("nan")},
        {"betas": (0.9, 1)},
        {"update_freq": 0},
        {"total_steps": 2.5},
        {"max_rows": 0},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        build(**settings)


def test_an_option_of_adamws_that_we_lack_is_refused():
    with pytest.raises(ValueError, match="no maximize option"):
        KFACOptimizer([{"params": net().parameters(), "maximize": True}])


@pytest.mark.parametrize("lr", [None, 0.03])
def test_bare_parameters_train_and_the_report_names_their_rules(lr):
    shapes = [(6, 5), (3, 4, 2), (5,), (), (0, 3)]
    parameters = [torch.randn(shape).mul(0.3).requires_grad_() for shape in shapes]
    parameters.append(torch.randn(2, 2, dtype=torch.complex64, requires_grad=True))
    before, optimizer = copy.deepcopy(parameters), KFACOptimizer(parameters, lr)
    for _ in range(12):
        optimizer.zero_grad()
        sum(p.abs().square().sum() for p in parameters).backward()
        optimizer.step()
    assert all(p.norm() < old.norm() for p, old in zip(parameters, before) if p.numel())
    report = optimizer.report()
    assert (report.covered_weights, report.trainable_weights) == (54, 64)
    assert [line.name for line in report.layers] == [f"group 0, parameter {i}" for i in range(6)]
    assert "its own gradient" in str(report) and "No statistics were gathered" in str(report)


def test_with_a_named_rate_vectors_take_adamws_steps():
    ours, theirs = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}
    optimizers = KFACOptimizer([ours], **settings), torch.optim.AdamW([theirs], **settings)
    for gradient in torch.randn(6, 5):
        for parameter, optimizer in zip((ours, theirs), optimizers):
            parameter.grad = gradient.clone()
            optimizer.step()
    assert_close(ours, theirs)
    assert optimizers[0].rate_in_use() == pytest.approx(0.1)


def test_gradients_assigned_to_weights_that_require_none_are_used():
    weight, bias = torch.ones(4, 3), torch.ones(4)
    optimizer = KFACOptimizer([weight, bias], 0.01, weight_decay=0)
    for _ in range(2):
        weight.grad, bias.grad = torch.rand(4, 3), torch.rand(4)
        optimizer.step()
        optimizer.zero_grad()
    assert weight.mean() < 1 and (bias < 1).all()


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layers_are_attached_once_they_have_run():
    model = nn.Sequential(nn.Embedding(TOKENS, 8), nn.LazyLinear(TOKENS))
    optimizer = KFACOptimizer(model.parameters(), 0.03)
    optimizer.zero_grad()
    before = loss_of(model, batch(0))
    train(model, optimizer, STEPS)
    assert loss_of(model, batch(0)) < before
    assert [line.has_rows for line in optimizer.report().layers] == [True, True, False]


@pytest.mark.parametrize("late", [False, True])
def test_a_classifier_inside_the_loss_is_counted_and_steps_as_a_matrix(late):
    whole, parts = net(), net()
    body, classifier = (
        nn.Sequential(parts.embedding, parts.hidden, nn.Tanh(), parts.norm),
        parts.head,
    )
    del parts
    if late:
        optimizer = KFACOptimizer(body)
        optimizer.add_param_group({"params": classifier.parameters()})
    else:
        optimizer = KFACOptimizer([*body.parameters(), *classifier.parameters()])
    reference = KFACOptimizer(whole)
    train(whole, reference, STEPS)
    for step in STEPS:
        optimizer.zero_grad()
        loss_of(lambda x: classifier(body(x)), batch(step)).backward()
        optimizer.step()
    assert_close([*body.parameters(), *classifier.parameters()], [*whole.parameters()])
    report, expected = optimizer.report(), reference.report()
    assert report.covered_share == expected.covered_share
    assert report.memory_bytes == expected.memory_bytes
    assert sum(line.weights for line in report.layers) == expected.trainable_weights


def test_groups_have_their_own_rate_and_decay_and_may_be_added_late():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    groups = [
        {"params": model[0].parameters(), "lr": 0.0},
        {"params": model[1].parameters(), "weight_decay": 0.5},
        {"params": []},
    ]
    optimizer = KFACOptimizer(model, 0.1, params=groups, weight_decay=0)
    before = weights(model)
    (0 * model(torch.randn(3, 4)).sum()).backward()
    optimizer.step()
    for name, tensor in model.state_dict().items():
        assert_close(tensor, before[name] * (0.95 if name[0] == "1" else 1))
    optimizer.add_param_group({"params": model[2].parameters()})
    wavy(model(torch.randn(3, 4))).backward()
    optimizer.step()
    moved = {name[0] for name, t in model.state_dict().items() if not torch.equal(t, before[name])}
    assert moved == {"1", "2"}


def test_the_schedule_goes_on_when_other_layers_take_over():
    model, optimizer = build(total_steps=4)
    model.requires_grad_(False).head.requires_grad_()
    train(model, optimizer, range(4))
    model.requires_grad_().head.requires_grad_(False)
    with pytest.warns(UserWarning, match="past total_steps=4"):
        train(model, optimizer, [4])


def test_an_optimizer_made_after_the_forward_pass_waits_a_step_to_choose_its_rungs(rung):
    reference, model = build(), net()
    loss = loss_of(model, batch(0))
    optimizer = KFACOptimizer(model)
    loss.backward()
    optimizer.step()
    train(model, optimizer, [1])
    train(*reference, [0])
    assert optimizer.report().rules == reference[1].report().rules
    assert any(name.startswith("rank") for name in optimizer.report().rules) == (rung == "low rung")


def test_sparse_gradients_give_the_steps_of_dense_ones():
    model, optimizer = build()
    model.embedding.sparse = True
    assert_close(train(model, optimizer, STEPS), train(*build(), STEPS))


def test_an_optimizer_that_trains_none_of_the_model_says_so():
    model, optimizer = build()
    model.load_state_dict(net().state_dict(), assign=True)
    with pytest.warns(UserWarning, match="make the optimizer after"):
        train(model, optimizer, [0])


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize("form", ["generator", "model and params="])
def test_a_dropped_optimizer_takes_its_hooks_and_state_with_it(form):
    model = net()
    optimizer = FORMS[form](model)
    train(model, optimizer, range(2))
    state = weakref.ref(optimizer.state[model.hidden.weight]["factors"])
    assert hook_count(model)
    del optimizer
    assert not hook_count(model) and state() is None


def test_a_closed_optimizer_has_no_hooks_and_can_still_be_saved():
    model, optimizer = build()
    train(model, optimizer, range(2))
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.close()
    optimizer.zero_grad()
    assert_same(optimizer.state_dict(), state)
    assert optimizer.report().covered_share > 0.9 and not hook_count(model)
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.step()


@pytest.mark.parametrize("form", ["generator", "model and params="])
def test_a_model_that_holds_its_optimizer_is_freed(form):
    model = net()
    model.optimizer, alive = FORMS[form](model), weakref.ref(model)
    train(model, model.optimizer, range(2))
    del model
    gc.collect()
    assert alive() is None


def test_a_measured_batch_keeps_no_activation_alive():
    model, optimizer = build()
    seen = []
    model.norm.register_forward_hook(lambda _, x, y: seen.append(weakref.ref(x[0])))
    F.mse_loss(model(batch(0)), torch.zeros(8, 4, TOKENS)).backward()
    assert seen[0]() is None and optimizer.step() is None
