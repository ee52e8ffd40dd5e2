"""The columns of a table that say which split a row belongs to."""

import re
from pathlib import Path

from lightning_tricks.data.classification.tables import (
    LABEL_TITLE,
    NO,
    YES,
    Row,
    Table,
    lines_of,
    plain_title,
)
from lightning_tricks.data.split_names import HELD_OUT, SPLIT_OF_WORD, SPLITS, split_of

#: A column or file with such a word in its name divides the images.
DIVISION = re.compile(r"(?<![a-z])(split|partition)s?(?![a-z])", re.IGNORECASE)
#: These titles may also mean something else, so their values decide.
VAGUE_TITLES = "set", "subset", "dataset", "usage", "phase"
_WORDS = "|".join(word for word, split in SPLIT_OF_WORD.items() if split in SPLITS)
#: The title of a column that says yes or no for one split.
FLAG = re.compile(rf"(is|in|for|usedfor|usefor)?({_WORDS})(image|img|sample|set|data|split|flag)?")
MAX_SPELLINGS = 10
CUB_SPLIT = "train_test_split.txt"


def _flagged_split(table: Table, column: int) -> str | None:
    match = FLAG.fullmatch(plain_title(table.titles[column]))
    if match and (match[1] == "is" or _says_yes_or_no(table, column)):
        return SPLIT_OF_WORD[match[2]]
    return None


def _says_yes_or_no(table: Table, column: int) -> bool:
    values = table.distinct(column)
    return bool(values) and values <= {*YES, *NO}


def _names_splits(table: Table, column: int) -> bool:
    title = table.titles[column]
    values = set(table.values(column)) - {""}
    if not values or len(values) > MAX_SPELLINGS:
        return bool(values) and plain_title(title) == "split"
    splits = set(map(split_of, values))
    if DIVISION.search(title) and not _flagged_split(table, column):
        return True
    if plain_title(title) in VAGUE_TITLES and any(splits):
        return True
    if plain_title(title) in ("set", "subset") and values <= {"0", "1", "2", "3"}:
        return True
    return None not in splits and (len(splits) > 1 or table.distinct(column) == {"train"})


def split_columns(table: Table) -> list[int]:
    """Return the column that names each row's split, or those that say yes or no for one each."""
    titles = table.titles
    given = [table.column(title) for title in table.given_labels]
    others = [c for c in range(len(titles)) if c != table.image_column and c not in given]
    free = [c for c in others if not LABEL_TITLE.fullmatch(plain_title(titles[c]))]
    named = next((column for column in free if _names_splits(table, column)), None)
    if named is not None:
        return [named]
    flags = [column for column in free if _flagged_split(table, column)]
    bare = [column for column in flags if plain_title(titles[column]) in SPLIT_OF_WORD]
    if not bare:
        return flags
    # `train` may be a class beside `bus`, and `valid` may mean that a row is sound.
    classes = [c for c in free if c not in flags and _says_yes_or_no(table, c)]
    has_labels = bool(given) or free != others
    if classes and not has_labels:
        if table.is_one_hot(classes + bare):
            return [column for column in flags if column not in bare]
        raise _doubt(table, bare[0], "a class", "List the classes' columns as `label_column`")
    for column in bare:
        marked = sum(value.casefold() in YES for value in table.values(column))
        if plain_title(titles[column]) == "valid" and 2 * marked > len(table.rows):
            raise _doubt(table, column, "sound rows", "Call it `is_valid` if it is the split")
    return flags


def _doubt(table: Table, column: int, other: str, remedy: str) -> ValueError:
    return ValueError(
        f"In {table.path}, the column {table.titles[column]!r} could mark a split or {other}. "
        f"{remedy}, or give it another name."
    )


def row_splits(table: Table, own: str | None) -> list[str | None]:
    """Return each row's split. `own` is that of the whole file, if its name gives one."""
    columns = split_columns(table)
    if not columns:
        return [own] * len(table.rows)
    flags = {column: _flagged_split(table, column) for column in columns}
    unmarked = "train"
    if own in HELD_OUT:
        unmarked = own
    elif "train" in flags.values():
        unmarked = "val" if own == "trainval" or "test" in flags.values() else "test"
    splits: list[str | None] = []
    for row in table.rows:
        said = {_said(table, row, column, flag) for column, flag in flags.items()}
        splits.append(
            next((s for s in ("test", "val", "train", "trainval") if s in said), unmarked)
        )
    return splits


def _said(table: Table, row: Row, column: int, flag: str | None) -> str | None:
    value = row.cell(column)
    if flag and value.casefold() in YES + NO:
        return flag if value.casefold() in YES else None
    split = split_of(value)
    if split is None:
        raise ValueError(
            f"{table.place(row)}: the column {table.titles[column]!r} says {value!r}, which is no "
            f"split. Write {'yes or no' if flag else 'train, val or test'}, or give the column "
            "another name."
        )
    return split


def read_cub_split(path: str) -> Table | None:
    """Read CUB-200's split, whose rows mean the images by their numbers in `images.txt`."""
    legend = Path(path).with_name("images.txt")
    if Path(path).name != CUB_SPLIT or not legend.is_file():
        return None
    names = dict(line.partition(" ")[::2] for line in lines_of(legend))
    rows = []
    for line, text in enumerate(lines_of(path), 1):
        number, _, flag = text.partition(" ")
        if number not in names:
            return None
        rows.append(Row(line, [names[number], flag]))
    return Table(path, ["image", "is_training_image"], rows, 0) if rows else None
