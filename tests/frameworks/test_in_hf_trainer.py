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
from transformers import Trainer, TrainerCallback, TrainingArguments

from kfac_train import KFACOptimizer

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


def with_the_class(keywords, **options):
    """Returns the model, the optimizer, and each step's rate as scheduled and as in use."""
    forget_accelerator()
    rates = []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            rates.append((optimizer.param_groups[0]["lr"], optimizer.optimizer.rate_in_use()))

    settings = QUIET_ON_CPU | {"max_steps": 5, "save_strategy": "no"} | options
    trainer = Trainer(
        tiny_llama(),
        TrainingArguments("out", **settings),
        data_collator=collate,
        train_dataset=examples(),
        optimizer_cls_and_kwargs=(KFACOptimizer, keywords),
        callbacks=[Watch()],
    )
    trainer.train()
    return trainer.model, trainer.optimizer.optimizer, rates


SCHEDULES = {
    "linear": {},
    "polynomial": {"lr_end": 1e-6},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_shapes_a_named_rate_and_the_automatic_one(schedule):
    options = {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": SCHEDULES[schedule]}
    _, optimizer, rates = with_the_class({"lr": 2e-5}, warmup_steps=1, **options)
    assert max(rates)[0] == pytest.approx(2e-5)
    assert all(in_use >= 0.999 * named for named, in_use in rates)
    assert "for lr=" in optimizer.report().summary()
    _, optimizer, rates = with_the_class({}, warmup_steps=1, **options)
    assert "chosen automatically" in optimizer.report().summary()
    assert rates[0][1] == 0 < rates[-1][1]


def test_the_arguments_rate_is_ignored_and_their_decay_is_used():
    expected, *_ = with_the_class({})
    assert_same_weights(with_the_class({}, learning_rate=1e-7)[0], expected)
    model, optimizer, _ = with_the_class({"weight_decay": 0.5}, weight_decay=10.0)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [10.0, 0.0]
    # No example has the token "</s>", so only the decay moves its embedding.
    unused = [one.model.embed_tokens.weight[1] for one in (model, expected, tiny_llama())]
    assert unused[0].norm() < unused[1].norm() and torch.equal(unused[1], unused[2])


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
