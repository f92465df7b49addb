"""The files and the Python names that the manual's examples may assume, all tiny."""

import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from processes import ROOT
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import points

from kfac_train import KFACOptimizer

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "tea", "yes", "no", "please"]


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def make_files(folder):
    draw, pixels = random.Random(0), np.random.default_rng(0)

    def text(count):
        return " ".join(draw.choices(WORDS, k=count))

    shutil.copy(ROOT / "README.md", folder)
    for name in ("book.txt", "corpus/train.txt", "corpus/valid.txt"):
        _write(folder / name, text(1500))
    pairs = [{"prompt": text(5), "chosen": text(3), "rejected": text(4)} for _ in range(40)]
    _write(folder / "pairs.jsonl", "\n".join(map(json.dumps, pairs)))

    splits = itertools.product(("train", "val"), ("cat", "dog"), range(4))
    photos = [f"photos/{split}/{name}/{number}.jpg" for split, name, number in splits]
    for name in [*photos, "new/cat.jpg", "more-photos/dog.jpg"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.integers(256, size=(20, 28, 3), dtype=np.uint8)).save(folder / name)
    # In CIFAR's binary format, each image is a label byte and then 3 x 32 x 32 pixels.
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = pixels.integers(10, size=(8, 3073), dtype=np.uint8)
        _write(folder / f"data/cifar-10-batches-bin/{name}.bin", records.tobytes())
    _make_pretrained(folder)


def _make_pretrained(folder):
    """`from_pretrained` takes a folder before a repository of the same name."""
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>"
    )
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": 1}
    models = {
        "distilbert/distilgpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)),
        "sentence-transformers/all-MiniLM-L6-v2": transformers.BertModel(
            transformers.BertConfig(intermediate_size=16, **shape)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def assumed_names():
    def make_net():
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))

    model, train, held_out = make_net(), points(), points(16, seed=1)
    loader = DataLoader(train, batch_size=16)
    inputs, targets = batch = next(iter(loader))
    names = {
        "__name__": "__main__",
        "torch": torch,
        "nn": nn,
        "F": F,
        "itertools": itertools,
        "Net": make_net,
        "model": model,
        "optimizer": KFACOptimizer(model),
        "train_dataset": train,
        "val_dataset": held_out,
        "loader": loader,
        "batches": lambda: itertools.cycle(loader),
        "batch": batch,
        "inputs": inputs,
        "targets": targets,
        "steps": 4,
        "epochs": 1,
        "loss_fn": F.cross_entropy,
        "loss_of": lambda batch: F.cross_entropy(names["model"](batch[0]), batch[1]),
        "held_out_loss": lambda model: F.cross_entropy(
            model(held_out.tensors[0]), held_out.tensors[1]
        ).item(),
    }
    return names


def copy_here(folder):
    shutil.copytree(folder, Path.cwd(), dirs_exist_ok=True)
