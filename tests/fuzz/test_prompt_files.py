"""Any prompts file is read or refused with a reason, and none of its text is lost in silence."""

import csv
import io
import json

import pytest

from draftwire_cli.evaluate.files import read_samples
from draftwire_cli.evaluate.records import PromptsError
from tests.evaluate.test_files import ENCODINGS, FORMS
from tests.fuzz.cases import generators

pytestmark = pytest.mark.fuzz

TEXT_FIELDS = [
    *("prompt", "instruction", "input", "context", "question", "text", "problem"),
    *("system", "system_prompt", "instructions", "passage", "output"),
]
KEYS = [
    *TEXT_FIELDS,
    *("messages", "conversations", "turns", "body", "data", "category", "Prompt", "\ud800", ""),
    *("role", "from", "content", "value", "type", "function", "name", "tool_calls"),
    *("tools", "tool_choice", "response_format", "guided_json", "chat_template_kwargs"),
]
ATOMS = [None, True, 0, 1.5, float("nan"), 10**30, "", " ", "a", "user", "gpt", "text", "\ud800"]
DAMAGE = [
    *(bytes([byte]) for byte in b'"\\,;\t\n\r[]{}: \0\xff'),
    b"sep=",
    b"[" * 2000,
    b"9" * 5000,
]


def read_or_refuse(path):
    """Returns the samples, or none if the file is refused. Any other error fails the test."""
    try:
        samples = read_samples(path, on_gap=lambda gap: None)
    except PromptsError:
        return []
    assert samples
    for sample in samples:
        assert sample.request.chat.messages
        # The report holds these, and is saved as UTF-8.
        "".join([sample.category, *sample.not_replayed]).encode()
    return samples


def any_value(rng, depth=0):
    kind = rng.randrange(3) if depth < 4 else 0
    if kind == 0:
        return rng.choice(ATOMS)
    if kind == 1:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(KEYS): any_value(rng, depth + 1) for _ in range(rng.randrange(4))}


def test_a_damaged_file_is_read_or_refused(tmp_path):
    outcomes = set()
    for _, rng in generators():
        name = rng.choice(list(FORMS))
        data = bytearray(FORMS[name].encode(rng.choice([*ENCODINGS, *["utf-8"] * 10])))
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(data) + 1)
            data[start : start + rng.choice([0, 0, 1, 20])] = rng.choice([b"", *DAMAGE])
        path = tmp_path / rng.choice([name, "a.txt"])
        path.write_bytes(data)
        outcomes.add(bool(read_or_refuse(path)))
    assert outcomes == {True, False}


def test_a_record_of_any_shape_is_read_or_refused(tmp_path):
    path = tmp_path / "a.jsonl"
    outcomes = set()
    for _, rng in generators():
        turn = {"role": rng.choice(["user", "tool", "assistant"]), "content": "a"}
        turn[rng.choice(KEYS)] = any_value(rng, 2)
        record = rng.choice([{}, {"prompt": "a"}, {"messages": [turn, {**turn, "role": "user"}]}])
        record |= {rng.choice(KEYS): any_value(rng) for _ in range(rng.randrange(3))}
        path.write_text(json.dumps(rng.choice([record, [record], any_value(rng)])))
        outcomes.add(bool(read_or_refuse(path)))
    assert outcomes == {True, False}


def test_each_text_is_in_the_request_or_named_in_a_note(tmp_path):
    read = 0
    for seed, rng in generators():
        record = {
            name: f"<{name}{''.join(rng.choices(' ,;水' + chr(34) + chr(10), k=3))}>"
            if rng.random() < 0.8
            else ""
            for name in rng.sample(TEXT_FIELDS, rng.randint(2, 4))
        }
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t")).writerows([record, record.values()])
        name, content = rng.choice([("a.csv", text.getvalue()), ("a.json", json.dumps(record))])
        (tmp_path / name).write_bytes(content.encode(rng.choice(ENCODINGS)))
        for sample in read_or_refuse(tmp_path / name):
            read += 1
            sent = "".join(message.content for message in sample.request.chat.messages)
            assert {key for key in record if record[key] not in sent} == sample.not_replayed, seed
    assert read
