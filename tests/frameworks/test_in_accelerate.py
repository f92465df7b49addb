"""KFACOptimizer under accelerate's `prepare`."""

import pytest
import torch
from accelerate import Accelerator
from framework_runs import (
    BATCH_SIZE,
    MAX_NORM,
    RESUME_AT,
    assert_rows,
    assert_same_weights,
    batches,
    collate,
    examples,
    forget_accelerator,
    mean_of_batches,
    optimizer_and_schedule,
    plain_loop,
    tiny_llama,
)
from torch.utils.data import DataLoader


def train(model, accumulation, precision, resume=False):
    forget_accelerator()
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, mixed_precision=precision
    )
    loader = DataLoader(examples(accumulation), BATCH_SIZE, collate_fn=collate)
    model, optimizer, schedule, loader = accelerator.prepare(
        model, *optimizer_and_schedule(model), loader
    )
    if resume:
        accelerator.load_state("out")
        loader = accelerator.skip_first_batches(loader, RESUME_AT * accumulation)
    for number, batch in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if number == RESUME_AT * accumulation:
            accelerator.save_state("out")
    assert_rows(optimizer.optimizer)
    return model


@pytest.mark.parametrize(("accumulation", "precision"), [(3, "no"), (2, "bf16")])
def test_it_gives_a_plain_loops_weights_and_resumes_to_them(accumulation, precision):
    autocast = torch.bfloat16 if precision == "bf16" else None
    expected = plain_loop(tiny_llama(), batches(accumulation), mean_of_batches, autocast)
    assert_same_weights(train(tiny_llama(), accumulation, precision), expected)
    assert_same_weights(train(tiny_llama(seed=1), accumulation, precision, resume=True), expected)
