"""CSV, text and JSON files with a row for each image, as cells of text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lightning_tricks.data.classification.json_tables import json_rows
from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.pairing import ImageIndex, image_stem, parts
from lightning_tricks.storage.files import read_text

TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".jsonl"
# The labels of Open Images' nine million images have less.
MAX_TABLE_BYTES = 1_000_000_000
SAMPLED_ROWS = 400
SPACES = " "
DELIMITERS = ",", "\t", ";", "|", SPACES
_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES)
NAME_WITH_SPACES = re.compile(rf"(.*?(?:{_SUFFIX}))(?:\s+(.*))?", re.IGNORECASE)
IMAGE_HEADER = re.compile(r"id$|file|image|img|name|path|url|photo|picture", re.IGNORECASE)
LABEL_TITLE = re.compile(
    r"(true|gt|finding|image|img)?"
    r"(labels?|class(es)?|categor(y|ies)|targets?|tags?|choices?|breeds?|species|genres?|diagnosis"
    r"|dx|y)(names?|ids?|index|idx|num(ber)?)?"
)
#: What pandas and R call the column of row numbers.
UNNAMED = re.compile(r"(unnamed: ?\d+|index|#)?", re.IGNORECASE)
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?")
SCIENTIFIC = re.compile(r"-?\d\.?(\d*)[eE]\+(0?\d)")
YES = "1", "1.0", "true", "yes", "y", "x"
NO = "0", "0.0", "false", "no", "n"
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class Table:
    """A file whose rows name images.

    Attributes:
        path: The file.
        header: The names of the columns, or nothing if the file gives none.
        rows: Those that name an image.
        image_column: The position of the images' names.
        strays: The other rows below the header.
        given_labels: The titles that the user gave as `label_column`.
    """

    path: str
    header: list[str]
    rows: list[Row]
    image_column: int
    strays: list[Row] = field(default_factory=list)
    given_labels: Sequence[str] = ()

    @property
    def titles(self) -> list[str]:
        """The header, or else the columns' numbers from 1."""
        width = max((len(row.cells) for row in self.rows), default=0)
        return self.header or [str(number + 1) for number in range(width)]

    def values(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def distinct(self, column: int) -> set[str]:
        return {value.casefold() for value in set(self.values(column))} - {""}

    def is_one_hot(self, columns: Sequence[int]) -> bool:
        is_roboflows = self.path.endswith("_classes.csv")
        counts = (sum(row.cell(c).casefold() in YES for c in columns) for row in self.rows)
        return is_roboflows or all(count == 1 for count in counts)

    def column(self, title: str) -> int | None:
        folded = [own.casefold() for own in self.titles]
        return folded.index(title.casefold()) if title.casefold() in folded else None

    def place(self, row: Row) -> str:
        return f"{self.path}:{row.line}"


class UnreadableTableError(ValueError):
    """A file cannot be cut into rows."""


def clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).translate(INVISIBLE)
    cell = cell.strip().strip("\x1a")
    number = SCIENTIFIC.fullmatch(cell) if "E" in cell or "e" in cell else None
    # A spreadsheet's spelling of a whole number, unless it has dropped digits.
    if number and len(number[1]) >= int(number[2]) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell


def plain_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def has_image_suffix(cell: str) -> bool:
    return parts(cell)[-1].endswith(IMAGE_SUFFIXES)


def spread(items: Sequence[Row]) -> Sequence[Row]:
    return items[:: max(1, len(items) // SAMPLED_ROWS)]


def text_of(path: str | Path) -> str:
    if not Path(path).is_file():
        raise UnreadableTableError(f"{path} is not a plain file.")
    if Path(path).stat().st_size > MAX_TABLE_BYTES:
        raise UnreadableTableError(f"{path} is past the limit of {MAX_TABLE_BYTES:,} bytes.")
    try:
        return read_text(path)
    except ValueError as error:
        raise UnreadableTableError(str(error)) from error


def lines_of(path: str | Path) -> list[str]:
    return list(filter(None, map(clean, text_of(path).splitlines())))


def read_table(path: str, index: ImageIndex, image_column: str | None) -> Table | None:
    """Return the rows of a file, or None if they do not name images."""
    text = text_of(path)
    delimiter = None
    try:
        if path.lower().endswith((".json", ".jsonl")):
            header, records = json_rows(text, by_line=path.lower().endswith(".jsonl"))
            rows = [Row(line, list(map(clean, cells))) for line, cells in records]
            rows.insert(0, Row(0, header))
        else:
            delimiter = _delimiter(text, index)
            rows = list(_cut(text, delimiter))
    except (csv.Error, ValueError, RecursionError) as error:
        raise UnreadableTableError(f"{path} cannot be read: {error}") from error
    scores = _scores(spread(rows), index)
    if not scores:
        return None
    best = max(scores, key=scores.__getitem__)
    names = (row.cell(best) for row in rows)
    first = next((n for n, name in enumerate(names) if name in index or has_image_suffix(name)), 0)
    if delimiter == SPACES:
        rows[:first] = [_as_titles(row, len(rows[first].cells)) for row in rows[:first]]
    start = _header_row(rows, best, first)
    header = [] if start is None else rows[start].cells
    body = rows if start is None else rows[start + 1 :]
    # Files that were joined end to end repeat their header.
    table = Table(path, header, [row for row in body if row.cells != header], best)
    table.image_column = _image_column(table, index, scores, image_column)
    named = []
    for row in table.rows:
        if row.cell(table.image_column) in index:
            named.append(row)
        elif not row.cell(0).startswith("#"):
            table.strays.append(row)
    table.rows = named
    return table if named else None


def _cut(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    if delimiter == SPACES:
        rows = (Row(number, _cut_at_spaces(clean(line))) for number, line in enumerate(lines, 1))
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = (Row(reader.line_num, list(map(clean, cells))) for cells in reader)
    for row in rows:
        while row.cells and not row.cells[-1]:
            row.cells.pop()
        if row.cells:
            yield row


def _cut_at_spaces(line: str) -> list[str]:
    """Cut `<image> <label> <numbers>`, of which the first two may hold spaces themselves."""
    match = NAME_WITH_SPACES.fullmatch(line)
    words = [match[1], *(match[2] or "").split()] if match else line.split()
    numbers = 0
    while numbers < len(words) - 1 and NUMBER.fullmatch(words[-1 - numbers]):
        numbers += 1
    if numbers == len(words) - 1:
        return words
    # A name may end in a number or two, but four are a box.
    end = len(words) - 4 if numbers >= 4 else len(words)
    return [*words[:1], " ".join(words[1:end]), *words[end:]]


def _as_titles(row: Row, width: int) -> Row:
    """Cut a possible header at every space. CelebA's has no title for the images."""
    words = " ".join(row.cells).split()
    if len(words) == width - 1 > 1:
        words.insert(0, "image")
    return Row(row.line, words) if len(words) == width else row


def _delimiter(text: str, index: ImageIndex) -> str:
    """Return the delimiter that makes most cells name an image."""
    lines = text.splitlines()
    sample = lines[:: max(1, len(lines) // SAMPLED_ROWS)]

    def merit(delimiter: str) -> tuple[bool, int, bool]:
        rows = [row for line in sample for row in _cut(line[:10_000], delimiter)]
        is_cut = 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)
        return *max(_scores(rows, index).values(), default=(False, 0)), is_cut

    merits = {delimiter: merit(delimiter) for delimiter in DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    if merits[best][2]:
        return best
    # Few rows of a list of names are cut by anything, but those few may be the labelled ones.
    return next((d for d in DELIMITERS if d in text and merits[d] == merits[best]), best)


def _scores(rows: Sequence[Row], index: ImageIndex) -> dict[int, tuple[bool, int]]:
    """For each column that names images: whether it does so with suffixes, and how many."""
    found: Counter[int] = Counter()
    suffixed: Counter[int] = Counter()
    for column, cell in {pair for row in rows for pair in enumerate(row.cells) if pair[1]}:
        found[column] += cell in index
        suffixed[column] += has_image_suffix(cell)
    scores = {
        column: (2 * suffixed[column] >= len(rows), found[column]) for column in sorted(found)
    }
    return {
        column: (has_suffixes, count)
        for column, (has_suffixes, count) in scores.items()
        if has_suffixes or (count and 20 * count >= len(rows))
    }


def _header_row(rows: list[Row], column: int, first: int) -> int | None:
    """Find the header among the rows above the first image, such as titles and notes."""
    body = spread(rows[first:])
    values = {pair for row in body for pair in enumerate(row.cells)}
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    above = [n for n in range(first) if len(rows[n].cells) >= min(width, 2)]
    titled = [n for n in above if IMAGE_HEADER.search(rows[n].cell(column))]
    # The row of a missing image repeats a label of the rows below it.
    fresh = [n for n in above if values.isdisjoint(enumerate(rows[n].cells))]
    whole = [n for n in fresh if len(rows[n].cells) >= width]
    for candidates in [n for n in titled if n in whole], whole, titled:
        wordy = [n for n in candidates if not re.search(r"\d\d", rows[n].cell(column))]
        if wordy:
            return wordy[-1]
    return None


def _image_column(
    table: Table, index: ImageIndex, scores: dict[int, tuple[bool, int]], given: str | None
) -> int:
    if given is not None:
        column = table.column(given)
        if column is None:
            raise ValueError(f"{table.path} has no image_column {given!r}, only {table.titles}.")
        return column
    titles = dict(enumerate(table.titles))
    has_suffixes, most = max(scores.values())
    close = [c for c, score in scores.items() if score >= (has_suffixes, 0.8 * most)]
    close = [c for c in close if not UNNAMED.fullmatch(titles.get(c, ""))] or close
    close = [c for c in close if not LABEL_TITLE.fullmatch(plain_title(titles.get(c, "")))] or close
    if len(close) == 1:
        return close[0]
    # In a sample, a column of widths or ages may differ as often as the names do.
    counts = {c: sum(name in index for name in set(table.values(c))) for c in close}
    close = [c for c in close if counts[c] >= 0.8 * max(counts.values())]
    stems = {tuple(map(image_stem, table.values(column))) for column in close}
    if len(stems) > 1 and len(table.rows) > 2:
        raise UnreadableTableError(
            f"In {table.path}, the columns {[titles.get(c) for c in close]} could each name the "
            "images. Choose with `image_column`."
        )
    if len(stems) > 1:
        return next((c for c in close if IMAGE_HEADER.search(titles.get(c, ""))), close[0])
    return max(close, key=lambda column: len(table.rows[0].cell(column)) if table.rows else 0)
