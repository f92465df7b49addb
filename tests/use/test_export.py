import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT, python
from torch.testing import assert_close
from using import (
    QUICK,
    SHARDED,
    STORED,
    documented,
    noise,
    save,
    train_digits,
    train_photos,
    train_text,
)

from kfac_train import preference
from kfac_train.data.text.tokenizers import HuggingFaceTokenizer, Tokenizer
from kfac_train.models.language import next_log_probs
from kfac_train.models.transformer import Transformer
from kfac_train.recipes.export import export
from kfac_train.recipes.exports import own_models, tokenizer
from kfac_train.recipes.language_state import open_language_model
from kfac_train.recipes.predict import predict_images
from kfac_train.recipes.sample import sample
from kfac_train.runtime.console import printable


def language_runs():
    """Each export's name, its run, and its factory."""
    shutil.copytree(STORED / "gpt2-tiny", "gpt2")
    (torch.arange(200) % 5).numpy().astype("uint16").tofile("tokens.bin")
    train_text("--log-dir default")
    train_text(f"--model llama --tokenizer word --criterion adaptive_loss {SHARDED} --log-dir word")
    train_text("--model llama --tokenizer gpt2 --log-dir bpe")
    train_text("--vocab-size 8 --log-dir numbers", "tokens.bin")
    train_text("--model using:bigram --log-dir factory")
    pairs = ["--data", str(STORED / "pairs.jsonl"), "--val-share", "0.3"]
    preference.RECIPE.run([*pairs, *f"--model bpe {QUICK} --log-dir tuned".split()])
    preference.RECIPE.run([*pairs, *f"{QUICK} --log-dir pairs".split()])
    runs = {f"{name}-model": (name, None) for name in ("word", "bpe", "numbers", "tuned", "pairs")}
    runs |= {name: (str(STORED / name / "finished"), None) for name in ("lm", "lm-adaptive", "dpo")}
    runs["released"] = (str(ROOT / "tests/fixtures/format-2/recipes/lm-kfac/stopped"), None)
    return runs | {"text-model": ("default", None), "own": ("factory", "using:bigram")}


def image_runs():
    train_digits(f"{SHARDED} --log-dir digits")
    train_photos("--model using:from_timm --log-dir timm", classes=("café", "tea"))
    train_photos("--model using:Viewing --log-dir viewing", classes=("café", "tea"))
    return {
        "viewing-model": ("viewing", "using:Viewing"),
        "digit-model": ("digits", None),
        "timm-model": ("timm", "using:from_timm"),
        "stored": (str(STORED / "imagenet/finished"), "released_models:small_cnn"),
    }


def test_exports_give_the_same_outputs_where_this_package_cannot_be_imported(capsys):
    texts, images = language_runs(), image_runs()
    calls = {}
    for name, (run, factory) in (texts | images).items():
        capsys.readouterr()
        export([run, name, *(["--model", factory] if factory else [])])
        calls[name] = capsys.readouterr().out
    language = {
        name: ("1 2 7 0", "1 2", False)
        if name == "numbers-model"
        else ("a cat\n\n€", "the", "trust_remote_code" in calls[name])
        for name in texts
    }
    code = documented("photo-model")
    jobs = {"images": {name: code.replace("photo-model", name) for name in images}}
    torch.save(jobs | {"language": language, "example": documented("text-model")}, "jobs.pt")
    photo = save(noise(), "new/cat.jpg")
    python("-I", ROOT / "tests/use/open_exports.py", HF_HOME="hf", HF_HUB_OFFLINE="1")
    results = torch.load("results.pt")

    for name, (run, factory) in images.items():
        [expected] = predict_images(run, photo, model=factory)
        assert results[name] == pytest.approx(expected.probabilities, abs=1e-5)
        with zipfile.ZipFile(f"{name}/model.pt2") as archive:
            assert not any(bytes(ROOT) in archive.read(part) for part in archive.namelist())
    for name, (run, factory) in texts.items():
        saved, found = open_language_model(Path(run), factory), results[name]
        text, prompt, trusted = language[name]
        assert trusted == (name in ("word-model", "lm-adaptive"))
        tokens = torch.tensor([saved.tokenizer.encode_start(text)])
        assert torch.equal(found["tokens"], tokens), name
        for end in range(tokens.shape[1]):
            expected = next_log_probs(saved.model.eval(), tokens[:, : end + 1])
            assert_close(found["log_probs"][:, end], expected, atol=1e-4, rtol=1e-4)
        if not factory:
            sample([run, "--prompt", prompt, "--tokens", str(found["count"]), "--temperature", "0"])
            assert capsys.readouterr().out == printable(found["generated"]) + "\n", name


@pytest.mark.parametrize("cutoffs", [(), (3, 7)])
def test_gpt2_is_our_transformer_for_any_weights(cutoffs):
    ours = Transformer(12, context=6, layers=2, width=8, heads=2, cutoffs=cutoffs).eval()
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    if cutoffs:
        ours.head.order_by(torch.randperm(12))
    tokens = torch.randint(12, (3, 6))
    logits = own_models.for_transformers(ours).eval()(tokens).logits[:, -1]
    assert_close(logits.log_softmax(-1), ours.next_log_probs(tokens), atol=1e-4, rtol=1e-4)


PIECES = ["a", "é", "😀", ".", " ", "\n", "\r", "\t", "\x1c", "\x85", "\xa0", "<eos>", "<unk>", "?"]


@pytest.mark.parametrize("kind", ["char", "word"])
def test_an_exported_tokenizer_reads_and_writes_as_ours(kind):
    from transformers import AutoTokenizer

    known = ["a", "é", "😀", ".", "<eos>", *((" ", "\n", "<") if kind == "char" else ("a<eos>",))]
    ours = Tokenizer.from_counts(kind, dict.fromkeys(known, 1))
    tokenizer.for_transformers(ours).save_pretrained("saved")
    theirs = AutoTokenizer.from_pretrained("saved")

    @given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
    def check(text):
        tokens = ours.encode(text)
        assert theirs(text).input_ids == tokens
        assert theirs.decode(tokens) == ours.decode(tokens)

    check()


def test_a_tokenizer_gives_the_model_only_what_training_gave_it():
    from transformers import AutoTokenizer, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "1"]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("bert")
    tokenizer.for_transformers(HuggingFaceTokenizer("bert")).save_pretrained("saved")
    assert "token_type_ids" in AutoTokenizer.from_pretrained("bert")("a")
    assert "token_type_ids" not in AutoTokenizer.from_pretrained("saved")("a")


def test_generation_stops_at_the_end_of_a_document():
    rows = (json.dumps({"text": f"cat {n}"}) for n in range(90))
    Path("rows.jsonl").write_text("\n".join(rows))
    train_text("--log-dir run", "rows.jsonl")
    export(["run", "out"])
    generation = json.loads(Path("out/generation_config.json").read_text())
    assert generation["eos_token_id"] == open_language_model(Path("run")).tokenizer.end_token


def test_a_model_that_cannot_be_traced_is_refused_and_leaves_nothing():
    train_photos("--model using:Branching --log-dir run")
    with pytest.raises(ValueError, match="cannot trace"):
        export(["run", "out", "--model", "using:Branching"])
    assert not Path("out").exists()
    with pytest.raises(ValueError, match="already holds"):
        export(["run", "val"])
