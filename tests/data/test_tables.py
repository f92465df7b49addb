"""Preference files, in the forms that people save them and the layouts that they use."""

import csv
import gzip
import io
import json
import zipfile
from pathlib import Path
from unittest import mock

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfac_train.data.examples import hold_out
from kfac_train.data.text import text_files
from kfac_train.data.text.pairs import asked_in_training, read_pairs
from kfac_train.data.text.tables import read_rows
from kfac_train.data.text.text_files import DataFile
from kfac_train.data.text.tokenizers import Tokenizer
from kfac_train.runtime.errors import UsageError

ROWS = [
    {"prompt": f'Café, "no. {n}";\nwell?', "chosen": "yes, please", "rejected": "no"}
    for n in range(5)
]
TOKENIZER = Tokenizer("char", ["<unk>", *map(chr, range(256))])
QUESTION = [{"role": "user", "content": "Tea? It's {hot} {now}"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(separator, rows=ROWS):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([["Prompt", "CHOSEN ", "rejected"], *(row.values() for row in rows)])
    return text.getvalue()


def as_zip():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


def saved(content, name="pairs"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return DataFile(Path(name))


def read(content, context=99):
    pairs = read_pairs([saved(content)], TOKENIZER, context).pairs
    return [list(map(TOKENIZER.decode, pair)) for pair in pairs]


WRITERS = {
    "jsonl": as_jsonl,
    "array": lambda rows: json.dumps(rows, indent=1),
    "objects": lambda rows: "".join(json.dumps(row, indent=1) for row in rows),
    "csv": lambda rows: as_csv(",", rows),
    "titled": lambda rows: "Our “pairs”;;\n\n" + as_csv(";", rows) + ";;\n",
    "tsv": lambda rows: as_csv("\t", rows),
}
TEXTS = st.text("ab é,;|\"'\\{}[]\n😀", max_size=8).map("x{}".format)


@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys(ROWS[0], TEXTS)), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([bytes, gzip.compress]),
    st.integers(1, 99),
)
@pytest.mark.parametrize("form", WRITERS)
def test_rows_come_back_however_they_were_saved(form, rows, encoding, ending, pack, block):
    rows = [{name: row[name] for name in ROWS[0]} for row in rows]
    text = WRITERS[form](rows).replace("\r\n", "\n").replace("\n", ending)
    with mock.patch.object(text_files, "BLOCK_CHARACTERS", block):
        found = read_rows(saved(pack(text.encode(encoding))), ["chosen", "rejected"])
        assert [row.fields for row in found] == rows


def test_prose_with_commas_on_each_line_is_one_cell():
    rows = [{"prompt": "Tea?", "chosen": "Yes, please.\nThanks, Ann.", "rejected": "no"}]
    assert read(as_csv(",", rows)) == read(as_jsonl(rows))


def test_what_pandas_writes():
    system = [{"role": "system", "content": 'Say "hi"\n'}]
    rows = [{"prompt": system + QUESTION, "input": None, "chosen": YES, "rejected": NO}]
    rows.append(ROWS[0] | {"input": "more"})
    expected = read(as_jsonl(rows))
    assert expected[1][0].endswith("well?\n\nmore\n")
    assert read(pandas.DataFrame(rows).to_csv()) == expected
    assert read(as_jsonl(pandas.DataFrame(rows).to_dict("records"))) == expected  # With NaN.
    parquet = pandas.DataFrame(rows[:1]).to_parquet()
    assert read(parquet) == read(gzip.compress(parquet)) == expected[:1]
    assert read(pandas.read_parquet(io.BytesIO(parquet)).to_csv()) == expected[:1]  # As arrays.


def test_layouts_of_one_conversation(capsys):
    text = QUESTION[0]["content"]
    shared = [{"from": "human", "value": text}]
    parts = [{"role": "User", "content": [{"type": "text", "text": text}], "name": None}]
    forms = [
        {"prompt": QUESTION, "chosen": YES, "rejected": NO},
        {"prompt": parts, "chosen": "yes", "rejected": "no"},
        {"question": text, "chosen": YES, "rejected": NO[0]},
        {"prompt": text, "chosen": QUESTION + YES, "rejected": QUESTION + NO},
        {"prompt": QUESTION, "chosen": QUESTION + YES, "rejected": QUESTION + NO},
        {"chosen": QUESTION + YES, "rejected": QUESTION + NO, "system": ""},
        {"conversations": shared, "chosen": {"from": "gpt", "value": "yes"}, "rejected": "no"},
    ]
    assert read(as_jsonl(forms)) == [[f"User: {text}\nAssistant:\n", "yes", "no"]] * len(forms)
    assert capsys.readouterr().err == ""


def test_layouts_of_text():
    start = "\n\nHuman: Tea?\n\nAssistant:"
    forms = [
        {"chosen": f"{start} yes", "rejected": f"{start} no"},
        {"instruction": "Add", "input": "1 2", "chosen": 3, "rejected": '[{"role": "admin"}]'},
        {"prompt": "Tea?", "chosen": "Tea? yes", "rejected": "Tea? no"},
        {"prompt": "1", "chosen": "10", "rejected": "12"},
        {"system": "Be kind", "prompt": "Tea?", "chosen": "yes", "rejected": "no"},
    ]
    assert read(as_jsonl(forms)) == [
        [start, " yes", " no"],
        ["Add\n\n1 2\n", "3", '[{"role": "admin"}]'],
        ["Tea?", " yes", " no"],
        ["1\n", "10", "12"],
        ["System: Be kind\nUser: Tea?\nAssistant:\n", "yes", "no"],
    ]


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


DIALOGUES = {
    "hh": lambda q, a: f"\n\nHuman: {q}\n\nAssistant: {a}",
    "hh, later turns": lambda q, a: f"Human: {q}\nAssistant: {a[:3]}\nHuman: Go on\nAssistant: {a}",
    "q and a": lambda q, a: f"Q: {q}\nA: {a}",
    "lines": lambda q, a: f"{q}\n{a}",
    "one line": lambda q, a: f"{q}? {a}",
    "messages": lambda q, a: turns(q, a[:3], "Go on", a),
    "one opening": lambda q, a: turns("Hi", "Hello", q, a),
}


@pytest.mark.parametrize("form", DIALOGUES)
def test_no_held_out_pair_has_its_question_in_training(form):
    def pairs_for(numbers, openings):
        write = DIALOGUES[form]
        rows = [
            {
                "chosen": write(f"Tell of {n}", f"{a}yes"),
                "rejected": write(f"Tell of {n}", f"{a}no"),
            }
            for n in numbers
            for a in openings
        ]
        return read_pairs([saved(as_jsonl(rows))], TOKENIZER, 999)

    openings = ["Well, ", "I say. So ", "Why ask? Then "]
    sides = hold_out(pairs_for(range(40), openings), 0.3, "content")
    train, held = ({index // len(openings) for index in side.indices.tolist()} for side in sides)
    assert not train & held and 4 < len(held) < 22
    asked = asked_in_training(pairs_for([1, 2, 3], openings[:1]), pairs_for([0, 2], openings[1:]))
    assert asked.tolist() == [False, True, False]


GOOD = as_jsonl(ROWS[:2])
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "brew"}}]}


def third(**fields):
    return GOOD + json.dumps(ROWS[0] | fields)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD + '{"prompt": "a", \n' + GOOD, "line 3.*not valid JSON"),
        (GOOD + '\n{"prompt": "a", "chosen": "b"}', "line 4.*'rejected'"),
        (GOOD + '{"prompt": "a", "chosen": "b", "chosen": "c"}', "line 3.*'chosen' appears twice"),
        (GOOD + '{"chosen": "The one", "rejected": "The other"}', "line 3.*'prompt' is missing"),
        ('{"query": "a", "chosen": "b", "rejected": "c"}', "line 1.*'prompt'.*'query'"),
        ('{"prompt": "a", "completion": "b", "label": true}', "line 1.*need pairs"),
        (third(chosen=[1]), "line 3.*'chosen'"),
        (third(chosen=float("nan")), "line 3.*'chosen' is null or NaN"),
        (third(chosen="[{'role': 'assistant', 'cont"), "line 3.*'chosen' looks like chat"),
        (third(chosen=[CALL]), "line 3.*would drop its tool_calls"),
        (third(prompt=QUESTION, input="more"), "line 3.*'input'"),
        (third(prompt=[{"role": "user", "content": [{"type": "image"}]}]), "line 3.*image"),
        (third(chosen=QUESTION + YES, rejected=NO), "line 3.*first differ"),
        (third(prompt="a " * 600_000), "line 3.*characters"),
        (third(prompt="a " * 1_600_000), "line 3.*characters"),
        (GOOD + '{"a":' * 100_000, "line 3.*nested"),
        (GOOD + '{"a":' * 40 + "1" + "}" * 40, "line 3.*nested"),
        (json.dumps(ROWS[:2], indent=1)[:-2], "line 11.*cut short"),
        ('prompt,chosen,rejected\n"a\nb",c,d\ne,f\n', "line 4.*row has 2"),
        ('prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2.*CSV"),
        ('prompt\tchosen\trejected\n"a\tb\tc\n5"\te\tf\n', "line 2.*quote"),
        ('prompt,chosen,rejected\na,"b,c\nd,e,f\ng,5",i\n', "line 2.*stray quote"),
        ('prompt,chosen,rejected\n"a, b",c,"d\n\ne,f,6"\n', "line 2.*stray quote"),
        ("question,good,bad\na,b,c\n", "header"),
        ("prompt,chosen,rejected\nчай?,да,нет\n", "100% .*<unk>"),
        ("[]", "no usable pair"),
        (" \n", "is empty"),
        (as_csv(",") + "a\0,b,c", "line 12.*NUL"),
        (as_zip(), "workbook"),
        (gzip.compress(GOOD.encode())[:-20], "Truncated"),
        (pandas.DataFrame(ROWS).to_parquet()[:-20], "cut short"),
        (GOOD.encode("cp1252"), "line 1.*--encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) and "*" in value else "",
)
def test_a_bad_file_is_refused_with_its_cause(content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


def test_unusable_and_doubtful_pairs_are_reported_by_line(capsys):
    changes = [{}, {"chosen": " "}, {"prompt": "long " * 20}, {"chosen": "no"}, {"chosen": "nan"}]
    changes.append({"chosen": "yes,\xa0please"})
    assert len(read(as_jsonl(ROWS[0] | change for change in changes), context=40)) == 3
    endings = ("empty: line 2", "--context 40: line 3", "context: line 4", "as text: line 5")
    endings += ("as they are: line 6",)
    for line, words in zip(capsys.readouterr().err.splitlines(), endings, strict=True):
        assert "1 pair " in line and line.endswith(words)
