"""Tokens and losses, with TRL as the oracle."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from kfac_train import CriterionConfig, CriterionsFactory
from kfac_train.data.examples import Request
from kfac_train.data.text.pairs import read_pairs
from kfac_train.data.text.text_files import DataFile
from kfac_train.data.text.tokenizers import HuggingFaceTokenizer
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.models.llama import Llama
from kfac_train.runtime.errors import UsageError

trl = pytest.importorskip("trl")
WORDS = ["tea", "team", "yes", "no", "not", "the", "then", "café", "42", "?", "it's"]
MARKS = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>"]


def make_tokenizer(kind, start, template=None):
    import tokenizers as t
    from transformers import PreTrainedTokenizerFast

    model, trainer, splitter = {
        "bytes": (t.models.BPE(), t.trainers.BpeTrainer, t.pre_tokenizers.ByteLevel(False)),
        "sentencepiece": (
            t.models.BPE(unk_token="<unk>"),
            t.trainers.BpeTrainer,
            t.pre_tokenizers.Metaspace(prepend_scheme="first"),
        ),
        "wordpiece": (
            t.models.WordPiece(unk_token="<unk>"),
            t.trainers.WordPieceTrainer,
            t.pre_tokenizers.BertPreTokenizer(),
        ),
    }[kind]
    inner = t.Tokenizer(model)
    inner.pre_tokenizer = splitter
    alphabet = t.pre_tokenizers.ByteLevel.alphabet() + ["\n"]
    specials = ["<unk>", "<s>", "</s>", *MARKS]
    inner.train_from_iterator(
        [" ".join(WORDS * 2) + "\n\n"],
        trainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    if start:
        frame = "<s> $A </s>" if start == "framed" else "<s> $A"
        inner.post_processor = t.processors.TemplateProcessing(
            frame, special_tokens=[("<s>", 1), ("</s>", 2)]
        )
    names = {"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    names["sep_token" if start == "framed" else "eos_token"] = "</s>"
    fast = PreTrainedTokenizerFast(tokenizer_object=inner, **names)
    if template:
        fast.chat_template = (
            Path(trl.__file__).parent / f"chat_templates/{template}.jinja"
        ).read_text()
    fast.save_pretrained("tokenizer")
    return HuggingFaceTokenizer("tokenizer")


def ours(rows, tokenizer):
    Path("pairs").write_text(json.dumps(rows))
    return read_pairs([DataFile(Path("pairs"))], tokenizer, 9999)


def assert_trls_tokens(rows, tokenizer, our_rows=None):
    from datasets import Dataset

    trainer = SimpleNamespace(_tokenizer=tokenizer.inner, _is_vlm=False)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    data = Dataset.from_list(rows)
    theirs = trl.DPOTrainer._prepare_dataset(trainer, data, tokenizer.inner, settings, "rows")
    expected = [[row[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")] for row in theirs]
    assert [list(map(list, pair)) for pair in ours(our_rows or rows, tokenizer).pairs] == expected


def triples(count=25):
    """Prompts, and two answers that differ in their last word."""
    draw = random.Random(0)

    def text():
        return "".join(word + draw.choice([" ", " ", "\n", ""]) for word in draw.sample(WORDS, 2))

    return [(text(), text() + "yes", text() + "no") for _ in range(count)]


def turn(role, content, **more):
    return [{"role": role, "content": content, **more}]


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "wordpiece"])
def test_plain_text(kind, start):
    tokenizer = make_tokenizer(kind, start)
    rows = [
        {"prompt": prompt + before, "chosen": after + chosen + end, "rejected": after + rejected}
        for prompt, chosen, rejected in triples()
        for before, after, end in ((" ", "", ""), ("", " ", "</s>"), ("\n", "\n", ""))
    ]
    assert_trls_tokens(rows, tokenizer)
    dialogues = [
        {
            name: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[name]}"
            for name in ("chosen", "rejected")
        }
        for row in rows
    ]
    assert_trls_tokens(dialogues, tokenizer)


def test_a_tokenizer_that_closes_a_text_itself():
    tokenizer = make_tokenizer("wordpiece", "framed")
    (pair,) = ours([{"prompt": "tea ? ", "chosen": "yes", "rejected": "no"}], tokenizer).pairs
    assert [*pair.prompt, *pair.chosen] == tokenizer.inner("tea ? yes").input_ids
    assert tokenizer.decode(list(pair.chosen)) == "yes </s>"


@pytest.mark.parametrize("template", ["smollm2", "llama3", "gemma3", "qwen3"])
@pytest.mark.parametrize(
    ("kind", "start"), [("bytes", False), ("sentencepiece", True), ("wordpiece", True)]
)
def test_conversations(kind, start, template):
    tokenizer = make_tokenizer(kind, start, template)
    rows, flat = [], []
    for prompt, *answers in triples(8):
        answers = dict(zip(("chosen", "rejected"), answers))
        flat.append({"system": "no tea", "prompt": prompt, **answers})
        asked = turn("system", "no tea") + turn("user", prompt)
        rows.append({"prompt": asked} | {k: turn("assistant", v) for k, v in answers.items()})
    assert_trls_tokens(rows, tokenizer)
    assert_trls_tokens(rows, tokenizer, flat)
    earlier = turn("user", "tea") + turn("assistant", "no")
    whole = [
        {k: earlier + row["prompt"][1:] + row[k] for k in ("chosen", "rejected")} for row in rows
    ]
    assert_trls_tokens(whole, tokenizer)


def test_tools_are_rendered_or_refused_and_an_end_is_not_doubled():
    call = {"type": "function", "function": {"name": "brew", "arguments": {"cups": 2}}}
    tools = [{"type": "function", "function": {"name": "brew", "description": "tea"}}]
    called = turn("assistant", "", tool_calls=[call]) + turn("tool", "done")
    row = {"prompt": turn("user", "tea?"), "rejected": turn("assistant", "no")}
    row |= {"chosen": called + turn("assistant", "yes"), "tools": json.dumps(tools)}
    row["chat_template_kwargs"] = {"enable_thinking": False}
    tokenizer = make_tokenizer("bytes", False, "qwen3")
    assert_trls_tokens([row], tokenizer)
    ended = row | {"rejected": turn("assistant", "no<|im_end|>")}
    assert ours([ended], tokenizer) == ours([row], tokenizer)

    tokenizer = make_tokenizer("bytes", False, "smollm2")
    for change, words in (({}, "its tools"), ({"tools": None}, "its tool_calls")):
        with pytest.raises(UsageError, match=f"line 1.*would drop {words}"):
            ours([row | change], tokenizer)
    plain = {"system": "hush", "prompt": "tea?", "chosen": "yes", "rejected": "no"}
    tokenizer.inner.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(UsageError, match="would drop its system message"):
        ours([plain], tokenizer)
    with pytest.raises(UsageError, match="System role not supported"):
        ours([plain], make_tokenizer("bytes", True, "gemma"))


@pytest.mark.parametrize("name", ["dpo", "simpo", "cpo", "orpo"])
def test_losses(name):
    from datasets import Dataset
    from trl.experimental import cpo, orpo

    tokenizer = make_tokenizer("bytes", True)
    rows = [{"prompt": p + "?", "chosen": f" {c}", "rejected": f" {r}"} for p, c, r in triples(4)]
    policy, reference = (
        Llama(len(tokenizer), context=64, layers=1, width=8, heads=2).to_transformers()
        for _ in range(2)
    )
    trainer_class, config, settings, options = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {}, {"beta": 0.3}),
        "simpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.4},
            {"beta": 0.3, "gamma": 0.4},
        ),
        "cpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            {"cpo_alpha": 0.7},
            {"beta": 0.3, "nll_weight": 0.7, "nll_reduction": "mean"},
        ),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}, {"odds_weight": 0.3}),
    }[name]
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trainer_class(
        model=policy,
        args=config("out", beta=0.3, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer.inner,
        **({"ref_model": reference} if name == "dpo" else {}),
    )
    theirs = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(policy, theirs)
    if name == "orpo":  # TRL's likelihood term covers the prompt too, and the paper's does not.
        chosen, *_, nll = trainer.concatenated_forward(policy, theirs)
        expected = expected - nll - chosen.mean()

    model = HuggingFaceModel(
        Llama(len(tokenizer), context=64, layers=1, width=8, heads=2).to_transformers()
    )
    model.model.load_state_dict(reference.state_dict())
    criterion = CriterionsFactory.build_criterion(CriterionConfig(name, options), model)
    model.model.load_state_dict(policy.state_dict())
    with torch.no_grad():
        term = criterion(ours(rows, tokenizer).load(Request([0, 1, 2, 3])))
    assert_close(criterion.reduce(term), expected.detach())
