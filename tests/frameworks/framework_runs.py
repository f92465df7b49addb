"""A tiny language model, its data, and the plain loop that each framework is held to."""

import os
from unittest import mock

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from kfac_train import KFACOptimizer

with mock.patch.dict(os.environ):  # Importing them sets variables.
    import lightning  # noqa: F401
    import tokenizers
    import transformers
    from accelerate.state import AcceleratorState, GradientState
    from peft import LoraConfig, get_peft_model
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

WORDS = ["<pad>", "</s>", *"abcdefghijklmnopqrstuv"]
# Refreshes fall on steps 0, 1, 2, 4, 8 and 10, so a resume needs both old factors and new rows.
STEPS, RESUME_AT = 11, 6
BATCH_SIZE = 2
MAX_NORM = 0.5
# Fewer rows than a batch has, so that a resume must also draw the same sample.
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "max_rows": 8}
QUIET_ON_CPU = {
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def forget_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def tiny_llama(tied=False, seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        use_cache=False,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def with_adapters(model):
    return get_peft_model(
        model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def tiny_tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>"
    )


def sequences(count, seed=0):
    """Of 5 to 9 tokens, so that batches have padding."""
    draw = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, 10, (count,), generator=draw).tolist()
    return [torch.randint(2, len(WORDS), (length,), generator=draw).tolist() for length in lengths]


def examples(accumulation=1):
    return [{"input_ids": ids} for ids in sequences(STEPS * BATCH_SIZE * accumulation)]


def collate(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def batches(accumulation=1):
    return [collate(rows) for rows in chunks(examples(accumulation), BATCH_SIZE)]


def optimizer_and_schedule(model):
    """The rate starts at zero, as it does under Hugging Face's warm-up."""
    optimizer = KFACOptimizer(model, **SETTINGS)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS + 2)


def mean_of_batches(model, batch, step_batches):
    return model(**batch).loss / len(step_batches)


def mean_of_tokens(model, batch, step_batches, **options):
    tokens = sum((each["labels"][:, 1:] != -100).sum() for each in step_batches)
    return model(**batch, num_items_in_batch=tokens, **options).loss


def plain_loop(model, data, loss_of, autocast=None, scaler=None):
    """The model after `STEPS` steps, each on an equal share of the batches."""
    optimizer, schedule = optimizer_and_schedule(model)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    start = weights(model)
    for step_batches in chunks(data, len(data) // STEPS):
        for batch in step_batches:
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = loss_of(model, batch, step_batches)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    moved = {name: (weight - start[name]).abs().max() for name, weight in weights(model).items()}
    assert all(distance > 0.005 for name, distance in moved.items() if "norm" not in name)
    return model


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same_weights(model, expected, tolerance=0.0):
    assert_close(weights(model), weights(expected), rtol=0, atol=tolerance)


def assert_rows(optimizer, without=()):
    """Every trainable matrix is covered, and all but those named have factors from their rows."""
    trained = [row for row in optimizer.report().layers if row.treatment != "frozen"]
    matrices = [row for row in trained if "Norm" not in row.class_name]
    assert matrices and all(row.preconditioned for row in matrices)
    assert [row.name for row in matrices if not row.has_rows] == list(without)
