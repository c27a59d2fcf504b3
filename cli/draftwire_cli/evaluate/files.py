"""Reads a file of prompts as editors, loggers and spreadsheets write them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftwire_cli.evaluate.samples import (
    COLUMN_NAMES,
    TEXT_NAMES,
    PromptsError,
    Sample,
    choose_name,
    name_of,
    sample_from,
)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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

# Each record and each row comes with the line that it starts on.
Records = Iterator[tuple[int, Any]]
Rows = list[tuple[int, list[str]]]


def _decode(data: bytes) -> str:
    """Returns a file's text with plain newlines, in whichever Unicode encoding it was saved."""
    if data.startswith(_BINARY_SIGNATURES):
        raise PromptsError(None, "it is a workbook or an archive; save it as CSV or JSON Lines")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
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
        except RecursionError:
            raise PromptsError(line, "it is nested too deeply") from None
        yield line, start, value
        start = after


def _json_records(text: str) -> Records:
    """Reads JSON Lines, a JSON array, or an object that holds a list of records."""
    values = list(_values(text, 0, len(text), _BLANK))
    if len(values) == 1:
        line, start, whole = values[0]
        if isinstance(whole, list) and not any(
            isinstance(item, dict) and "role" in item for item in whole
        ):
            values = list(_values(text, start + 1, text.rindex("]"), _BETWEEN_ITEMS))
        elif isinstance(whole, dict):
            lists = [value for key, value in whole.items() if name_of(key) in _LIST_NAMES]
            if len(lists) == 1 and isinstance(lists[0], list):
                values = [(line, start, item) for item in lists[0]]
    return ((line, value) for line, _, value in values)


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
            cells = [cell.strip() for cell in row]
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


def _table_records(text: str, delimiter: str, header_line: int) -> Records:
    """Reads the rows under a header as records."""
    (_, header), *rows = (
        row for row in _rows(text, delimiter, strict=True) if row[0] >= header_line
    )
    names = list(map(name_of, header))
    column = names.index(str(choose_name(header_line, names, "columns")))
    for line, cells in rows:
        if len(cells) > len(header):
            raise PromptsError(
                line, f"it has {len(cells)} cells under {len(header)} columns; quote the text"
            )
        # Two exports were joined, so the header comes again.
        if list(map(name_of, cells)) == names:
            continue
        if len(cells) <= column or not cells[column]:
            raise PromptsError(line, f'its "{header[column]}" cell is empty')
        named_cells = zip(names, cells, strict=False)
        yield line, {name: cell for name, cell in named_cells if name in COLUMN_NAMES and cell}


def _heads_a_table(text: str, delimiter: str, line: int) -> bool:
    """Returns whether `line` is a table's header, in a file that could also be plain text."""
    if delimiter == "\t" and "\t" in text:
        return True
    rows = _rows(text, delimiter, strict=False)
    first_line, first = rows[0]
    widths = {len(cells) for _, cells in rows[1:]}
    return line == first_line and len(first) > 1 and len(first) in widths


def _records(text: str, suffix: str) -> Records:
    """Reads the text as JSON, as a table, or else as one prompt on each line."""
    is_table = suffix in (".csv", ".tsv", ".tab")
    looks_like_json = re.match(r'[\s\ufeff]*(\{\s*"|\[\s*[{"\[])', text) and not is_table
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _json_records(text)
    # Excel can state the delimiter on the first line.
    stated = re.match(r"sep=(.)\n", text)
    header = _find_header(text, (stated[1],) if stated else _DELIMITERS)
    if header and (is_table or stated or _heads_a_table(text, *header)):
        return _table_records(text, *header)
    if is_table and text.strip():
        raise PromptsError(
            1, f"no column is called {', '.join(TEXT_NAMES[:-1])} or {TEXT_NAMES[-1]}"
        )
    lines = [
        (number, line.strip())
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip()
    ]
    return iter(lines[1:] if lines and name_of(lines[0][1]) == "prompt" else lines)


def read_samples(path: Path) -> list[Sample]:
    """Returns a file's prompts. Raises `PromptsError` at the first thing that is wrong or ambiguous."""
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise PromptsError(None, str(error)) from None
    samples = [sample_from(line, record) for line, record in _records(text, path.suffix.lower())]
    if not samples:
        raise PromptsError(None, "it has no prompts")
    return samples
