"""Prompt files, as editors, spreadsheets and data sets have them: text, JSON Lines, JSON, CSV, TSV and Parquet."""

import contextlib
import csv
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlserve.config import read_text
from rlserve.errors import ConfigError

_COLUMNS = ("prompt", "prompts", "caption", "text")  # the first of these that a file has is read
_NAMED = "named prompt, caption or text"
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # a table's header is looked for in this many lines, since a title may stand above it
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?(nan|inf)", re.IGNORECASE)
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n]) *"([^"]*(?:""[^"]*)*)" *(?![^\t\n])')

# verl's chats mark the place of each of a row's images. The pipelines that want "Picture 1: " write it themselves.
_IMAGE_TAG = r"(?:Picture \d+: ?)?<image>"
_OUTER_IMAGE_TAGS = re.compile(rf"\A(?:\s*{_IMAGE_TAG})+|(?:{_IMAGE_TAG}\s*)+\Z")
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

# One prompt, as text under "prompt", with its record's other fields as the file has them.
Row = dict[str, Any]


def read_rows(path: str | Path, numbers: bool = True) -> list[Row]:
    """The file's rows in order, without the space around each prompt. Without `numbers`, a table's cells stay text."""
    is_parquet = Path(path).suffix.lower() in (".parquet", ".pq")
    if not (rows := list(_from_parquet(path) if is_parquet else _from_text(path, numbers))):
        raise ConfigError(f"{path} holds no prompts")
    return rows


def _from_parquet(path: str | Path) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"reading {path} needs pyarrow: install it, or the extra rlserve[parquet]") from None
    try:
        # pyarrow would take a string such as s3://… for an address, and a prompt file is always local.
        with pyarrow.OSFile(str(path)) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)  # rows may hold pictures
            records = [record for batch in batches for record in batch.to_pylist()]
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ConfigError(f"can't read {path} as Parquet: {error}") from None
    for number, record in enumerate(records, 1):
        yield from _from_record(f"{path}, row {number}", record)


def _from_text(path: str | Path, numbers: bool) -> Iterable[Row]:
    text = read_text(path)
    if "\0" in text:
        raise ConfigError(f"{path} isn't a text file: save it as UTF-8 text, JSON Lines or CSV")
    # Joined files have a BOM in the middle. `splitlines` would also split a prompt at U+2028.
    lines = text.replace("\ufeff", "").rstrip("\x1a").split("\n")
    suffix = Path(path).suffix.lower()
    if not (first := next((line for line in lines if line.strip()), "")):
        return iter(())
    if suffix in (".jsonl", ".ndjson", ".json") or _is_record(first):
        return _from_json(path, lines)
    if suffix in (".csv", ".tsv") or _header(first, "\t"):  # Excel names its tab-separated files .txt
        rows = list(_from_table(path, lines))
        return _with_numbers(path, rows) if numbers and rows else rows
    return ({"prompt": line.strip()} for line in lines if line.strip())


def column_name(header: object) -> str:
    """One spelling for `Negative Prompt`, `NEGATIVE_PROMPT`, `negative-prompt` and `negativePrompt`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", str(header)).lower()))


def _column(names: Iterable[str]) -> int | None:
    plain = [name.strip().lower() for name in names]
    return next((plain.index(name) for name in _COLUMNS if name in plain), None)


def _is_record(line: str) -> bool:
    try:
        value = json.loads(line)
    except ValueError:
        return False
    return isinstance(value, dict) and _column(value) is not None


def _from_json(path: str | Path, lines: list[str]) -> Iterator[Row]:
    text = "\n".join(lines)
    decoder = json.JSONDecoder()
    value_start = re.compile(r"\S")
    end = 0  # of the last value
    number, counted = 1, 0  # a line number, and the position that it was counted up to
    while found := value_start.search(text, end):
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            # In JSON Lines, an unclosed record is only noticed where the next one starts, or at the file's end.
            unclosed = error.pos == len(text) or (found.group() == "{" and text.startswith("\n{", error.pos - 1))
            line = number if unclosed else error.lineno
            raise ConfigError(f"{path}, line {line}: not JSON: {error.msg.removesuffix(' at')}") from None
        if isinstance(value, list) and not is_chat(value):
            for item, record in enumerate(value, 1):
                yield from _from_record(f"{path}, item {item}", record)
        else:
            yield from _from_record(f"{path}, line {number}", value)


def _from_record(where: str, record: Any) -> Iterator[Row]:
    """The row of a prompt or of an object with one; a row for each item of an object's list of `prompts`."""
    others = dict(record) if isinstance(record, dict) else {"prompt": record}
    if (column := _column(others)) is None:
        raise ConfigError(f"{where}: no field is {_NAMED}; it has {', '.join(others) or 'none'}")
    field = list(others)[column]
    value = others.pop(field)
    if field.strip().lower() == "prompts" and isinstance(value, list) and not is_chat(value):
        for item, each in enumerate(value, 1):
            yield from (others | row for row in _from_record(f"{where}, item {item}", each))
        return
    prompt = value
    if is_chat(value):
        prompt = user_text(where, value)
        tags = sum(str(message["content"]).count("<image>") for message in value if message["role"] == "user")
        images = others.get("images") or others.get("image") or []
        if tags and tags != (count := len(images) if isinstance(images, list) else 1):
            raise ConfigError(f"{where}: the user message has {tags} <image> tags, and the column images has {count}")
    if not isinstance(prompt, str) or not prompt.strip():
        raise ConfigError(f"{where}: a prompt must be text, and not empty; got {json.dumps(prompt, default=repr)[:60]}")
    if _PRINTED_MESSAGES.match(prompt):
        raise ConfigError(f"{where}: the prompt is chat messages saved as text; keep them a list, in JSON or Parquet")
    yield others | {"prompt": prompt.strip()}


def is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in messages)


def user_text(where: str, messages: list[dict[str, Any]]) -> Any:
    """The text of a chat's only user message. System messages are left out: a pipeline applies its own template."""
    turns = [message for message in messages if message["role"] != "system"]
    if [turn["role"] for turn in turns] != ["user"]:
        roles = ", ".join(str(message["role"]) for message in messages)
        raise ConfigError(f"{where}: a chat must have one user message, besides system ones; it has {roles:.100}")
    content = turns[0]["content"]
    if not isinstance(content, list):
        content = [{"text": content}]
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    text = _OUTER_IMAGE_TAGS.sub("", "".join(map(str, texts)))
    if not all(isinstance(each, str) for each in texts) or re.search("<(image|video|audio)>", text):
        raise ConfigError(
            f"{where}: the user message must be text alone, with any <image> tags at its start or end; "
            f"got {json.dumps(texts, default=repr)[:60]}"
        )
    return text


def _header(line: str, delimiter: str) -> list[str] | None:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return cells if _column(cells) is not None else None
    return None


def _find_header(path: str | Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Gives the header's line number, the delimiter, and the header's cells."""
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


def _is_quoted_tsv(lines: list[str]) -> bool:
    """Whether quotes enclose cells, as a spreadsheet saves them, and aren't text, as in plain TSV.

    The whole table decides, from its header on, since a cell such as `"OPEN"` could be either.
    """
    text = "\n".join(lines)
    enclosed = _QUOTED_TSV_CELL.findall(text)
    if _QUOTED_TSV_CELL.search(lines[0]) or any('""' in cell for cell in enclosed):
        return True
    # Two stray quotes can seem to enclose the rows between them. A real cell of several lines leaves some line short.
    is_rectangular = len({line.count("\t") for line in lines if line.strip()}) == 1
    if is_rectangular and any("\t" in cell for cell in enclosed):
        return False
    return '"' not in _QUOTED_TSV_CELL.sub("", text)  # a spreadsheet encloses every cell that holds a quote


def _cells(
    path: str | Path, lines: list[str], above: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row below the header."""
    reader = csv.reader(
        (f"{line.rstrip(' ')}\n" for line in lines[above:]),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f'{path}, line {number}: {error}. Close each quoted cell, and write a quote inside one as ""'
        ) from None


def _from_table(path: str | Path, lines: list[str]) -> Iterator[Row]:
    above, delimiter, header = _find_header(path, lines)
    column = _column(header) or 0
    is_tsv = delimiter == "\t" or (len(header) == 1 and Path(path).suffix.lower() != ".csv")
    quoted = not is_tsv or _is_quoted_tsv(lines[above - 1 :])
    if len(header) == 1:
        delimiter = "\x1f"  # nothing separates cells, so a comma belongs to its prompt, quoted or not
    named = [i for i, cell in enumerate(header) if cell.strip()]
    for number, cells in _cells(path, lines, above, delimiter, quoted):
        if cells == header or not any(cell.strip() for cell in cells):
            continue
        if len(cells) <= named[-1] or any(cell.strip() for cell in cells[named[-1] + 1 :]):
            raise ConfigError(
                f"{path}, line {number}: the header has {named[-1] + 1} columns and this row {len(cells)}. "
                f"Quote a prompt that holds {delimiter!r}, and remove notes from the table"
            )
        if not cells[column].strip():
            raise ConfigError(f"{path}, line {number}: the {header[column].strip()} cell is empty")
        record: dict[str, str] = {}
        for i in named:
            record.setdefault(header[i].strip(), cells[i])
        yield from _from_record(f"{path}, line {number}", record)


def _with_numbers(path: str | Path, rows: list[Row]) -> list[Row]:
    """Converts each column that holds only numbers, unless that loses something. Its empty cells become None."""
    for name in [name for name in rows[0] if name.lower() not in _COLUMNS]:
        cells = [cell for row in rows if (cell := row[name].strip())]
        if not cells or not all(map(_NUMBER.fullmatch, cells)):
            continue
        if lossy := [cell for cell in cells if not _is_exact(cell)]:
            message = "%s: the column %s stays text, since %.40s wouldn't read back the same from a number"
            logging.getLogger("rlserve").warning(message, path, name, lossy[0])
        else:
            rows = [row | {name: json.loads(row[name].strip() or "null")} for row in rows]
    return rows


def _is_exact(cell: str) -> bool:
    """Whether Python prints the cell's number as the cell has it, and any JSON reader keeps it. 007 and 3.50 fail."""
    if re.fullmatch(r"-?\d{1,16}", cell):
        return str(int(cell)) == cell and abs(int(cell)) <= 2**53
    return str(float(cell)) == cell and math.isfinite(float(cell))
