"""Checks that every rank of a real gloo job runs. Each compares with one process's result."""

import itertools
import math
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from oracles import assert_same, attach, wavy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from toys import fit, mlp, points

from kfac_train import KFAC, KFACOptimizer, Metric, MetricBag, load_checkpoint, save_checkpoint
from kfac_train.models.transformer import Transformer
from kfac_train.preconditioner.exchange import _timeout_of

SETTINGS = {"max_rows": None, "update_freq": 4, "factor_update_freq": 2, "max_factor_dim": 6}
VARIANTS = [
    {"strategy": strategy} | method
    for strategy in ("comm-opt", "mem-opt", "hybrid-opt")
    for method in ({}, {"method": "eigen", "damping": 0.1, "kl_clip": 1e-3})
]


class Branching(nn.Module):
    """Three layers, so that four ranks are more. Only a batch's first example takes `rare`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.rare = nn.Linear(7, 3), nn.Conv1d(1, 3, 7), nn.Linear(3, 3)
        self.double()

    def forward(self, x, marked, swap):
        parts = [lambda: self.left(x), lambda: self.right(x[:, None])[..., 0]]
        out = sum(part().tanh() for part in (parts[::-1] if swap else parts))
        return out.index_add(0, marked, self.rare(out[marked])) if len(marked) else out


def build(settings):
    model = Branching()
    if dist.is_initialized():
        model = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    return model, optimizer, KFAC(model, optimizer, **SETTINGS | settings)


def train(parts, steps):
    model, optimizer, preconditioner = parts
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in steps:
        x = torch.randn(13, 7, generator=torch.Generator().manual_seed(step)).double()
        x[-1, 0] = math.nan if step == 6 else 0.0
        own = torch.arange(13).tensor_split(ranks)[rank]
        marked = (own == (0 if step % 3 else -1)).nonzero()[:, 0]
        optimizer.zero_grad()
        (wavy(model(x[own], marked, swap=rank % 2)) * len(own) * ranks / 13).backward()
        assert preconditioner.step() == (step != 6)
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def language_run(folder, ranks):
    """Rows differ in length, and only one has a word of the last cluster."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(6, (24, 5), generator=generator)
    targets = tokens.roll(1, 1).masked_fill(torch.arange(5) > tokens[:, :1], -100)
    targets[0, 0] = 9
    shape = {"context": 5, "layers": 1, "width": 8, "heads": 2, "cutoffs": [4, 8]}
    # Rows of the position table are summed over a batch, so they depend on how it is split.
    settings = {"kfac_max_rows": 0, "kfac_skip_layers": ["positions"], "criterion": "adaptive_loss"}
    data = TensorDataset(tokens, targets)
    return fit(
        folder,
        lambda: Transformer(10, **shape).double(),
        data,
        TensorDataset(tokens[:5], targets[:5]),
        batch_size=12 // ranks,
        base_lr=0.12 / ranks,
        **settings,
    )


def check_metrics(rank, ranks):
    metric, bag = Metric("rank"), MetricBag()
    metric.update(float(rank), n=rank)
    assert_close(metric.avg.item(), sum(r * r for r in range(ranks)) / sum(range(ranks)))
    if rank:
        bag.update(f"only {rank}", rank)
        bag.update("long" * 2000, 1.0)
    assert bag.averages() == {"long" * 2000: 1.0} | {f"only {r}": r for r in range(1, ranks)}


def check_validation_scores_the_saved_model():
    for examples in (5, 1):
        summary = fit(f"scored-{examples}", val=points(examples, 1), batch_size=4, epochs=1)
        model = mlp().eval()
        load_checkpoint(model, None, None, None, f"scored-{examples}/{summary['checkpoint']}")
        inputs, labels = points(examples, 1).tensors
        assert_close(
            summary["val_loss"],
            nn.functional.cross_entropy(model(inputs), labels).item(),
            rtol=1e-5,
            atol=0,
        )


def check_resume_is_exact():
    fit("unbroken", batch_size=4, checkpoint_steps=1, keep_checkpoints=99)
    name = fit("resumed", batch_size=4, resume="unbroken/checkpoint-00000007.pt")["checkpoint"]
    assert_same(*(torch.load(f"{folder}/{name}")["model"] for folder in ("unbroken", "resumed")))


def check_join_is_refused(rank):
    for is_wrapped_first, door in itertools.product((True, False), (attach, KFACOptimizer)):
        layer = nn.Linear(3, 2)
        wrapped = DistributedDataParallel(layer)
        stepper = door(wrapped if is_wrapped_first else layer)
        with pytest.raises(ValueError, match=r"join\(\)"), wrapped.join():
            for _ in range(1 + rank):
                wavy(wrapped(torch.randn(4, 3))).backward()
                stepper.step()


def main():
    alone = [train(build(settings), range(21)) for settings in VARIANTS]
    rank, ranks = int(os.environ["RANK"]), int(os.environ.pop("WORLD_SIZE"))
    language_alone = language_run(f"alone-{rank}", 1)
    dist.init_process_group("gloo", rank=rank, world_size=ranks, timeout=timedelta(seconds=120))

    for settings, expected in zip(VARIANTS, alone):
        parts, resumed = build(settings), build(settings)
        assert _timeout_of(parts[2]._exchange._workers.handle or dist.group.WORLD).seconds == 120
        train(parts, range(12))
        if rank == 0:
            save_checkpoint(*parts, None, "own.pt")
        dist.barrier()
        load_checkpoint(*resumed, None, "own.pt")
        assert_close(train(parts, range(12, 21)), expected)
        assert_same(train(resumed, range(12, 21)), list(parts[0].parameters()))
    language = language_run("together", ranks)
    for name in ("val_loss", "val_perplexity", "val_num_target_elements", "val_num_sentences"):
        assert_close(language[name], language_alone[name])
    check_metrics(rank, ranks)
    check_validation_scores_the_saved_model()
    check_resume_is_exact()
    check_join_is_refused(rank)
    dist.destroy_process_group()
    time.sleep(0.2)  # As in `distributed.process_group`.
    print("agreed")


if __name__ == "__main__":
    main()
