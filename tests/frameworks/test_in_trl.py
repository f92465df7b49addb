"""KFACOptimizer in TRL's trainers, whose fused loss never calls the head."""

import functools

import pytest
import torch
from datasets import Dataset
from framework_runs import (
    BATCH_SIZE,
    MAX_NORM,
    QUIET_ON_CPU,
    RESUME_AT,
    STEPS,
    WORDS,
    assert_rows,
    assert_same_weights,
    batches,
    chunks,
    collate,
    examples,
    forget_accelerator,
    mean_of_tokens,
    optimizer_and_schedule,
    plain_loop,
    sequences,
    tiny_llama,
    tiny_tokenizer,
    with_adapters,
)
from peft import LoraConfig
from torch.nn import functional as F
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from kfac_train import KFACOptimizer

ACCUMULATION = 2
BETA = 0.3
PROMPT_LENGTH = 3
RESUME = f"out/checkpoint-{RESUME_AT}"
# The plain loops round their losses otherwise than TRL does. Weights move by about 0.02.
ROUNDING = 1e-4


def train(classes, model, rows, options, resume=None, without_rows=(), **arguments):
    forget_accelerator()
    trainer_class, config_class = classes
    optimizer, schedule = optimizer_and_schedule(model)
    config = config_class(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATION,
        train_sampling_strategy="sequential",
        max_grad_norm=MAX_NORM,
        save_steps=RESUME_AT,
        **QUIET_ON_CPU | {"bf16": False} | options,
    )
    trainer = trainer_class(
        model=model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
        optimizers=(optimizer, schedule),
        **arguments,
    )
    trainer.train(resume_from_checkpoint=resume)
    assert_rows(optimizer, without_rows)
    return model


def sft(model, resume=None, without_rows=(), **options):
    rows = examples(ACCUMULATION)
    return train((SFTTrainer, SFTConfig), model, rows, options, resume, without_rows)


@pytest.mark.parametrize(("tied", "without_rows"), [(True, []), (False, ["lm_head"])])
def test_sft_gives_a_tied_head_the_embeddings_rows(tied, without_rows):
    expected = tiny_llama(tied)
    add_fused_lm_head(expected)
    plain_loop(
        expected, batches(ACCUMULATION), functools.partial(mean_of_tokens, fused_lm_head=True)
    )
    unbroken = sft(tiny_llama(tied), without_rows=without_rows)
    assert_same_weights(unbroken, expected, ROUNDING)
    assert_same_weights(sft(tiny_llama(tied, seed=1), RESUME, without_rows), unbroken)


@pytest.mark.parametrize("kind", ["untied", "tied", "adapters"])
def test_the_fused_loss_gets_about_the_plain_loops_automatic_rate(kind):
    def rate(**options):
        model = tiny_llama(tied=kind == "tied")
        add_fused_lm_head(model)
        model = with_adapters(model) if kind == "adapters" else model
        optimizer = KFACOptimizer(model, total_steps=3000)
        for batch in batches()[:5]:
            optimizer.zero_grad()
            model(**batch, **options).loss.backward()
            optimizer.step()
        return optimizer.rate_in_use()

    assert rate(fused_lm_head=True) == pytest.approx(rate(), rel=0.25)


def test_sft_with_adapters():
    expected = plain_loop(with_adapters(tiny_llama()), batches(ACCUMULATION), mean_of_tokens)
    unbroken = sft(with_adapters(tiny_llama()))
    assert_same_weights(unbroken, expected, ROUNDING)
    assert_same_weights(sft(with_adapters(tiny_llama()), RESUME), unbroken)


def test_sft_with_adapters_resumes_under_autocast():
    unbroken = sft(with_adapters(tiny_llama()), bf16=True)
    assert_same_weights(sft(with_adapters(tiny_llama()), RESUME, bf16=True), unbroken)


def pairs():
    """Two sequences that share their prompt."""
    count = STEPS * BATCH_SIZE * ACCUMULATION
    return [
        (chosen + [1], chosen[:PROMPT_LENGTH] + rejected[PROMPT_LENGTH:] + [1])
        for chosen, rejected in zip(sequences(count), sequences(count, seed=1))
    ]


def pair_batches():
    return [
        collate([{"input_ids": pair[side]} for side in (0, 1) for pair in some])
        for some in chunks(pairs(), BATCH_SIZE)
    ]


def dpo(model, resume=None, **arguments):
    def text(ids):
        return "".join(f" {WORDS[number]}" for number in ids)

    rows = [
        {
            "prompt": text(chosen[:PROMPT_LENGTH]),
            "chosen": text(chosen[PROMPT_LENGTH:]),
            "rejected": text(rejected[PROMPT_LENGTH:]),
        }
        for chosen, rejected in pairs()
    ]
    return train((DPOTrainer, DPOConfig), model, rows, {"beta": BETA}, resume, **arguments)


def margins(model, batch):
    """The log-probability of each chosen answer, less that of the rejected one."""
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, PROMPT_LENGTH - 1 : -1]
    losses = F.cross_entropy(logits.mT, batch["labels"][:, PROMPT_LENGTH:], reduction="none")
    chosen, rejected = losses.sum(1).chunk(2)
    return rejected - chosen


def test_dpo_with_adapters_matches_a_reference_pass_with_adapters_off():
    def loss_of(model, batch, step_batches):
        policy = margins(model, batch)
        with torch.no_grad(), model.disable_adapter():
            reference = margins(model, batch)
        return -F.logsigmoid(BETA * (policy - reference)).mean() / len(step_batches)

    expected = plain_loop(with_adapters(tiny_llama()), pair_batches(), loss_of)
    unbroken = dpo(with_adapters(tiny_llama()))
    assert_same_weights(unbroken, expected, ROUNDING)
    assert_same_weights(dpo(with_adapters(tiny_llama()), RESUME), unbroken)


def test_dpo_of_a_whole_model_with_a_tied_head_resumes():
    unbroken = dpo(tiny_llama(tied=True), ref_model=tiny_llama(tied=True))
    resumed = dpo(tiny_llama(tied=True, seed=1), RESUME, ref_model=tiny_llama(tied=True))
    assert_same_weights(resumed, unbroken)


def test_dpo_takes_the_class_as_an_attribute():
    forget_accelerator()
    trainer = DPOTrainer(
        model=tiny_llama(),
        args=DPOConfig("out", max_steps=2, bf16=False, save_strategy="no", **QUIET_ON_CPU),
        train_dataset=Dataset.from_list([{"prompt": "a b", "chosen": " c", "rejected": " d"}] * 8),
        processing_class=tiny_tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.optimizer_cls_and_kwargs = (KFACOptimizer, {})
    trainer.train()
    assert_rows(trainer.optimizer.optimizer)
