"""Which columns of a table hold the labels."""

import re
from collections.abc import Sequence

from lightning_tricks.data.classification.split_columns import split_columns
from lightning_tricks.data.classification.tables import (
    LABEL_TITLE,
    NO,
    NUMBER,
    UNNAMED,
    YES,
    Table,
    plain_title,
)

#: What Label Studio writes beside the labels.
BOOKKEEPING = "id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"


def candidate_columns(table: Table) -> list[int]:
    """Return the columns that could hold labels."""
    titles = list(map(plain_title, table.titles))
    taken = table.image_column, *split_columns(table)
    columns = [c for c in range(len(titles)) if c not in taken and table.distinct(c)]
    if "annotationid" in titles:
        columns = [c for c in columns if titles[c] not in BOOKKEEPING]
    return [c for c in columns if LABEL_TITLE.fullmatch(titles[c]) or not _only_counts(table, c)]


def _only_counts(table: Table, column: int) -> bool:
    """Tell whether a column numbers or names the rows, and so tells no class."""
    title = table.titles[column]
    if table.header and (UNNAMED.fullmatch(title) or plain_title(title) == "id"):
        return len(table.distinct(column)) == len(table.rows)
    return len(table.rows) > 20 and len(table.distinct(column)) == len(table.rows)


def are_indicators(table: Table, columns: Sequence[int]) -> bool:
    """Tell whether each of several columns says yes or no for a class of its own."""
    values = set().union(*(table.distinct(column) for column in columns))
    return len(columns) > 1 and (values <= {*YES, *NO} or values == {"1", "-1"})


def has_label_title(table: Table) -> bool:
    return any(LABEL_TITLE.fullmatch(plain_title(title)) for title in table.header)


def given_columns(table: Table, titles: Sequence[str]) -> list[int]:
    columns = []
    for title in titles:
        column = table.column(title)
        if column is None:
            raise ValueError(f"{table.path} has no label_column {title!r}, only {table.titles}.")
        columns.append(column)
    return columns


def find_label_columns(table: Table) -> list[int]:
    """Return the one column of labels, or one for each class, or none. Ask if that is unclear."""
    columns = candidate_columns(table)
    titled = [c for c in columns if LABEL_TITLE.fullmatch(plain_title(table.titles[c]))]
    if are_indicators(table, columns) and (not titled or table.is_one_hot(columns)):
        return columns
    if titled and all(are_synonyms(table.values(titled[0]), table.values(c)) for c in titled):
        return [next((c for c in titled if not _is_numeric(table, c)), titled[0])]
    if len(columns) <= 1:
        return columns
    marked = [] if titled else _marked_columns(table, columns)
    if marked:
        return marked
    # Tiny-ImageNet follows the label with a box.
    numeric = [_is_numeric(table, column) for column in columns]
    if not table.header and numeric == [False, True, True, True, True]:
        return columns[:1]
    choices = [table.titles[column] for column in titled or columns]
    raise ValueError(
        f"In {table.path}, the labels could be in any of the columns {choices}. Choose one with "
        "`label_column`, or list one for each class."
    )


def _marked_columns(table: Table, columns: Sequence[int]) -> list[int]:
    """Return the columns of yes and no, if they outnumber the others and those hold only text."""
    marks = {*YES, *NO, ""}
    counts = {c: sum(value.casefold() in marks for value in table.values(c)) for c in columns}
    marked = [
        c for c in columns if table.distinct(c) & marks and 4 * counts[c] > 3 * len(table.rows)
    ]
    others = [column for column in columns if column not in marked]
    if len(marked) <= max(1, len(others)) or any(_has_numbers(table, c) for c in others):
        return []
    for row in table.rows:
        for column in marked:
            if row.cell(column).casefold() not in marks:
                raise ValueError(
                    f"{table.place(row)} says {row.cell(column)!r} for {table.titles[column]!r}, "
                    "and neither 0 nor 1. Mend it, or choose other columns with `label_column`."
                )
    return marked


def _has_numbers(table: Table, column: int) -> bool:
    return any(re.fullmatch(r"[\d.,e+-]+", value) for value in table.distinct(column))


def _is_numeric(table: Table, column: int) -> bool:
    return all(map(NUMBER.fullmatch, table.distinct(column)))


def are_synonyms(first: Sequence[object], second: Sequence[object]) -> bool:
    """Tell whether two columns group the rows alike."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
