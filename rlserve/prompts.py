"""Prompt files, as editors and spreadsheets save them: text, JSON Lines, JSON and CSV."""

from __future__ import annotations

import contextlib
import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlserve.config import read_text
from rlserve.errors import ConfigError

_COLUMNS = ("prompt", "prompts", "caption", "text")  # the first of these that a file has is read
_NAMED = "named prompt, caption or text"
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may stand above a table's header
_DIALECT: dict[str, Any] = {"skipinitialspace": True, "strict": True}


def read_prompts(path: str | Path) -> list[str]:
    """The file's prompts in order, without the space around them. Blank lines are skipped."""
    text = read_text(path)
    if "\0" in text:
        raise ConfigError(f"{path} isn't a text file: save it as UTF-8 text, JSON Lines or CSV")
    # Joined files have a BOM in the middle. `splitlines` would also split a prompt at U+2028.
    lines = text.replace("\ufeff", "").rstrip("\x1a").split("\n")
    suffix = Path(path).suffix.lower()
    first = next((line for line in lines if line.strip()), "")
    if suffix in (".jsonl", ".ndjson", ".json") or _is_record(first):
        found = _from_json(path, lines)
    elif suffix in (".csv", ".tsv") or _header(first, "\t"):  # Excel names its tab-separated files .txt
        found = _from_table(path, lines)
    else:
        found = iter(lines)
    if not (prompts := [prompt.strip() for prompt in found if prompt.strip()]):
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _column(names: Iterable[str]) -> int | None:
    plain = [name.strip().lower() for name in names]
    return next((plain.index(name) for name in _COLUMNS if name in plain), None)


def _is_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except ValueError:
        return False
    return isinstance(value, dict) and _column(value) is not None


def _from_json(path: str | Path, lines: list[str]) -> Iterator[str]:
    text, decoder, end = "\n".join(lines), json.JSONDecoder(), 0
    number, counted, value_start = 1, 0, re.compile(r"\S")
    while found := value_start.search(text, end):
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            line = error.lineno if found.group() == "[" else number  # an unclosed record is noticed on the next
            raise ConfigError(f"{path}, line {line}: not JSON: {error.msg.removesuffix(' at')}") from None
        if isinstance(value, list):
            yield from (_from_record(f"{path}, item {i}", each) for i, each in enumerate(value, 1))
        else:
            yield _from_record(f"{path}, line {number}", value)


def _from_record(where: str, record: Any) -> str:
    if isinstance(record, dict):
        if (column := _column(record)) is None:
            raise ConfigError(f"{where}: no field is {_NAMED}; it has {', '.join(record) or 'none'}")
        record = list(record.values())[column]
    if not isinstance(record, str) or not record.strip():
        raise ConfigError(f"{where}: a prompt must be text, and not empty; got {json.dumps(record)[:60]}")
    return record


def _header(line: str, delimiter: str) -> list[str] | None:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return cells if _column(cells) is not None else None
    return None


def _find_header(path: str | Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line number, the delimiter, and its cells."""
    found = [
        (number, delimiter, cells)
        for number, line in enumerate(lines[:_TITLE_LINES], 1)
        for delimiter in _DELIMITERS
        if (cells := _header(line, delimiter))
    ]
    if not found:
        raise ConfigError(
            f"{path}, line 1: no column is {_NAMED}. Add a header, or save one prompt a line in a .txt file"
        )
    # A title may itself read "Prompts", so the header is the first line that names the most columns.
    return max(found, key=lambda each: (sum(bool(cell.strip()) for cell in each[2]), len(each[2])))


def _rows(path: str | Path, lines: list[str], above: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((f"{line.rstrip(' ')}\n" for line in lines[above:]), delimiter=delimiter, **_DIALECT)
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f'{path}, line {number}: {error}. Close each quoted cell, and write a quote inside one as ""'
        ) from None


def _from_table(path: str | Path, lines: list[str]) -> Iterator[str]:
    above, delimiter, header = _find_header(path, lines)
    column = _column(header) or 0
    if len(header) == 1:
        delimiter = "\x1f"  # nothing separates cells, so a comma belongs to its prompt, quoted or not
    named = [i for i, cell in enumerate(header) if cell.strip()]
    for number, cells in _rows(path, lines, above, delimiter):
        if cells == header or not any(cell.strip() for cell in cells):
            continue
        if len(cells) <= named[-1] or any(cell.strip() for cell in cells[named[-1] + 1 :]):
            raise ConfigError(
                f"{path}, line {number}: the header has {named[-1] + 1} columns and this row {len(cells)}. "
                f"Quote a prompt that holds {delimiter!r}, and remove notes from the table"
            )
        if not cells[column].strip():
            raise ConfigError(f"{path}, line {number}: the {header[column].strip()} cell is empty")
        yield cells[column]
