import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import assert_same
from processes import checkpoints, final_weights
from torch.testing import assert_close
from toys import bigram

from kfac_train import CriterionConfig, CriterionsFactory
from kfac_train.data.examples import Request
from kfac_train.data.text import corpus, text_files
from kfac_train.export import export
from kfac_train.lm import RECIPE
from kfac_train.models.heads import cutoffs_from_counts
from kfac_train.models.transformer import Transformer
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.files import to_json
from kfac_train.sample import sample

TEXT = "the café is open\nand the cat sat on the mat\n" * 40
TINY = "--layers 1 --width 16 --heads 2 --context 16 --batch-size 8 --device cpu"


def run(flags, data="text.txt"):
    Path("text.txt").write_text(TEXT, "utf-8")
    return RECIPE.run(f"--data {data} {TINY} {flags}".split())


def tiny(cutoffs=()):
    return Transformer(12, context=6, layers=2, width=8, heads=2, cutoffs=cutoffs).double()


def criterion(name, model, **options):
    return CriterionsFactory.build_criterion(CriterionConfig(name, options), model)


@pytest.mark.parametrize("cutoffs", [(), (3, 7)])
def test_the_model_is_causal_and_its_probabilities_sum_to_one(cutoffs):
    model, tokens, targets = tiny(cutoffs), torch.randint(11, (2, 6)), torch.randint(12, (2, 6))
    changed = tokens.clone()
    changed[:, -1] = 11
    before, after = model(tokens, targets).target, model(changed, targets).target
    assert torch.equal(before[:, :-1], after[:, :-1]) and not torch.equal(before, after)
    last = torch.stack([model(tokens, torch.full((2, 6), t)).target[:, -1] for t in range(12)], 1)
    assert_close(last.exp().sum(1), torch.ones(2).double())
    assert_close(model.next_log_probs(tokens).double(), last, rtol=1e-5, atol=1e-5)


def test_adaptive_loss_by_hand_with_padding_index_1():
    model = tiny((3, 7))
    tokens, targets = torch.randint(12, (2, 4)), torch.tensor([[4, 8, 1, 1], [0, 2, 11, 1]])
    hidden, softmax = model._hidden(tokens), model.head.softmax
    head = softmax.head(hidden).softmax(-1)
    tails = [
        head[..., 3 + n, None] * tail(hidden).softmax(-1) for n, tail in enumerate(softmax.tail)
    ]
    probabilities = torch.cat([head[..., :3], *tails], -1).gather(-1, targets[..., None])[..., 0]
    expected = -probabilities.log() * (targets != 1)

    loss = criterion("adaptive_loss", model, padding_index=1)
    assert_close(loss((tokens, targets), per_token=True).loss, expected)
    term = loss((tokens, targets))
    assert_close(term.loss, expected.sum())
    assert (term.count, term.counters) == (5, {"num_target_elements": 5, "num_sentences": 2})
    assert criterion("adaptive_loss", model, sentence_avg=True)((tokens, targets)).count == 2
    assert loss((tokens, torch.ones_like(targets))).loss == 0


def test_cutoffs_follow_the_counts():
    assert cutoffs_from_counts(torch.tensor([2, 50, 1, 31, 9, 6, 1])) == [2, 4]


def test_smoothing_leaves_perplexity_alone_and_overflow_is_valid_json():
    model, tokens = bigram(5).double(), torch.randint(5, (2, 3))
    loss = criterion("token_cross_entropy", model, label_smoothing=0.2)
    term, log_probs = loss((tokens, tokens)), model(tokens).log_softmax(-1)
    wanted = torch.eye(5).double()[tokens]
    assert_close(term.loss, -(log_probs * (0.75 * wanted + 0.05)).sum())
    assert_close(term.summands["nll"][0], -(log_probs * wanted).sum())
    derived = loss.derived_metrics({"loss": 3.0, "nll": math.log(8)})
    assert derived == pytest.approx({"loss_bits": 3 / math.log(2), "nll_bits": 3, "perplexity": 8})
    huge = loss.derived_metrics({"loss": 1e3, "nll": 1e3})
    assert json.loads(to_json(huge))["perplexity"] is None


@pytest.mark.parametrize("kind", ["char", "word"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_saved_corpus_in_small_blocks_through_the_cache(monkeypatch, tmp_path, kind, encoding):
    Path("clean").write_text(TEXT, "utf-8")
    Path("saved").write_bytes(TEXT.replace("\n", "\r\n").rstrip().encode(encoding))
    expected = corpus.load_corpus(Path("clean"), kind, tmp_path)
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 40)
    monkeypatch.setattr(corpus, "CACHE_FROM_BYTES", 0)
    for _ in range(2):
        found = corpus.load_corpus(Path("saved"), kind, tmp_path / "cache")
        monkeypatch.setattr(corpus, "read_blocks", None)  # The second time, nothing is read.
        assert isinstance(found.train, np.memmap)
        assert found.tokenizer.symbols == expected.tokenizer.symbols
        assert found.tokenizer.decode([*found.train, *found.valid]) == TEXT


def test_windows_make_each_token_a_target_once():
    windows = corpus.Windows(np.arange(11), 4)
    inputs, targets = windows.load(Request(list(range(len(windows)))))
    assert targets[targets >= 0].tolist() == (inputs[targets >= 0] + 1).tolist() == [*range(1, 11)]


@pytest.mark.parametrize("flags", ["--model llama", "--tokenizer word --criterion adaptive_loss"])
def test_it_learns_and_samples_from_the_checkpoint_alone(flags, capsys):
    assert run(f"--max-steps 200 --log-dir run {flags}")["val_perplexity"] < 1.5
    Path("text.txt").unlink()
    layers = torch.load(checkpoints("run")[-1])["preconditioner"]["layers"]
    heads = ["head.softmax.head", "head.softmax.tail.0.1"] if "adaptive" in flags else ["head"]
    assert all(layers[name]["solved_factors"] for name in heads)
    capsys.readouterr()
    sample(["run", "--prompt", "the café", "--temperature", "0", "--tokens", "12"])
    assert capsys.readouterr().out.startswith("the café is open")


def test_resume_with_dropout_is_exact_and_refuses_other_text():
    flags = "--max-steps 8 --dropout 0.2 --checkpoint-steps 3"
    run(f"{flags} --log-dir whole")
    run(f"{flags} --log-dir resumed --resume {checkpoints('whole')[0]}")
    assert_same(final_weights("resumed"), final_weights("whole"))
    with pytest.raises(UsageError, match="--heads was 2"):
        run("--log-dir whole --eval-only --heads 4")
    Path("other.txt").write_text(TEXT.replace("c", "k"), "utf-8")
    with pytest.raises(UsageError, match="vocabulary"):
        run(f"{flags} --log-dir whole", "other.txt")


def test_a_hugging_face_model_is_tuned_and_exported(tiny_gpt2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    shutil.copytree(tiny_gpt2, "model")
    Path("data").mkdir()
    Path("data/train.txt").write_text(TEXT, "utf-8")
    Path("data/Valid.txt").write_text("the cat sat\n")
    summary = run("--model model --max-steps 60 --base-lr 0.3 --log-dir run", "data")
    shutil.rmtree("model")
    export(["run", "tuned"])
    tokens = AutoTokenizer.from_pretrained("tuned")("the cat sat\n", return_tensors="pt").input_ids
    loss = AutoModelForCausalLM.from_pretrained("tuned")(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(summary["val_loss"], rel=1e-4)
    assert loss < 0.7 * math.log(257)


@pytest.mark.parametrize(
    ("flags", "content", "words"),
    [
        ("", b"", "bad.txt is empty"),
        ("", b"fine\nfine\ncaf\xe9\n", "line 3.*--encoding"),
        ("", b"x" * 3_000_000, "line 1: over"),
        ("--heads 3", None, "--heads"),
        ("--model llama --heads 16", None, "must be even"),
        ("--criterion adaptive_loss --label-smoothing 0.1", None, "--label-smoothing"),
        ("--criterion adaptive_loss --cutoffs 5 999", None, "--cutoffs"),
        ("--model missing.pt", None, "--model.*missing.pt"),
        ("--model some/name", None, r"pip install.*\[hf\]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes(monkeypatch, flags, content, words):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("bad.txt").write_bytes(TEXT.encode() if content is None else content)
    with pytest.raises(UsageError, match=words):
        run(flags, "bad.txt")
