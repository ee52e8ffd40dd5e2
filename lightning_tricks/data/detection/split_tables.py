"""Tables that state a split, in a column or by their own name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from lightning_tricks.data.classification.label_rows import LabelFile
from lightning_tricks.data.classification.tables import (
    IMAGE_HEADER,
    Table,
    UnreadableTableError,
    has_image_suffix,
    read_table,
    text_of,
)
from lightning_tricks.data.detection.formats.documents import MAX_TEXT_BYTES, check_size, parse_json
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.split_names import split_of
from lightning_tricks.storage.files import read_text

SETTLE_SPLIT = "Mend or remove it, or give the splits with --data.lists or --data.annotations."
JSON_NAME = re.compile(r"(.*[\W_])?splits?\.json", re.IGNORECASE)
OUTPUT_NAME = re.compile(r"submission|predict|result", re.IGNORECASE)
#: A table without any of these near its start has no column of splits, and is not parsed.
SPLIT_HINT = re.compile(r"split|train|val|test|dev|hold|held", re.IGNORECASE)
HINTED_CHARACTERS = 10_000


def stated_splits(layout: Layout, sources: Collection[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each table's path with a split, and the names that it puts in that split.

    The names of the annotation files, `sources`, are a sign of their own.
    """
    for path in dict.fromkeys([*layout.files, *layout.sources]):
        if JSON_NAME.fullmatch(Path(path).name) and path not in sources:
            yield from _lists_in_json(layout, path)
        if not path.lower().endswith((".csv", ".tsv")):
            continue
        is_source = path in sources
        if not is_source and OUTPUT_NAME.search(Path(path).name):
            continue
        named_split = None if is_source else split_of(Path(path).name)
        try:
            if not (named_split or SPLIT_HINT.search(text_of(path), 0, HINTED_CHARACTERS)):
                continue
            names = _names_by_split(read_table(path, layout.index, None), named_split)
        except ValueError as error:
            if named_split or not isinstance(error, UnreadableTableError) or _says_split(path):
                layout.doubt(f"{path} may state the split. {error}", SETTLE_SPLIT)
            continue
        for split in names:
            yield path, split, list(dict.fromkeys(names[split]))


def _lists_in_json(layout: Layout, path: str) -> Iterator[tuple[str, str, list[str]]]:
    content = parse_json(read_text(check_size(path, MAX_TEXT_BYTES)), path)
    lists = content.items() if isinstance(content, dict) else ()
    found = [(split, names) for key, names in lists if (split := split_of(key))]
    if not found or not all(
        isinstance(names, list) and all(isinstance(name, str) for name in names)
        for _, names in found
    ):
        layout.doubt(f"{path} may state the split, but not as lists of names.", SETTLE_SPLIT)
        return
    for split, names in found:
        yield path, split, names


def _says_split(path: str) -> bool:
    """Tell whether a file that cannot be parsed has that word in its name or its first line."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        header = file.readline(HINTED_CHARACTERS)
    return b"split" in header.lower() or "split" in Path(path).name.lower()


def _names_by_split(table: Table | None, named_split: str | None) -> dict[str, list[str]]:
    if table is None:
        return {}
    splits = LabelFile(table).splits()
    if not any(splits) and _lists_images(table):
        splits = [named_split] * len(splits)
    names = defaultdict(list)
    for name, split in zip(table.values(table.image_column), splits, strict=True):
        if split:
            names[split].append(name)
    return names


def _lists_images(table: Table) -> bool:
    """Tell a list from a log, whose epochs may be numbered like the images."""
    if len(table.titles) == 1 or IMAGE_HEADER.search(table.titles[table.image_column]):
        return True
    return has_image_suffix(table.rows[0].cell(table.image_column))
