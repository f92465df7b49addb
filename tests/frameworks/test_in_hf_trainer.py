"""KFACOptimizer in Hugging Face's Trainer."""

import pytest
import torch
from framework_runs import (
    BATCH_SIZE,
    MAX_NORM,
    QUIET_ON_CPU,
    RESUME_AT,
    STEPS,
    assert_rows,
    assert_same_weights,
    batches,
    collate,
    examples,
    forget_accelerator,
    mean_of_tokens,
    optimizer_and_schedule,
    plain_loop,
    tiny_llama,
)
from transformers import Trainer, TrainingArguments

RESUME = f"out/checkpoint-{RESUME_AT}"


def train(model, accumulation=1, dtype=None, resume=None, **options):
    forget_accelerator()
    optimizer, schedule = optimizer_and_schedule(model)
    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        max_grad_norm=MAX_NORM,
        save_steps=RESUME_AT,
        **QUIET_ON_CPU | options,
    )
    trainer = Trainer(
        model.to(dtype),
        arguments,
        data_collator=collate,
        train_dataset=examples(accumulation),
        eval_dataset=examples()[:4],
        optimizers=(optimizer, schedule),
    )
    trainer.train(resume_from_checkpoint=resume)
    assert model.is_activation_checkpointing == ("activation_checkpointing" in options)
    assert_rows(optimizer)
    return model


def checkpointing(reentrant):
    options = {"use_reentrant": reentrant}
    return {"activation_checkpointing": True, "activation_checkpointing_kwargs": options}


CASES = {
    "accumulation": {"accumulation": 3},
    "reentrant checkpointing, tied head": {"accumulation": 2, **checkpointing(True)},
    "checkpointing, tied head": {"accumulation": 2, **checkpointing(False)},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
    "autocast": {"accumulation": 2, "bf16": True},
    "cast to bfloat16 after the optimizer is made": {"dtype": torch.bfloat16},
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_a_plain_loops_weights_and_resumes_to_them(case):
    options, tied = CASES[case], "tied head" in case
    expected = plain_loop(
        tiny_llama(tied).to(options.get("dtype")),
        batches(options.get("accumulation", 1)),
        mean_of_tokens,
        autocast=torch.bfloat16 if options.get("bf16") else None,
    )
    assert_same_weights(train(tiny_llama(tied), **options), expected)
    assert_same_weights(train(tiny_llama(tied, seed=1), resume=RESUME, **options), expected)


def test_the_state_follows_a_model_that_is_moved_after_the_optimizer_is_made():
    """The meta device stands for a card. A move to it keeps the parameters only if they swap."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.LayerNorm(4))
    optimizer, _ = optimizer_and_schedule(model)
    optimizer.load_state_dict(optimizer.state_dict())  # As accelerate's `prepare` does.
    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to("meta")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)
    model(torch.ones(3, 4, device="meta")).sum().backward()
    optimizer.step()
    values = [value for state in optimizer.state.values() for value in state.values()]
    assert {value.device.type for value in values if torch.is_tensor(value)} == {"meta"}
    assert_rows(optimizer)
