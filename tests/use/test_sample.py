import json
from pathlib import Path

import pytest
from using import SHARDED, STORED, train_text

from kfac_train.models.huggingface import rebuild
from kfac_train.recipes.sample import sample

RUN = str(STORED / "lm/finished")


def test_chat_prints_the_answer_and_stops_at_its_end(capsys):
    rows = [{"text": f"User: {n}\nAssistant:\nyes"} for n in range(60)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train_text("--optimizer adamw --lr 0.02 --max-steps 80 --log-dir run", "chats.jsonl")
    capsys.readouterr()
    sample(["run", "--chat", "--prompt", "12", "--temperature", "0"])
    assert capsys.readouterr().out == "yes\n"


def test_the_seed_fixes_the_text_and_a_tiny_temperature_is_greedy(capsys):
    def text(*flags):
        sample([RUN, "--tokens", "30", *flags])
        return capsys.readouterr().out

    assert text("--seed", "1") == text("--seed", "1") != text("--seed", "2")
    assert text("--temperature", "1e-60") == text("--temperature", "0")


def stock(vocab_size):
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": None, "eos_token_id": None}
    return rebuild({"model_type": "gpt2", "vocab_size": vocab_size, **shape})


def test_a_sharded_stock_model_needs_no_factory(capsys):
    train_text(f"--model {__name__}:stock {SHARDED} --log-dir run")
    capsys.readouterr()
    sample(["run", "--prompt", "the cat", "--tokens", "2"])
    assert capsys.readouterr().out.startswith("the cat")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([str(STORED / "cifar/finished")], "kfac_train.predict"),
        ([RUN, "--tokens", "0"], "--tokens"),
        ([RUN, "--temperature", "nan"], "--temperature"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(ValueError, match=words):
        sample(arguments)
