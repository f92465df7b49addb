import json
import math
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import checkpoints, final_weights
from torch.testing import assert_close
from toys import bigram

from kfac_train import CriterionConfig, CriterionsFactory
from kfac_train.export import export
from kfac_train.lm import RECIPE
from kfac_train.models.heads import cutoffs_from_counts
from kfac_train.models.huggingface import rebuild
from kfac_train.models.llama import Llama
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


@pytest.mark.parametrize(
    "flags", ["--model transformer", "--tokenizer word --criterion adaptive_loss"]
)
def test_it_learns_and_samples_from_the_checkpoint_alone(flags, capsys):
    assert run(f"--max-steps 200 --optimizer sgd --log-dir run {flags}")["val_perplexity"] < 1.5
    Path("text.txt").unlink()
    layers = torch.load(checkpoints("run")[-1])["preconditioner"]["layers"]
    heads = ["head.softmax.head", "head.softmax.tail.0.1"] if "adaptive" in flags else ["head"]
    assert all(layers[name]["solved_factors"] for name in heads)
    capsys.readouterr()
    sample(["run", "--prompt", "the café", "--temperature", "0", "--tokens", "12"])
    assert capsys.readouterr().out.startswith("the café is open")


def test_the_defaults_and_the_files_are_recorded(capsys):
    Path("data/books").mkdir(parents=True)
    for name in ("notes.txt", "books/valentine.txt", "train.py"):
        Path("data", name).write_text(f"this is {name}\n" * 9)
    flags = "--data text.txt --max-steps 2 --log-dir data/run"
    run(flags, "data")
    assert "(1): data/train.py" in capsys.readouterr().err
    settings, files = (
        json.loads(Path(f"data/run/{n}.json").read_text()) for n in ("config", "data")
    )
    assert [settings[name] for name in ("model", "optimizer", "tokenizer")] == [
        "llama",
        "kfac",
        "char",
    ]
    assert files["training_files"] == ["data/books/valentine.txt", "data/notes.txt", "text.txt"]
    assert run(f"{flags} --max-steps 3", "data")["resumed_from_step"] == 2
    assert "--data changed" not in capsys.readouterr().err  # The run's own files are not data.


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
    summary = run("--model model --max-steps 60 --log-dir run", "data")
    shutil.rmtree("model")
    export(["run", "tuned"])
    tokens = AutoTokenizer.from_pretrained("tuned")("the cat sat\n", return_tensors="pt").input_ids
    loss = AutoModelForCausalLM.from_pretrained("tuned")(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(summary["val_loss"], rel=1e-4)
    assert loss < 0.7 * math.log(257)


def test_export_keeps_the_generation_config_and_leaves_nothing_on_a_full_disk(tiny_gpt2):
    shutil.copytree(tiny_gpt2, "model")
    settings = {"eos_token_id": [0, 7], "temperature": 0.6, "max_new_tokens": 9}
    Path("model/generation_config.json").write_text(json.dumps(settings))
    run("--model model --max-steps 1 --log-dir run --no-download")
    Path("empty").mkdir()
    before, limits = sorted(Path().rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        for folder in ("new", "empty"):
            with pytest.raises(UsageError, match=f"cannot write to {folder}.*too large"):
                export(["run", folder])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(Path().rglob("*")) == before
    export(["run", "empty"])
    assert settings.items() <= json.loads(Path("empty/generation_config.json").read_text()).items()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_an_emptied_file_of_a_model_is_named(name, tiny_gpt2):
    Path(shutil.copytree(tiny_gpt2, "model"), name).write_text("")
    with pytest.raises(UsageError, match=f"are empty: {name}"):
        run("--model model")


def mamba(vocab_size):
    shape = {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "state_size": 4}
    shape |= {"chunk_size": 8, "num_hidden_layers": 1, "vocab_size": vocab_size}
    return rebuild({"model_type": "mamba2", **shape})


def lora(vocab_size):
    from peft import LoraConfig, get_peft_model

    base = Llama(vocab_size, context=16, layers=1, width=8, heads=2).to_transformers()
    return get_peft_model(base, LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("flags", "again"),
    [
        ("--model llama --tokenizer word", []),
        ("--model folder", []),
        (f"--model {__name__}:mamba", []),
        (f"--model {__name__}:lora", ["--model", f"{__name__}:lora"]),
    ],
)
def test_a_model_resumes_samples_and_exports(flags, again, tiny_gpt2, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    mamba(257).save_pretrained(shutil.copytree(tiny_gpt2, "folder"))
    Path("valid.txt").write_text("the cat\n\n sat\n")
    flags += " --val-data valid.txt --log-dir run"
    run(f"{flags} --max-steps 1")
    summary = run(f"{flags} --max-steps 2")
    assert summary["resumed_from_step"] == 1
    capsys.readouterr()
    sample(["run", "--prompt", "the cat", "--tokens", "2", *again])
    assert capsys.readouterr().out.startswith("the cat")
    export(["run", "out", *again])
    tokens = AutoTokenizer.from_pretrained("out")(
        "the cat\n\n sat\n", return_tensors="pt"
    ).input_ids
    loss = AutoModelForCausalLM.from_pretrained("out")(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(summary["val_loss"], rel=1e-4)


def test_rows_and_token_files_train_and_sample(capsys):
    rows = [{"id": n, "body": f"cat {n}"} for n in range(90)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("--max-steps 1 --text-field body", "rows.jsonl")
    output, errors = capsys.readouterr()
    assert "example: 'cat 0<eos>cat " in output and errors.count("not used: 'id'") == 1

    (torch.arange(800) % 5).numpy().astype("uint16").tofile("tokens.bin")
    with pytest.raises(UsageError, match="--vocab-size"):
        run("", "tokens.bin")
    summary = run("--vocab-size 8 --val-tokens 40 --max-steps 40 --log-dir run", "tokens.bin")
    assert summary["val_num_target_elements"] == 40 and "first 40" in capsys.readouterr().out
    sample(["run", "--prompt", "1 2", "--temperature", "0", "--tokens", "3"])
    assert capsys.readouterr().out == "1 2 3 4 0\n"


@pytest.mark.parametrize(
    ("flags", "content", "words"),
    [
        ("", b"", "bad.txt is empty"),
        ("", b"fine\nfine\ncaf\xe9\n", "line 3.*--encoding"),
        ("", b"x" * 3_000_000, "line 1: over"),
        ("--tokenizer word", b"<unk> " * 90 + b"cat " * 10, "90% .*bad.txt"),
        ("--val-data text.txt", b"0123\n" * 9, "9.% .*--val-data text.txt"),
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
