import csv
import io
import json
import math
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from oracles import assert_same
from processes import checkpoints, final_weights, torchrun
from torch import nn
from toys import bigram

from kfac_train import CriterionConfig, CriterionsFactory, lm
from kfac_train.data.examples import Request
from kfac_train.data.text.pairs import Pair, Pairs, read_pairs
from kfac_train.data.text.tokenizers import Tokenizer
from kfac_train.preference import RECIPE
from kfac_train.runtime.errors import UsageError

ROWS = [
    {"prompt": f'Café, "no. {n}";\nwell?', "chosen": "yes, please", "rejected": "no"}
    for n in range(20)
]
TOKENIZER = Tokenizer("char", ["<unk>", *map(chr, range(256))])
PAIRS = [Pair([1, 2], [3, 4, 0], [2]), Pair([4], [1], [0, 3])]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(separator):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([["Prompt", "CHOSEN ", "rejected"], *(row.values() for row in ROWS)])
    return text.getvalue()


def read(content, name="pairs", context=99):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_pairs(Path(name), TOKENIZER, context)


def log_prob(model, prompt, answer):
    table = model(torch.arange(5)).tolist()
    steps = zip([prompt[-1], *answer], answer)
    return sum(table[a][b] - math.log(sum(map(math.exp, table[a]))) for a, b in steps)


def softplus(x):
    return math.log(1 + math.exp(x))


@pytest.mark.parametrize("name", ["dpo", "simpo", "cpo", "orpo"])
def test_each_loss_against_its_papers_formula(name):
    options = {"simpo": {"beta": 1.5, "gamma": 0.4}, "orpo": {"odds_weight": 0.3}}
    model = bigram(5).double()
    criterion = CriterionsFactory.build_criterion(
        CriterionConfig(name, options.get(name, {"beta": 0.3})), model
    )
    reference = [[log_prob(model, p.prompt, answer) for answer in p[1:]] for p in PAIRS]
    nn.init.normal_(model[1].weight)
    expected = 0
    for pair, (ref_won, ref_lost) in zip(PAIRS, reference):
        won, lost = (log_prob(model, pair.prompt, answer) for answer in pair[1:])
        mean_won, mean_lost = won / len(pair.chosen), lost / len(pair.rejected)
        odds = [math.exp(mean) / (1 - math.exp(mean)) for mean in (mean_won, mean_lost)]
        expected += {
            "dpo": softplus(-0.3 * (won - ref_won - lost + ref_lost)),
            "simpo": softplus(0.4 - 1.5 * (mean_won - mean_lost)),
            "cpo": softplus(-0.3 * (won - lost)) - won,
            "orpo": 0.3 * softplus(-math.log(odds[0] / odds[1])) - mean_won,
        }[name]
    term = criterion(Pairs(PAIRS).load(Request([0, 1])))
    assert (term.loss.item(), term.count) == (pytest.approx(expected, rel=1e-12), 2)
    assert (term.summands["chosen_lengths"], term.summands["rejected_lengths"]) == (4, 3)
    chosen = sum(log_prob(model, pair.prompt, pair.chosen) for pair in PAIRS)
    assert term.summands["chosen_logps"].item() == pytest.approx(chosen)


def test_minus_infinity_at_masked_positions_in_bfloat16():
    tokens, targets = Pairs(PAIRS).load(Request([0, 1]))
    logits = torch.randn(*tokens.shape, 5).masked_fill((targets < 0)[..., None], -math.inf)
    model = nn.Embedding.from_pretrained(logits.flatten(0, 1).bfloat16(), freeze=False)
    places = torch.arange(tokens.numel()).view(tokens.shape)
    loss = CriterionsFactory.build_criterion("orpo", model)((places, targets)).loss
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite() and model.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    "content",
    [
        as_jsonl(ROWS).replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        as_jsonl(
            {"Instruction": r["prompt"], "input": "", **dict(list(r.items())[1:])} for r in ROWS
        ),
        as_csv(","),
        "Our pairs;;\n\n" + as_csv(";") + ";;\n",
        as_csv("\t").encode("utf-16"),
    ],
    ids=range(6),
)
def test_files_as_people_save_them(content):
    assert read(content) == read(as_jsonl(ROWS))


def test_parquet_and_chat_messages():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "pairs.parquet")
    assert read_pairs(Path("pairs.parquet"), TOKENIZER, 99) == read(as_jsonl(ROWS))
    question = [{"role": "user", "content": "Tea?"}]
    yes, no = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
    forms = [
        {"prompt": question, "chosen": yes, "rejected": no},
        {"prompt": question, "chosen": "yes", "rejected": "no"},
        {"prompt": "Tea?", "chosen": question + yes, "rejected": question + no},
        {"chosen": question + yes, "rejected": question + no},
    ]
    for pair in read(as_jsonl(forms)):
        assert list(map(TOKENIZER.decode, pair)) == ["User: Tea?\nAssistant:\n", "yes", "no"]


GOOD = as_jsonl(ROWS[:2])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD + '{"prompt": "a", \n' + GOOD, "line 3.*not valid JSON"),
        (GOOD + '\n{"prompt": "a", "chosen": "b"}', "line 4.*'rejected'"),
        (GOOD + '{"prompt": "a", "chosen": [1], "rejected": "c"}', "line 3.*'chosen'"),
        (GOOD + '{"a":' * 100_000, "line 3.*nested"),
        (GOOD + '{"a":' * 40 + "1" + "}" * 40, "line 3.*nested"),
        (GOOD + json.dumps({"prompt": "a " * 600_000}), "line 3.*characters"),
        (json.dumps(ROWS[:2], indent=1)[:-2], "line 11.*cut short"),
        ('prompt,chosen,rejected\n"a\nb",c,d\ne,f\n', "line 4.*2 cells"),
        ('prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2.*CSV"),
        ("question,good,bad\na,b,c\n", "header"),
        ("[]", "no usable pair"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_refused_by_its_line(content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


def test_unusable_pairs_are_skipped_and_reported_by_line(capsys):
    changes = [{}, {"chosen": " "}, {"prompt": "long " * 20}, {"chosen": "no"}]
    assert len(read(as_jsonl(ROWS[0] | change for change in changes), context=40)) == 1
    lines = capsys.readouterr().err.splitlines()
    for line, words in zip(
        lines, ("empty: line 2", "--context 40: line 3", "context: line 4"), strict=True
    ):
        assert "1 pair skipped" in line and words in line


def test_dpo_learns_and_resumes_with_its_first_reference(tiny_gpt2):
    Path("pairs.jsonl").write_text(as_jsonl(ROWS), "utf-8")
    flags = f"--data pairs.jsonl --model {tiny_gpt2} --max-steps 6 --checkpoint-steps 3".split()
    whole = RECIPE.run([*flags, "--log-dir", "whole"])
    assert (whole["val_preference_accuracy"], whole["val_examples"]) == (1, 2)
    assert (whole["val_chosen_lengths"], whole["val_rejected_lengths"]) == (12, 3)
    resumed = RECIPE.run([*flags, "--log-dir", "resumed", "--resume", str(checkpoints("whole")[0])])
    assert_same(final_weights("resumed"), final_weights("whole"))
    assert resumed["val_margin"] == whole["val_margin"] > 0


def test_an_lm_checkpoint_is_tuned_under_torchrun():
    Path("pairs.jsonl").write_text(as_jsonl(ROWS[:9]), "utf-8")
    Path("text").write_text(as_jsonl(ROWS), "utf-8")
    shape = "--layers 1 --width 8 --criterion adaptive_loss"
    lm.RECIPE.run(f"--data text --max-steps 2 {shape} --log-dir lm".split())
    flags = "--data pairs.jsonl --model lm --max-steps 4 --batch-size 2 --device cpu --log-dir run"
    torchrun(2, "-m", "kfac_train.preference", *flags.split())
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["val_examples"], summary["val_preference_accuracy"]) == (1, 1)
