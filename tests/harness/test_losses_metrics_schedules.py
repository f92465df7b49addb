import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import (
    Criterion,
    CriterionConfig,
    CriterionsFactory,
    LabelSmoothLoss,
    LossTerm,
    Metric,
    MetricBag,
    accuracy,
    create_lr_schedule,
)
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.schedule import rate_schedule


def test_accuracy():
    assert accuracy(torch.eye(4), torch.tensor([0, 1, 2, 0])) == 0.75


def test_metrics_are_weighted_and_leave_their_arguments_alone():
    metric, bag, value = Metric("loss"), MetricBag(), torch.tensor(1.0, requires_grad=True)
    assert metric.avg.isnan()
    for val, n in ((value, 3), (5.0, 1), (math.nan, 0), (math.nan, torch.tensor(0))):
        metric.update(val, n=n)
        bag.update("loss", val, n)
    assert (metric.avg, value, bag.averages()) == (2.0, 1.0, {"loss": 2.0})


def test_label_smoothing_is_torchs_rescaled_and_masks_ignored_targets():
    logits, targets = torch.randn(6, 5).double(), torch.tensor([0, 4, -100, 2, -100, 1])
    expected = F.cross_entropy(logits, targets, label_smoothing=0.2 * 5 / 4)
    logits[2] = -math.inf
    loss = LabelSmoothLoss(0.2)(logits.requires_grad_(), targets)
    loss.backward()
    assert_close(loss, expected)
    assert not logits.grad[[2, 4]].any()
    assert LabelSmoothLoss(0.2)(logits, torch.full((6,), -100)) == 0


def test_create_lr_schedule():
    factor = create_lr_schedule(4, 2, [5, 3], alpha=0.5)
    assert [factor(epoch) for epoch in (0, 1, 2, 2.9, 3, 5, 9)] == [
        0.25,
        0.625,
        1,
        1,
        0.5,
        0.25,
        0.25,
    ]
    assert create_lr_schedule(1, 2, [], start_factor=0.2)(0.5) == pytest.approx(0.4)
    assert create_lr_schedule(8, 0, [])(0) == 1


@pytest.mark.parametrize("shape", ["linear", "cosine", "step"])
@pytest.mark.parametrize("warmup", [0, 1, 2, 10])
def test_the_runs_schedule_warms_up_and_is_never_zero(shape, warmup):
    options = TrainingOptions(max_steps=10, lr_schedule=shape, warmup_epochs=warmup, batch_size=4)
    factor = rate_schedule(options, Plan(options, 4))
    rates = [factor(step) for step in range(10)]
    assert min(rates) > 0
    assert rates[:warmup] == pytest.approx([(1 + s) / (1 + warmup) for s in range(warmup)])
    if warmup == 2:
        middle = {"linear": 0.75, "cosine": (1 + math.sqrt(0.5)) / 2, "step": 1}[shape]
        assert (rates[2], rates[4]) == (1, pytest.approx(middle))


def test_the_registry():
    @CriterionsFactory.register("scaled")
    class Scaled(Criterion):
        @dataclass
        class Options:
            scale: float = 1.0

        def forward(self, batch):
            return LossTerm(self.options.scale * batch.sum(), len(batch))

    model = nn.Linear(1, 1)
    for reduction, expected in (("sum", 8), ("mean", 2)):
        config = CriterionConfig("scaled", {"scale": 2}, reduction)
        criterion = CriterionsFactory.build_criterion(config, torch.compile(model))
        assert criterion.reduce(criterion(torch.ones(4))) == expected
    assert criterion.base_model is model
    assert criterion.throughput_metric_name == "num_target_elements"
    with pytest.raises(ValueError, match="already registered"):
        CriterionsFactory.register("scaled", Scaled)
    for name, options, words in (
        ("nope", None, "unknown.*scaled"),
        ("scaled", {"size": 1}, "--size"),
        ("scaled", {"scale": "2"}, "float"),
    ):
        with pytest.raises(ValueError, match=words):
            CriterionsFactory.build_criterion(CriterionConfig(name, options), model)
