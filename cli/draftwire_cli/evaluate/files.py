"""Reads a file of prompts as editors, loggers and spreadsheets write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from draftwire_cli.evaluate.records import (
    COLUMN_NAMES,
    PROMPT_NAMES,
    TEXT_NAMES,
    EmptyRecordError,
    PromptsError,
    Record,
    choose_name,
    fields_of,
    name_of,
)
from draftwire_cli.evaluate.samples import Sample, sample_from

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# The first bytes of zip (xlsx), OLE (xls), Parquet and gzip files.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")
_DELIMITERS = (",", ";", "\t")
# A table's header may follow a title, but must be among this many rows that are not blank.
_HEADER_WITHIN = 10
# Files that were joined have a byte-order mark at each seam.
_BLANK = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# A JSON file may be one object that holds its records under one of these names.
_LIST_NAMES = ("prompts", "requests", "data")

# Each row comes with the line that it starts on.
Rows = list[tuple[int, list[str]]]


def _decode(data: bytes) -> str:
    """Returns a file's text with plain newlines, in whichever Unicode encoding it was saved."""
    if data.startswith(_BINARY_SIGNATURES):
        raise PromptsError(None, "it is a workbook or an archive; save it as CSV or JSON Lines")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise PromptsError(line, "it is not UTF-8 or UTF-16; save the file as UTF-8") from None
    text = re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")
    if "\0" in text:
        raise PromptsError(
            text.count("\n", 0, text.index("\0")) + 1, "it has a NUL, so it is not text"
        )
    return text


def _values(
    text: str, start: int, end: int, gap: re.Pattern[str]
) -> Iterator[tuple[int, int, Any]]:
    """Yields the line, offset and value of each JSON value in a range, skipping `gap` between them."""
    decoder = json.JSONDecoder()
    line = 1
    counted = 0
    while True:
        if skipped := gap.match(text, start):
            start = skipped.end()
        if start >= end:
            return
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, after = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = "" if error.lineno == line else f" on line {error.lineno}"
            raise PromptsError(line, f"it is not JSON: {error.msg}{where}") from None
        except ValueError as error:
            # Python limits the digits of an integer.
            raise PromptsError(line, f"it cannot be read: {error}") from None
        except RecursionError:
            raise PromptsError(line, "it is nested too deeply") from None
        yield line, start, value
        start = after


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and not _has_prompt(value)


def _has_prompt(fields: dict[str, Any]) -> bool:
    # "text" can also be a turn's content.
    return any(name_of(key) in PROMPT_NAMES and key != "text" for key in fields)


def _json_records(text: str) -> Iterator[Record]:
    """Reads JSON Lines, a JSON array, or an object that holds a list of records."""
    values = list(_values(text, 0, len(text), _BLANK))
    if len(values) == 1:
        line, start, whole = values[0]
        # An array of turns is one conversation.
        if isinstance(whole, list) and not any(map(_is_turn, whole)):
            values = list(_values(text, start + 1, text.rindex("]"), _BETWEEN_ITEMS))
        elif isinstance(whole, dict) and not _has_prompt(whole):
            shared = fields_of(line, whole.items())
            names = [name for name in _LIST_NAMES if isinstance(shared.get(name), list)]
            if len(names) == 1:
                items = shared.pop(names[0])
                return (Record(line, item, shared) for item in items)
    return (Record(line, value) for line, _, value in values)


def _trimmed(cell: str) -> str:
    """Removes a cell's padding. A cell of several lines was quoted, so its whitespace is meant."""
    return cell if "\n" in cell and cell.strip() else cell.strip()


def _rows(text: str, delimiter: str, strict: bool) -> Rows:
    """Returns the rows that are not blank, without their trailing empty cells."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    rows = []
    line = 1
    try:
        for row in reader:
            cells = list(map(_trimmed, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise PromptsError(line, f"its quotes do not match: {error}") from None
    return rows


def _find_header(text: str, delimiters: tuple[str, ...]) -> tuple[str, int] | None:
    """Returns the delimiter and the line of the widest early row that names a prompt column."""
    candidates = []
    for preference, delimiter in enumerate(delimiters):
        rows = _rows(text, delimiter, strict=False)
        for line, cells in rows[:_HEADER_WITHIN]:
            if any(name_of(cell) in TEXT_NAMES for cell in cells):
                # With one column, the right delimiter is the one that leaves every row whole.
                overflow = sum(len(row) > len(cells) for row_line, row in rows if row_line > line)
                is_title = cells == rows[0][1] and len(cells) == 1 and overflow > 0
                width = 0 if is_title else sum(map(bool, cells))
                mostly_overflows = overflow > len(rows) / 2
                rank = (mostly_overflows, -width, overflow, line, preference)
                candidates.append((rank, delimiter, line))
    return min(candidates)[1:] if candidates else None


def _table_records(text: str, delimiter: str, header_line: int) -> Iterator[Record]:
    """Reads the rows under a header as records."""
    (_, header), *rows = (
        row for row in _rows(text, delimiter, strict=True) if row[0] >= header_line
    )
    names = list(map(name_of, header))
    # This refuses a header in which two columns could be the prompt.
    choose_name(header_line, [name for name in names if name in COLUMN_NAMES], "columns")
    for line, cells in rows:
        if len(cells) > len(header):
            raise PromptsError(
                line, f"it has {len(cells)} cells under {len(header)} columns; quote the text"
            )
        # Two exports were joined, so the header comes again.
        if list(map(name_of, cells)) == names:
            continue
        named_cells = list(zip_longest(names, cells, fillvalue=""))
        fields = fields_of(line, (pair for pair in named_cells if pair[0] in COLUMN_NAMES))
        others = [
            name or f"column {number}"
            for number, (name, cell) in enumerate(named_cells, start=1)
            # A number is an id or a score, and no part of a prompt.
            if name not in COLUMN_NAMES and any(map(str.isalpha, cell))
        ]
        yield Record(line, fields, part="cell", other_columns=others)


def _heads_a_table(text: str, delimiter: str, line: int) -> bool:
    """Returns whether `line` is a table's header, in a file that could also be plain text."""
    if delimiter == "\t" and "\t" in text:
        return True
    rows = _rows(text, delimiter, strict=False)
    first_line, first = rows[0]
    widths = {len(cells) for _, cells in rows[1:]}
    return line == first_line and len(first) > 1 and len(first) in widths


def _records(text: str, suffix: str) -> Iterator[Record]:
    """Reads the text as JSON, as a table, or else as one prompt on each line."""
    is_table = suffix in (".csv", ".tsv", ".tab")
    looks_like_json = re.match(r'[\s\ufeff]*(\{\s*"|\[\s*[{"\[])', text) and not is_table
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _json_records(text)
    # Excel can state the delimiter on the first line.
    stated = re.match(r"sep=([^\"\n ])\n", text)
    header = _find_header(text, (stated[1],) if stated else _DELIMITERS)
    if header and (is_table or stated or _heads_a_table(text, *header)):
        return _table_records(text, *header)
    if is_table and text.strip():
        raise PromptsError(
            1, f"no column is called {', '.join(TEXT_NAMES[:-1])} or {TEXT_NAMES[-1]}"
        )
    lines = [
        Record(number, line.strip())
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip()
    ]
    has_header = lines and name_of(lines[0].value) == "prompt"
    return iter(lines[1:] if has_header else lines)


def read_samples(
    path: Path, on_gap: Callable[[EmptyRecordError], None] | None = None
) -> list[Sample]:
    """Returns a file's prompts. Raises `PromptsError` at the first thing that is wrong or ambiguous.

    With `on_gap`, a record whose prompt is empty is passed to it and skipped, unless all are empty.
    """
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise PromptsError(None, str(error)) from None
    samples = []
    first_gap = None
    for record in _records(text, path.suffix.lower()):
        try:
            samples.append(sample_from(record))
        except EmptyRecordError as gap:
            if on_gap is None:
                raise
            on_gap(gap)
            first_gap = first_gap or gap
    if not samples:
        raise first_gap or PromptsError(None, "it has no prompts")
    return samples
