"""Every way of saving the same prompts gives the same prompts."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire_cli.evaluate.files import BUILT_IN, read_samples
from draftwire_cli.evaluate.records import PromptsError
from draftwire_cli.evaluate.run import _samples

ROWS = [
    ("chat", 'Hello, "world"; héllo\t水'),
    ("code", "def f():\n\n    pass"),
    ("chat", "a\u2028b"),
]
RECORDS = [{"category": category, "prompt": prompt} for category, prompt in ROWS]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def user(text):
    return {"role": "user", "content": text}


HEADER = ("category", "prompt")
FORMS = {
    "a.jsonl": lines(RECORDS),
    "blank.jsonl": "\n" + lines(RECORDS).replace("}\n", "}\n  \n"),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": lines(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "no suffix": lines({"Category": c, " PROMPT": p, "text": "other"} for c, p in ROWS),
    "spec_bench.jsonl": lines(
        {"question_id": 1, "category": c, "turns": [p, "next"]} for c, p in ROWS
    ),
    "logged.jsonl": lines(
        {"category": c, "model": "m", "messages": [user([{"type": "text", "text": p}])]}
        for c, p in ROWS
    ),
    "batch.jsonl": lines(
        {"category": c, "body": {"messages": [user(p), {"role": "assistant", "content": "x"}]}}
        for c, p in ROWS
    ),
    "sharegpt.json": json.dumps(
        [
            {
                "category": c,
                "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": "x"}],
            }
            for c, p in ROWS
        ]
    ),
    "a.csv": table([HEADER, *ROWS]),
    "semicolons.csv": table([HEADER, *ROWS], ";"),
    "hint.csv": "sep=;\n" + table([HEADER, *ROWS], ";"),
    "commas.txt": table([HEADER, *ROWS]),
    "export": table([HEADER, *ROWS], ";"),
    "turns.jsonl": lines(
        {"category": c, "messages": [{"Role": "Human", "text": p}, {"from": "AI", "content": "x"}]}
        for c, p in ROWS
    ),
    "a.tsv": table([HEADER, *ROWS], "\t"),
    "unicode text.txt": table([HEADER, *ROWS], "\t"),
    "quoted.CSV": table(
        [(" Category", "PROMPT ", ""), *((*row, "") for row in ROWS)], quoting=csv.QUOTE_ALL
    ),
    "title.csv": table(
        [
            ("Prompt", ""),
            ("Exported today, by me",),
            ("", ""),
            HEADER,
            ROWS[0],
            (),
            ("", ""),
            *ROWS[1:],
        ],
        ";",
    ),
    "joined.csv": table([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_samples(folder / name)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_in_each_encoding_and_line_ending(tmp_path, name):
    for encoding in ENCODINGS:
        for ending in ("\n", "\r\n", "\r"):
            samples = read(tmp_path, name, FORMS[name].replace("\n", ending).encode(encoding))
            assert [(sample.category, sample.text) for sample in samples] == ROWS, (
                encoding,
                ending,
            )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One, two\n\n[three]; four\n"),
        ("header.txt", "Prompt\nOne, two\n[three]; four"),
        ("a.json", '["One, two", "[three]; four"]'),
        ("commas.csv", 'prompt\n"One, two"\n[three]; four\n'),
        ("semicolons.csv", 'prompt\nOne, two\n"[three]; four"\n'),
    ],
)
def test_prompts_alone(tmp_path, name, content):
    assert [sample.text for sample in read(tmp_path, name, content)] == [
        "One, two",
        "[three]; four",
    ]


CELLS = st.text(st.sampled_from('ab ,;\t"\n水'), min_size=1).map(str.strip).filter(bool)


@given(st.lists(CELLS, min_size=1, max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_any_cells_survive_any_delimiter(tmp_path_factory, prompts, delimiter, titled):
    rows = [*[("Our prompts",)] * titled, ("id", "Prompt"), *enumerate(prompts)]
    samples = read(tmp_path_factory.mktemp("table"), "a.csv", table(rows, delimiter))
    assert [sample.text for sample in samples] == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "it has no prompts"),
        ("a.csv", "prompt\na\ncaf\xe9".encode("cp1252"), "line 3: it is not UTF-8"),
        ("a.csv", b"PK\x03\x04", "it is a workbook"),
        ("a.csv", "id,words\n1,a", "line 1: no column is called prompt"),
        ("a.csv", "Title\nquestion,text\na,b", 'line 2: the columns "question" and "text"'),
        ("a.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: it has 3 cells under 2 columns"),
        ("a.csv", "id,prompt\n1,\n", 'line 2: its "prompt" cell is empty'),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: its quotes do not match"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: it is not JSON"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": 5}\n]', 'line 3: "prompt" must be text'),
        (
            "a.jsonl",
            '{"prompt": "a", "messages": []}',
            'line 1: the fields "prompt" and "messages"',
        ),
        ("a.csv", "question,context,context\na,b,c", "line 2: it has two different values"),
        (
            "a.jsonl",
            '{"messages": [{"from": "bot", "value": "a"}]}',
            "line 1: a turn's role is 'bot'",
        ),
        ("a.jsonl", '{"messages": [{"role": "user", "say": "a"}]}', "line 1: a user's turn has no"),
        ("a.jsonl", '{"words": "a"}', 'line 1: it has no "prompt"'),
        (
            "a.jsonl",
            '{"question": "a", "input": "b"}',
            'line 1: the fields "question" and "input"',
        ),
        (
            "a.jsonl",
            lines([{"messages": [user([{"type": "image_url"}])]}]),
            "line 1: messages[0].content[0].type",
        ),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1: "),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(PromptsError) as caught:
        read(tmp_path, name, content)
    assert str(caught.value).startswith(message)


def test_a_logged_request_keeps_its_history_and_tools_and_says_what_is_left_out(tmp_path):
    tool = {"type": "function", "function": {"name": "f"}}
    record = {
        "messages": [{"role": "system", "content": "s"}, user("u")],
        "tools": [tool],
        "top_p": 0.5,
        "guided_regex": "a+",
    }
    (sample,) = read(tmp_path, "a.jsonl", lines([record]))
    chat = sample.request.chat
    assert sample.request.structure.regex == "a+"
    assert len(chat.messages) == 2
    assert json.loads(chat.tools[0]) == tool
    assert sample.not_replayed == {"top_p"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "System,prompt,input\ns,u,more"),
        ("a.jsonl", lines([{"system_prompt": "s", "conversations": [user("u")], "input": "more"}])),
    ],
)
def test_a_system_field_becomes_a_turn_and_another_text_is_reported(tmp_path, name, content):
    (sample,) = read(tmp_path, name, content)
    assert [(turn.role, turn.content) for turn in sample.request.chat.messages] == [
        ("system", "s"),
        ("user", "u"),
    ]
    assert sample.not_replayed == {"input"}


def test_a_raw_prompt_keeps_its_whitespace_and_its_form(tmp_path):
    record = {"prompt": "def f():\n    ", "extra_body": {"guided_choice": ["pass"]}}
    (sample,) = read(tmp_path, "a.jsonl", lines([record]))
    assert sample.raw_body == {"prompt": "def f():\n    ", "guided_choice": ["pass"]}


SYSTEM = {"role": "system", "content": "s"}
REPLY = {"role": "assistant", "content": "r"}
# Each has the fields of a published data set or API: the record, its turns, and the fields noted.
PUBLISHED = {
    "alpaca": ({"instruction": "Name a bird.", "input": ""}, ["Name a bird."], set()),
    "alpaca with an input": (
        {"instruction": "a", "input": "b", "output": "c", "text": "### a b c"},
        ["a\n\nb"],
        {"output", "text"},
    ),
    "dolly": ({"instruction": "a", "context": "b", "category": "qa"}, ["a\n\nb"], set()),
    "squad": ({"id": 1, "title": "t", "context": "b", "question": "a"}, ["a\n\nb"], {"title"}),
    "longbench": ({"input": "", "context": "b"}, ["b"], set()),
    "openorca": ({"system_prompt": "", "question": "a"}, ["a"], set()),
    "math": ({"problem": "a", "solution": "b"}, ["a"], {"solution"}),
    "context beside a prompt": ({"prompt": "a", "context": "b"}, ["a"], {"context"}),
    "an unknown field": ({"question": "a", "passage": "b"}, ["a"], {"passage"}),
    **{
        name: ({name: "s", "input": "a"}, ["s", "a"], set())
        for name in ("system", "system_prompt", "instructions")
    },
    "humaneval": ({"prompt": "def f():\n"}, ["def f():\n"], set()),
    "ultrachat": ({"prompt": "a", "messages": [user("a"), REPLY]}, ["a"], set()),
    "lmsys": ({"conversation": [user("a"), REPLY, user("b")]}, ["a", "r", "b"], set()),
    "trl": ({"prompt": [SYSTEM, user("a")]}, ["s", "a"], set()),
    "mt-bench": ({"turns": ["a", "b"]}, ["a"], {"turns after the first"}),
    "arena-hard": ({"turns": [{"content": "a"}]}, ["a"], set()),
    "a field called data": ({"prompt": "a", "data": ["b"]}, ["a"], {"data"}),
    "a field called role": ({"prompt": "a", "role": "b"}, ["a"], {"role"}),
}


@pytest.mark.parametrize(("record", "turns", "noted"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_records_text_is_used_or_noted(tmp_path, record, turns, noted):
    forms = {"a.jsonl": lines([record]), "a.json": json.dumps([record])}
    if not any(isinstance(value, list) for value in record.values()):
        forms["a.csv"] = table([record, record.values()])
    for name, content in forms.items():
        (sample,) = read(tmp_path, name, content)
        assert [turn.content for turn in sample.request.chat.messages] == turns, name
        assert (sample.raw_body["prompt"], sample.not_replayed) == (turns[-1], noted), name


def test_fields_beside_a_list_of_prompts_apply_to_each(tmp_path):
    content = json.dumps({"system": "s", "title": "t", "prompts": ["a", {"prompt": "b"}]})
    samples = read(tmp_path, "a.json", content)
    assert [sample.body["messages"] for sample in samples] == [[SYSTEM, user(x)] for x in "ab"]
    assert samples[0].not_replayed == {"title"}


@pytest.mark.parametrize(
    "gap",
    [
        {"prompt": " "},
        {"id": 2},
        {"instruction": "", "input": None},
        {"conversations": []},
        {"conversations": [{"from": "gpt", "value": "a"}]},
        {"conversations": [{"from": "human", "value": ""}]},
    ],
)
def test_empty_records_are_skipped_with_a_note_unless_all_are(tmp_path, gap):
    path = tmp_path / "a.jsonl"
    path.write_text(lines([{"prompt": "a"}, gap, {"prompt": "b"}]))
    samples, (note,), _ = _samples({"prompts": path, "max_prompts": 9, "logged_sampling": False})
    assert [sample.text for sample in samples] == ["a", "b"]
    assert note.startswith("Skipped 1 of 3 records as empty. The first is on line 2: ")
    path.write_text(lines([gap, gap]))
    with pytest.raises(PromptsError, match="line 1: "):
        read_samples(path, lambda gap: None)


def test_the_built_in_prompts_load():
    assert len({sample.text for sample in read_samples(BUILT_IN)}) == 12
