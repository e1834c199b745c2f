"""Read texts from plain files, JSON lines and tables."""

import codecs
import csv
import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.names import listing
from freezecli.core.examples import Text

# The columns or keys that hold an example, in the order in which they are looked for.
COLUMNS = (
    ("messages",),
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
)
COLUMN_HINT = "Name the column with the examples `text`. A pair has `text_pair` too, and a chat has `messages`."
DELIMITERS = (",", ";", "\t", "|")
# For a table of one column, whose texts may hold any of the others without quotes.
NO_DELIMITER = "\x1f"
# A spreadsheet may have a title above its header.
MOST_LINES_ABOVE_HEADER = 20
FEWEST_ROWS_OF_A_TABLE = 3
MOST_CHARACTERS_IN_A_CELL = 1 << 24


def read_texts(path: Path) -> Iterator[Text]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        raise UsageError(f"{path} is JSON, which --data does not read", "Write one example a line, into a .jsonl file.")
    if suffix in (".jsonl", ".ndjson"):
        texts = _from_json_lines(path)
    elif suffix in (".csv", ".tsv"):
        texts = _from_table(path)
    else:
        texts = (Text(line.strip()) for line in _lines(path))
    return (text for text in texts if text.length)


def _lines(path: Path) -> Iterator[str]:
    hint = 'Save it as UTF-8: in a spreadsheet that is "CSV UTF-8". --data also takes pictures, sounds and input files.'
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise UsageError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 has", hint)
                yield line
    except UnicodeDecodeError as error:
        cause = f"the byte 0x{error.object[error.start]:02x} is of another encoding"
        if error.object.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "it is UTF-16"
        raise UsageError(f"{path} is not UTF-8 text: {cause}", hint) from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "Check the path and its permissions.") from error


def _from_json_lines(path: Path) -> Iterator[Text]:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            place = f"{path}:{number}"
            yield _from_json(_parsed(line, place), place)


def _parsed(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = 'Each line holds one whole example, as in {"text": "..."}.'
        raise UsageError(f"{place} is not JSON: {error.msg}", hint) from error


def _from_json(value: object, place: str) -> Text:
    match value:
        case dict():
            return _from_record({key.strip().lower(): part for key, part in value.items()}, place)
        case [str() as first, str() as second]:
            return Text(first.strip(), second.strip())
        case list():
            return _chat(value, place)
    return Text(_string(value, place))


def _known_columns(names: Collection[str]) -> tuple[str, ...]:
    for columns in COLUMNS:
        if all(column in names for column in columns):
            return columns
    return ()


def _chosen_columns(names: Collection[str], place: str) -> tuple[str, ...]:
    if columns := _known_columns(names):
        return columns
    if len(names) == 1:
        return tuple(names)
    raise UsageError(f"{place} has no column `text`, but {listing(list(names), 12) or 'none'}", COLUMN_HINT)


def _from_record(record: Mapping[str, object], place: str) -> Text:
    columns = _chosen_columns(record, place)
    first = record[columns[0]]
    if len(columns) == 2:
        return Text(_string(first, place), _string(record[columns[1]], place) or None)
    if columns == ("messages",) and isinstance(first, str) and first.strip():
        first = _parsed(first, place)  # a table's cell
    if isinstance(first, list):
        return _from_json(first, place)
    return Text(_string(first, place))


def _string(value: object, place: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UsageError(f"{place} holds {json.dumps(value):.40} where a text should be", COLUMN_HINT)
    return value.strip()


def _chat(messages: list[object], place: str) -> Text:
    turns = []
    for message in messages:
        match message:
            case {"role": str() as role, "content": content}:
                turns.append((role, _string(content, place)))
            case _:
                hint = 'A chat is a list like [{"role": "user", "content": "..."}], and a pair is a list of two texts.'
                raise UsageError(f"{place} holds a list that is neither a chat nor a pair", hint)
    return Text(messages=tuple(turns))


def _from_table(path: Path) -> Iterator[Text]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS_IN_A_CELL))
    lines = _lines(path)
    top = list(itertools.islice(lines, MOST_LINES_ABOVE_HEADER))
    if not any(line.strip() for line in top):
        return
    position, delimiter = _find_header(top)
    names = _names(top[position], delimiter)
    _chosen_columns([name for name in names if name], str(path))
    if len(names) == 1:
        delimiter = NO_DELIMITER
    body = itertools.chain(top[position + 1 :], lines)
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    quoting = "Put a text that holds the delimiter or a quote in double quotes, and double the quotes inside it."
    line_number = position + 2
    try:
        for row in rows:
            place = f"{path}:{line_number}"
            line_number = position + 2 + rows.line_num
            if any(cell.strip() for cell in row[len(names) :]):
                raise UsageError(f"{place} has {len(row)} cells, and the header has {len(names)}", quoting)
            if [cell.strip().lower() for cell in row] == names:
                continue  # the header again, where files were joined
            cells = itertools.zip_longest(names, row)
            yield _from_record({name: cell for name, cell in cells if name}, place)
    except csv.Error as error:
        raise UsageError(f"{path}:{line_number} is not CSV: {error}", quoting) from error


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line that names a column that we know, or else the first of all. And its delimiter."""
    for position, line in enumerate(lines):
        for delimiter in DELIMITERS:
            if _known_columns(_names(line, delimiter)):
                return position, delimiter
    filled = [position for position, line in enumerate(lines) if line.strip()]
    # Excel may state the delimiter in a line of its own.
    first, *others = [position for position in filled if not lines[position].startswith("sep=")] or filled
    widest = max(DELIMITERS, key=lambda delimiter: len(_names(lines[first], delimiter)))
    if len(_names(lines[first], widest)) == 1 and len(others) >= FEWEST_ROWS_OF_A_TABLE:
        for delimiter in DELIMITERS:
            widths = {len(_names(lines[position], delimiter)) for position in others}
            if len(widths) == 1 and widths != {1}:
                return others[0], delimiter  # the first line is a title, and not the name of an only column
    return first, widest


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]
