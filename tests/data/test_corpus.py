import gzip
import json
import os
import random
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import finish, start

from kfac_train.data import digests
from kfac_train.data.examples import Request
from kfac_train.data.text import corpus, overlap, text_files, token_cache
from kfac_train.data.text.corpus import Windows, load_corpus
from kfac_train.data.text.tokenizers import TokenNumbers
from kfac_train.runtime.errors import UsageError

TEXT = "the café is open\nand the cat sat on the mat\n" * 40
DOCUMENTS = [f"café {n}\nis open" for n in range(200)]


def load(data, tokenizer="char", **settings):
    return load_corpus(Path(data), tokenizer, Path("cache"), **settings)


def texts(found):
    return [found.tokenizer.decode(part[:].tolist()) for part in (found.train, found.valid)]


def as_jsonl(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(corpus, "CACHE_FROM_BYTES", 0)


@given(
    st.text("ab é\n", max_size=60),
    st.sampled_from(["utf-8-sig", "utf-16", "utf-16-be"]),
    st.integers(8, 40),
)
@pytest.mark.parametrize("kind", ["char", "word"])
def test_text_gives_the_same_tokens_however_it_is_saved_and_cut(kind, text, encoding, block):
    text = "a b\n" * 5 + text.replace("b", "b ").replace("aa", "a\n")
    Path("clean").write_text(text, "utf-8")
    Path("saved").write_bytes(
        gzip.compress((text + " \n" * 30).replace("\n", "\r\n").encode(encoding))
    )
    expected = load("clean", kind)
    with mock.patch.object(text_files, "BLOCK_CHARACTERS", block):
        assert texts(load("saved", kind)) == texts(expected)
    assert len(expected.valid) == max(2, round(0.1 * (len(expected.train) + len(expected.valid))))


def test_a_large_corpus_is_tokenised_once_into_two_bytes_a_token(as_if_large, monkeypatch, capsys):
    Path("text").write_text(TEXT, "utf-8")
    assert "".join(texts(load("text"))) == TEXT and "Tokenising: 100%" in capsys.readouterr().err
    (cached,) = Path("cache").glob("*/train")
    assert cached.stat().st_size == 2 * len(TEXT)
    with mock.patch.object(token_cache, "map_on_all_cores", None):
        assert "".join(texts(load("text"))) == TEXT
    os.truncate(cached, 10)
    assert "".join(texts(load("text"))) == TEXT
    Path("text").write_text(TEXT.replace("cat", "mat"), "utf-8")
    assert "cat" not in texts(load("text"))[0]
    Path("text").write_text("70000 1 2 3 " * 9)
    assert load("text", TokenNumbers(70_001)).train[:2].tolist() == [70_000, 1]


def test_shards_of_every_format_give_documents_that_end(as_if_large, capsys):
    Path("data/validation").mkdir(parents=True)
    Path("data/train").mkdir()
    Path("data/train/0.jsonl.gz").write_bytes(gzip.compress(as_jsonl(DOCUMENTS[:50] + [" ", None])))
    pandas.DataFrame({"Text": DOCUMENTS[50:99], "url": "x"}).to_parquet("data/train/1.parquet")
    Path("data/train/2.txt").write_text(TEXT, "utf-8")
    Path("data/validation/0.json").write_bytes(as_jsonl(DOCUMENTS[99:]))
    Path("data/README.md").write_text("About")
    train, valid = (text.split("<eos>") for text in texts(load("data")))
    assert (train, valid) == ([*DOCUMENTS[:99], TEXT, ""], [*DOCUMENTS[99:], ""])
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("'url'", "2 rows have no", "line 51"))


@given(st.lists(st.sampled_from(DOCUMENTS), min_size=60, max_size=90))
def test_a_documents_side_depends_on_that_document_alone(some):
    sides = []
    for documents in (DOCUMENTS[:60], some + DOCUMENTS[:60:2]):
        Path("rows.txt").write_bytes(as_jsonl(documents))
        sides.append([set(t.split("<eos>")) - {""} for t in texts(load("rows.txt", val_share=0.3))])
    (train, held), (new_train, new_held) = sides
    assert 8 < len(held) < 30 and not (train | new_train) & (held | new_held)


def test_too_few_documents_still_give_a_validation_set(capsys):
    Path("rows.jsonl").write_bytes(as_jsonl([TEXT]))
    assert "".join(texts(load("rows.jsonl"))) == TEXT + "<eos>"
    assert "too few documents" in capsys.readouterr().err


KILLED = """
import os, pathlib
from kfac_train.data.text import corpus, text_files, token_cache as cache
text_files.BLOCK_CHARACTERS, corpus.CACHE_FROM_BYTES, cache.SECONDS_BETWEEN_SAVES = 200, 0, 0
write = cache.write_json
cache.write_json = lambda p, v: os.kill(os.getpid(), 9) if v["pieces"] == 20 else write(p, v)
corpus.load_corpus(pathlib.Path("data"), "word", pathlib.Path("cache"))
"""


def test_tokenising_goes_on_after_a_kill(as_if_large, monkeypatch):
    Path("data").mkdir()
    Path("data/a.txt").write_text(TEXT, "utf-8")
    Path("data/b.jsonl").write_bytes(as_jsonl(DOCUMENTS))
    finish(start("-c", KILLED), -signal.SIGKILL)  # Its pipes close once its workers have gone too.
    done = []
    monkeypatch.setattr(
        token_cache,
        "map_on_all_cores",
        lambda work, jobs: (done.append(j) or work(j) for j in jobs),
    )
    resumed = load("data", "word")
    found, count = texts(resumed), len(done)
    shutil.rmtree("cache")
    whole = load("data", "word")
    assert (found, resumed.cache_index) == (texts(whole), whole.cache_index)
    assert count == whole.cache_index.pieces - 19


def write_tokens(name, tokens, header=None):
    dtype = "<u4" if header == (20240801, 7) else "<u2"
    head = np.array([*header, len(tokens), *[0] * 253] if header else [], "<i4")
    Path(name).write_bytes(head.tobytes() + np.array(tokens, dtype).tobytes())


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(1, 7), st.integers(0, 30))
def test_token_files_give_each_token_once_as_a_target(sizes, context, limit):
    shutil.rmtree("data", ignore_errors=True)
    Path("data").mkdir()
    edges = np.cumsum([0, 2, *sizes])
    headers = [None, (20240520, 1), (20240801, 7)] * 2
    for number, (first, last) in enumerate(zip(edges, edges[1:])):
        write_tokens(f"data/web_train_{number:06}.bin", range(first, last), headers[number])
    write_tokens("data/val.bin", [5, 6, 7])
    found = load("data", TokenNumbers(50))
    windows = Windows(found.train, context, limit)
    inputs, targets = windows.load(Request(list(range(len(windows)))))
    expected = [*range(1, edges[-1])][: limit or None]
    assert targets[targets >= 0].tolist() == (inputs[targets >= 0] + 1).tolist() == expected
    assert len(set(windows.keys())) == len(windows)
    assert found.valid[:].tolist() == [5, 6, 7] and not Path("cache").exists()


def test_bad_token_files():
    write_tokens("cut.bin", range(40), (20240520, 1))
    os.truncate("cut.bin", 1050)
    write_tokens("large.bin", [1, 2, 50, 4])
    np.arange(40).tofile("wide.bin")
    Path("odd.bin").write_bytes(b"123")
    Path("text.txt").write_text(TEXT, "utf-8")
    for name, words in {
        "cut.bin": "counts 40 tokens.*holds 13",
        "large.bin": "token 50.*--vocab-size",
        "wide.bin": "32 or 64 bits",
        "odd.bin": "odd",
        ".": "holds tokens, and text.txt text",
    }.items():
        with pytest.raises(UsageError, match=words):
            load(name, TokenNumbers(50))


def test_any_changed_byte_changes_the_fingerprint_and_is_read_once(monkeypatch):
    monkeypatch.setattr(corpus, "FINGERPRINT_BYTES", 0)
    monkeypatch.setattr(digests, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLED_NANOSECONDS", 0)
    write_tokens("tokens.bin", [1, 2, 3] * 200_000)
    before, status = load("tokens.bin", TokenNumbers(9)).fingerprints, os.stat("tokens.bin")
    with mock.patch.object(digests, "file_key", None):
        assert load("tokens.bin", TokenNumbers(9)).fingerprints == before
    while os.stat("tokens.bin").st_ctime_ns == status.st_ctime_ns:  # The clock is coarse.
        with open("tokens.bin", "r+b") as file:
            file.seek(40_000)  # This lies between two of the samples.
            file.write(b"\7")
        os.utime("tokens.bin", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load("tokens.bin", TokenNumbers(9)).fingerprints != before


def prose(seed, words=150):
    return (
        " ".join(random.Random(seed).choices(["the", "cat", "sat", "on", "a", "mat"], k=words))
        + "\n"
    )


def scored(val_tokens=0, **files):
    shutil.rmtree("data", ignore_errors=True)
    Path("data").mkdir()
    for name, content in files.items():
        Path("data", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return texts(overlap.without_overlap(load("data"), val_tokens, Path("cache")))[1]


@pytest.mark.parametrize("large", [False, True])
def test_validation_documents_that_are_trained_on_are_not_scored(large, request, capsys):
    if large:
        request.getfixturevalue("as_if_large")
    valid = [DOCUMENTS[150], DOCUMENTS[3].replace("\n", "  "), DOCUMENTS[151], DOCUMENTS[7]]
    found = scored(train=as_jsonl(DOCUMENTS[:99]), valid=as_jsonl(valid))
    assert found == f"{DOCUMENTS[150]}<eos>{DOCUMENTS[151]}<eos>"
    assert "2 documents of the validation text" in capsys.readouterr().err
    with pytest.raises(UsageError, match="all of the validation text"):
        scored(train=as_jsonl(DOCUMENTS), valid=as_jsonl(DOCUMENTS[:9]))


def test_validation_passages_that_are_trained_on_are_not_scored(monkeypatch, capsys):
    monkeypatch.setattr(overlap, "CACHE_FROM_TOKENS", 0)
    train = f"{prose(0)}#({prose(1)})#{prose(2)}"
    for _ in ("computed", "cached"):
        found = scored(train=train, valid=f"{prose(3)}({prose(1)}){prose(4)}")
        assert found == prose(3) + prose(4)
    with pytest.raises(UsageError, match="all of the validation text"):
        scored(train=train, valid=prose(1))
    # The end of the first file is held out, and the second file holds it in its middle.
    first = prose(5, 2000)
    assert first[-250:-50] not in scored(a=first, b=first + prose(6, 2000))
    assert len(scored(text=TEXT * 9)) == len(TEXT) * 9 // 10
    assert "repeats one text" in capsys.readouterr().err


@given(*[st.lists(st.integers(0, 1), max_size=70)] * 2, st.sampled_from([4, 6, 10]))
def test_shared_passages_against_a_plain_search(valid, train, length):
    expected = set()
    for first in range(len(valid) - length + 1):
        if bytes(valid[first : first + length]) in bytes(train):
            expected |= {*range(first, first + length)}
    with mock.patch.multiple(overlap, CHUNK_TOKENS=17, TOKENS_AT_ONCE=23):
        found = overlap._shared_passages(np.array(valid, int), np.array(train, int), length, 999)
    assert [n for start, stop in found for n in range(start, stop)] == sorted(expected)
