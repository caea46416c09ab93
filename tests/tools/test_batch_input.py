"""Files as people save them give the clean file's requests, or one message."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import openpyxl
import pytest

from elinvar import RequestError, SetupError
from elinvar.tools.batch.bodies import RowDefaults, request_body
from elinvar.tools.batch.options import InputOptions
from elinvar.tools.batch.reading import json_pieces
from elinvar.tools.batch.reading.source import Source
from elinvar.tools.batch.survey import survey_input

NO_FLAGS = RowDefaults(0, {})
CLEAN = [
    {"id": "007", "prompt": 'Say "café", please; now', "temperature": 0.5, "max_tokens": 12},
    {"id": "b", "prompt": "def f():\n\n    "},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
TABLE = [["id", "prompt", "temperature", "max_tokens"], [*CLEAN[0].values()], [*CLEAN[1].values(), "", ""]]


def source(content, name="in", **options):
    data = content if isinstance(content, bytes) else content.encode()
    return Source(io.BytesIO(data), Path(name), InputOptions(**options))


def read(content, name="in", **options):
    """Each row's id and fields, or its id and error."""
    opened = source(content, name, **options)
    survey_input(opened, NO_FLAGS)
    return [
        (row.custom_id, f"line {row.line}: {row.error}" if row.error else row.fields) for row in opened.rows()
    ]


def prompts(content, name="in", **options):
    return [fields["prompt"] for _, fields in read(content, name, **options)]


def saved(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(table)
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


SPELLINGS = {
    **{encoding: LINES.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    **{repr(ending): LINES.replace("\n", ending) for ending in ("\r\n", "\r", "\n \n\n", "\n\ufeff", ",\n")},
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(CLEAN),
    "indented array": json.dumps(CLEAN, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in CLEAN),
    "wrapped": json.dumps({"prompts": CLEAN}),
    "wrapped and indented": json.dumps({"version": 2, "tags": ["a"], "cases": CLEAN}, indent=1),
    "other keys": LINES.replace('"prompt"', '"Question"').replace("max_tokens", "maxTokens"),
    "Excel": saved(TABLE).encode("utf-8-sig"),
    "Excel's Unicode text": saved(TABLE, delimiter="\t").encode("utf-16"),
    "decimal commas": saved(TABLE, delimiter=";").replace("0.5", "0,5"),
    "all quoted": saved(TABLE, quoting=csv.QUOTE_ALL),
    "CRLF in a cell": saved(TABLE, lineterminator="\n").replace("\n", "\r\n"),
    "sep=": "sep=|\n" + saved(TABLE, delimiter="|"),
    "names as words": saved([["ID ", " Text", "Temperature", "Max tokens"], *TABLE[1:]]),
    "title": saved([["Questions", "", "", ""], [], *TABLE]),
    "details": saved([["Exported by", "Sales"], ["Query", "all"], *TABLE]),
    "blank rows": saved([[], TABLE[0], [""] * 4, TABLE[1], ["  "], TABLE[2], [""] * 4]),
    "pandas": saved([[index or "", *row] for index, row in enumerate(TABLE)]).replace(",12", ",12.0"),
    "joined": saved(TABLE[:2]) + "\ufeff" + saved(TABLE[::2]),
    "workbook": workbook(Notes=[["Read me"]], Data=[["Questions"], [], *TABLE]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_read_as_the_clean_file(spelling, monkeypatch):
    expected = [(row["id"], {key: row[key] for key in row.keys() - {"id"}}) for row in CLEAN]
    for chunk in (3, 7, 1 << 16):
        monkeypatch.setattr(json_pieces, "_CHUNK", chunk)
        assert read(SPELLINGS[spelling]) == expected


@pytest.mark.parametrize("name", ["in", "in.txt", "IN.CSV"])
@pytest.mark.parametrize(
    "content",
    [
        "prompt\nHello, you\ntext\n",
        '"prompt"\n"Hello, you"\n"text"\n',
        'Question,\n"Hello, you",\ntext,\n',
        "My list\n\nPrompt\nHello, you\n\ntext",
        'type,input\nquestion,"Hello, you"\nprompt,text',
    ],
)
def test_a_header_is_never_a_prompt(content, name):
    assert prompts(content, name) == ["Hello, you", "text"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, you", "Well, then"],
        ["What is 1,000 + 1?", "And 2,000?"],
        ["[INST] one [/INST]", "{name} is here"],
        ['"Hello" means what?', "Why?", '"An open quote'],
        ["Define a word", "question", "answer"],
        ["Why?", "Sort: id, text, label", "How?"],
        ["Question, what is love?", "Say it, then"],
        ["prompt"],
    ],
)
def test_text_has_a_prompt_a_line(lines):
    assert prompts(" \r\n\r\n".join(lines)) == lines


def test_any_cells_come_back_from_any_separator():
    rng = random.Random(0)
    for _ in range(200):
        texts = ["a" + "".join(rng.choices('ab ,;|\t"\n{[\\', k=rng.randint(0, 9))) + "z" for _ in range(4)]
        table = [["text", "notes"], *zip(texts, reversed(texts), strict=True)]
        assert prompts(saved(table, delimiter=rng.choice(",;\t")), rng.choice(["in", "in.csv"])) == texts


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("Nr;Frage\n1;Warum?\n2;Wo?", "in", "line 1 has 'Nr', 'Frage'. Name .* --prompt-column"),
        ("Questions,\nNr,Frage\n1,Warum?", "in.csv", "--prompt-column"),
        ("Questions\nNr,Frage\n1,Warum?", "in.csv", "one name on line 1, but .* columns"),
        ("kind,Frage\nquestion,Warum?", "in.csv", "line 1 has 'kind', 'Frage'"),
        ("Why?\nWhere?", "in.csv", "--no-header"),
        ("instruction,input\na,b", "in.csv", "any of 'instruction', 'input'; choose with --prompt-column"),
        ("prompt,Prompt\na,b", "in.csv", "two columns named 'prompt'"),
        ('id,prompt\n1,a\n2,"b\n3,c', "in.csv", "quote that does not end its cell, in the row on line 3"),
        ('prompt\n"Hi" means?', "in.csv", "on line 2"),
        ("prompt\ncafé".encode("cp1252"), "in.csv", "line 2 has bytes that are not text.*--encoding"),
        ("id,prompt\n", "in.csv", "has no rows"),
        ("", "in.json", "has no rows"),
        ("```csv\nprompt\na\n```", "in", "code fence"),
        ('{\n "prompts": [\n  "a",\n  "b",\n ]\n}', "in", "not valid JSON: .* line [45]"),
        ('// mine\n[\n "a",\n "b"\n]', "in", "text above the JSON that begins on line 2"),
        ('// mine\n{"prompts": ["a"]}', "in", "text above the JSON"),
        ('{"prompts": ["a"], "rows": ["b"]}', "in", "has the lists 'prompts', 'rows'"),
        ('{"prompt": {"0": "a"}}', "in", "an object for each column"),
        ('{"id": [1], "text": ["b"]}', "in", "separate lists"),
        ('[{"role": "user", "content": "a"}]', "in", "no prompt, messages or body among 'role', 'content'"),
        ("{'prompt': 'a'}", "in", "no usable row. On line 1, row is not valid JSON"),
        ("Why?\nWhere?", "in.jsonl", "give --format"),
        ("- Why?", "in.yaml", "is not read"),
        (b"PAR1\0\0", "in", "a Parquet file; save it as CSV"),
        (b"PK\x03\x04broken", "in.xlsx", "not a readable .xlsx"),
        (workbook(A=TABLE, B=TABLE), "in.xlsx", "the sheets 'A', 'B'; choose with --sheet"),
    ],
    ids=lambda value: repr(value)[:30] if isinstance(value, str) else "bytes",
)
def test_what_is_unclear_gets_one_message(content, name, words):
    with pytest.raises(SetupError, match=f"^{name} .*{words}"):
        read(content, name)


def test_flags_settle_what_is_unclear():
    assert read("Nr;Frage\n1;Wo?", prompt_column=["frage"], id_column="Nr") == [("1", {"prompt": "Wo?"})]
    assert prompts("instruction,input\na,b\nc,", prompt_column=["instruction", "input"]) == ["a\n\nb", "c"]
    assert prompts('{"q": "a", "text": "b"}\n"c"', prompt_column=["q"]) == ["a", "c"]
    assert prompts('Hello, you\n"a, b"', "in.csv", header=False) == ["Hello, you", "a, b"]
    assert prompts("1;a\n2;b", header=False, prompt_column=["2"]) == ["a", "b"]
    assert prompts("prompt\n{}", format="text") == ["prompt", "{}"]
    assert prompts("café".encode("cp1252"), encoding="cp1252") == ["café"]
    assert prompts('\ufeff["a"]', encoding="utf-8") == ["a"]
    assert prompts(workbook(A=TABLE, B=[["prompt"], [12]]), sheet="b") == ["12"]


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("top_p", "0,950", 0.95),
        ("temperature", "1.250", 1.25),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("max_tokens", "1.2E+03", 1200),
        ("ignore_eos", "TRUE", True),
        ("stop", '["\\n", "4"]', ["\n", "4"]),
        ("stop", "[END]", "[END]"),
        ("system", "12", "12"),
        ("temperature", "#N/A", "#N/A"),
    ],
)
def test_a_setting_in_a_cell(column, cell, expected):
    ((_, fields),) = read(saved([["prompt", column], ["a", cell]]))
    assert repr(fields[column]) == repr(expected)


def test_a_bad_row_keeps_its_id_and_line():
    table = 'id,prompt,max_tokens,seed\na,"x\ny",,\nb,,,\nc,x,"1,000",\nd,x,,1.2E+17\ne,x,y,1,2\n'
    found = read(table)
    assert [row_id for row_id, _ in found] == list("abcde")
    causes = [
        "line 4: prompt is empty",
        "line 5: max_tokens is '1,000'",
        "line 6: seed is",
        "line 7: row has 5",
    ]
    assert all(error.startswith(cause) for (_, error), cause in zip(found[1:], causes, strict=True))

    found = read(b'{"data": [\n"a",\n{"id": 4},\n{"id": 5,\n"prompt": "\xff"},\n{"id": "\\ud800"}]}')
    assert [(row_id, error[:6]) for row_id, error in found[1:]] == [
        (4, "line 3"),
        (5, "line 4"),
        (None, "line 6"),
    ]
    assert [str(each)[:6] for _, each in read('[\n"a",\n{"b":\n oops},\n7\n]')[1:]] == ["line 3", "line 5"]


def test_settings_beside_a_list_apply_to_its_rows():
    found = read('{"id": "all", "top_k": 3, "prompts": ["a", {"prompt": "b", "top_k": 4}]}')
    assert found == [(None, {"prompt": "a", "top_k": 3}), (None, {"prompt": "b", "top_k": 4})]


def body_of(row, **flags):
    (found,) = source(json.dumps(row, indent=1)).rows()
    data, is_chat = request_body(found.fields, 0, RowDefaults(0, flags.pop("settings", {}), **flags), 8)
    body = json.loads(data)
    assert is_chat == ("messages" in body)
    return body


USER = {"role": "user", "content": "a"}
OWN, FLAG = ({"role": "system", "content": text} for text in ("own", "flag"))


@pytest.mark.parametrize(
    ("row", "flags", "messages"),
    [
        ({"prompt": "a", "system": None}, {}, None),
        ({"prompt": "a", "system": float("nan"), "messages": None}, {"chat": True}, [USER]),
        ({"prompt": "a"}, {"chat": True}, [USER]),
        ({"prompt": "a"}, {"system": "flag"}, [FLAG, USER]),
        ({"prompt": "a", "system_prompt": "own"}, {"system": "flag"}, [OWN, USER]),
        ({"messages": [USER], "system": "own"}, {}, [OWN, USER]),
        ({"messages": [OWN, USER]}, {"system": "flag"}, [OWN, USER]),
        ({"body": {"prompt": "a", "system": "own"}}, {}, [OWN, USER]),
        ({"prompt": [USER]}, {}, [USER]),
    ],
)
def test_a_system_message_makes_a_chat(row, flags, messages):
    assert body_of(row, **flags).get("messages") == messages


def test_a_system_message_that_cannot_be_obeyed_is_refused():
    with pytest.raises(RequestError, match="system needs the url /v1/chat"):
        body_of({"url": "/v1/completions", "body": {"prompt": "a", "system": "own"}})


def test_a_row_overrules_a_flag_under_any_name():
    body = body_of({"prompt": "a", "choice": ["x"], "n_predict": 5}, settings={"regex": "b"})
    assert body["guided_choice"] == ["x"] and not body.keys() & {"guided_regex", "max_tokens"}
    assert body_of({"prompt": "a", "choice": "a label"}, settings={"regex": "b"})["guided_regex"] == "b"
