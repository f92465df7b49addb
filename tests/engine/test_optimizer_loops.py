"""KFACOptimizer in what a plain PyTorch loop does with AdamW."""

import copy
import gc
import io
import weakref

import pytest
import torch
from oracles import assert_same, images, small_cnn, wavy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFACOptimizer

STEPS = range(12)


def build(dtype=torch.float64, **settings):
    model = small_cnn().to(dtype)
    return model, KFACOptimizer(model, **{"lr": 0.05} | settings)


def train(model, optimizer, steps=STEPS, run=None):
    for step in steps:
        model.zero_grad()
        wavy((run or model)(images(seed=step).to(model[0].weight.dtype))).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


@pytest.fixture(scope="module")
def expected():
    return train(*build())


def test_closure(expected):
    model, optimizer = build()
    for step in STEPS:

        def closure(step=step):
            optimizer.zero_grad(set_to_none=False)
            (loss := wavy(model(images(seed=step)))).backward()
            return loss

        assert optimizer.step(closure).ndim == 0
    assert_close(model.state_dict(), expected)


def test_accumulation_with_evaluation_and_probes_between(expected):
    model, optimizer = build()
    for step in STEPS:
        wavy(model(images(seed=99))).backward()  # Its gradient is thrown away.
        model.zero_grad()
        for part in images(seed=step).split([7, 5]):
            torch.autograd.grad(wavy(model(3 * part)), list(model.parameters()))
            (wavy(model(part)) * len(part) / 12).backward()
            with torch.no_grad():
                model(part + 1)
        optimizer.step()
    assert_close(model.state_dict(), expected)


def test_a_scaler_that_skips_steps_and_changes_its_scale():
    model, optimizer = build(torch.float32)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_factor=8, growth_interval=2)
    for step in STEPS:
        for overflow in [True, False] if step in (0, 4, 10) else [False]:
            model.zero_grad()
            scaler.scale(
                wavy(model(images(seed=step).float())) * (1e38 if overflow else 1)
            ).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() > 2.0**15
    assert_close(model.state_dict(), train(*build(torch.float32)))


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=6),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.05, 2),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 6),
    ],
)
@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)])
def test_a_step_follows_its_schedule(make, lr):
    model, optimizer = build(lr=copy.copy(lr) * 1, weight_decay=0)
    scheduler = make(optimizer)
    for step in range(5):
        before, rate = model[5].weight.detach().clone(), float(scheduler.get_last_lr()[0])
        moved = train(model, optimizer, [step])["5.weight"] - before
        assert moved.square().mean().sqrt().item() == pytest.approx(0.2 * rate, rel=0.25)
        scheduler.step()


def test_groups_have_their_own_rate_and_decay_and_may_be_added_late():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    groups = [
        {"params": model[0].parameters(), "lr": 0.0},
        {"params": model[1].parameters(), "weight_decay": 0.5},
        {"params": []},
    ]
    optimizer = KFACOptimizer(model, 0.1, params=groups, weight_decay=0)
    before = copy.deepcopy(model.state_dict())
    (0 * model(torch.randn(3, 4)).sum()).backward()
    optimizer.step()
    for name, tensor in model.state_dict().items():
        assert_close(tensor, before[name] * (0.95 if name[0] == "1" else 1))
    optimizer.add_param_group({"params": model[2].parameters()})
    wavy(model(torch.randn(3, 4))).backward()
    optimizer.step()
    moved = {name[0] for name, t in model.state_dict().items() if not torch.equal(t, before[name])}
    assert moved == {"1", "2"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("how", ["state_dict", "distributed checkpoint", "deepcopy"])
def test_a_resume_is_bit_equal(dtype, autocast, how):
    def train_cast(model, optimizer, steps):
        return train(
            model, optimizer, steps, torch.autocast("cpu", enabled=autocast)(model.__call__)
        )

    model, optimizer = build(dtype, max_rows=20)
    train_cast(model, optimizer, range(7))
    other, resumed = build(dtype, max_rows=20, lr=9.0)
    if how == "deepcopy":
        other, resumed = copy.deepcopy((model, optimizer))
    elif how == "state_dict":
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        other.load_state_dict(weights)
        resumed.load_state_dict(state)
    else:
        get_state_dict(other, resumed)
        weights, state = get_state_dict(model, optimizer)
        set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
    assert resumed.state[other[0].weight]["input_factor"].dtype == torch.float32
    assert_same(
        train_cast(other, resumed, range(7, 23)), train_cast(model, optimizer, range(7, 23))
    )


def test_the_empty_step_that_builds_a_state_leaves_no_trace(expected):
    model, optimizer = build()
    _, state = get_state_dict(model, optimizer)
    assert len(state["state"]) == len(list(model.parameters()))
    assert_same(train(model, optimizer), expected)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(expected):
    model, optimizer = build()
    train(model, optimizer, STEPS[:5])
    adamw = torch.optim.AdamW((other := small_cnn()).parameters())
    train(other, adamw, [0])
    with pytest.raises(ValueError, match="not this KFACOptimizer's"):
        optimizer.load_state_dict(adamw.state_dict())
    assert_same(train(model, optimizer, STEPS[5:]), expected)


def test_a_state_that_a_framework_has_copied_is_taken_back(expected):
    model, optimizer = build()
    train(model, optimizer, STEPS[:5])
    for parameter, state in optimizer.state.items():
        optimizer.state[parameter] = copy.deepcopy(state)
    assert_same(train(model, optimizer, STEPS[5:]), expected)
    assert optimizer.state[model[0].weight]["step"] == len(STEPS)


def test_the_model_may_be_cast_after_the_optimizer_is_made_or_has_stepped(expected):
    model, optimizer = build(torch.float32)
    train(model, optimizer, STEPS[:3])
    assert_close(train(model.double(), optimizer, STEPS[3:]), expected, rtol=0, atol=2e-3)
    model, optimizer = build(torch.float32)
    assert_close(train(model.double(), optimizer), expected)


def test_a_compiled_model_holds_two_graphs(expected):
    graphs = []
    model, optimizer = build()
    run = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert_close(train(model, optimizer, run=run), expected)
    assert [
        "tap" in graph.print_readable(False).lower() or "report" in graph.print_readable(False)
        for graph in graphs
    ] == [True, False]


def test_a_compiled_step_serves_every_rate():
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        optimizer = KFACOptimizer(model, 0.01, compile=compile)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=7)
        for step, x in enumerate(torch.randn(6, 9, 4)):
            optimizer.zero_grad()
            wavy(model(x)).backward()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                optimizer.step()
            scheduler.step()
        return model.state_dict()

    assert_close(run(True), run(False))


def test_diagnostics_measure_the_step_without_changing_it(expected):
    model, optimizer = build()
    optimizer.request_diagnostics()
    train(model, optimizer, STEPS[:1])
    found = optimizer.diagnostics()
    assert 0 < found["angle_degrees/0"] < 90 and found["input_condition/5"] > 1
    assert found["scale/2"] == pytest.approx(0.2 * 0.05) and found["seconds/preconditioning"] > 0
    assert_same(train(model, optimizer, STEPS[1:]), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": -1},
        {"weight_decay": float("nan")},
        {"betas": (0.9, 1)},
        {"update_freq": 0},
        {"max_rows": 0},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        build(**settings)


def test_parameters_in_place_of_the_model_are_explained():
    with pytest.raises(TypeError, match="takes the model itself"):
        KFACOptimizer(small_cnn().parameters(), 0.1)


def test_an_optimizer_that_trains_none_of_the_model_says_so():
    model, optimizer = build()
    model.load_state_dict(small_cnn().state_dict(), assign=True)
    with pytest.warns(UserWarning, match="make the optimizer after"):
        train(model, optimizer, [0])


def test_a_model_that_holds_its_optimizer_is_freed():
    model = nn.Linear(3, 3)
    model.optimizer, alive = KFACOptimizer(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_model_that_holds_its_optimizer_can_be_copied():
    model = nn.Sequential(nn.Linear(5, 3)).double()
    model.optimizer = KFACOptimizer(model)
    train(model, model.optimizer, STEPS[:3])
    other = copy.deepcopy(model)
    assert_same(train(other, other.optimizer), train(model, model.optimizer))


def test_two_optimizers_on_one_model_leave_each_others_layers_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = (KFACOptimizer(model, params=part.parameters()) for part in model)
    for _ in range(5):
        hidden = checkpoint(model[0], torch.randn(3, 4), use_reentrant=False)
        wavy(model[1](hidden.detach())).backward()
        second.step()
        wavy(model[1](hidden)).backward()
        first.step()
        model.zero_grad()
    assert [row.has_rows for row in first.report().layers] == [True, False, False]


def test_a_first_batch_that_is_missed_does_not_settle_the_precision():
    model, optimizer = build(torch.float32)
    optimizer.step()
    train(model, optimizer, [0], torch.autocast("cpu")(model.__call__))
    assert optimizer.state[model[0].weight]["in_bfloat16"]
