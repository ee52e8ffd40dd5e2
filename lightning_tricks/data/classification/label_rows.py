"""Pairing the rows of label files with images, and gathering them into splits."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_tricks.data.classification.columns import are_indicators
from lightning_tricks.data.classification.label_cells import Names, parse_cells
from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.classification.split_columns import row_splits
from lightning_tricks.data.classification.tables import NO, YES, Row, Table
from lightning_tricks.data.folders import class_name
from lightning_tricks.data.pairing import ImageIndex, Mention, folder_of

#: Roboflow's column for images of no class.
ROBOFLOWS_NONE = "Unlabeled"


@dataclass(eq=False)
class LabelFile:
    """A table as it is to be read.

    Attributes:
        table: Its rows.
        split: What the user or its name says, if anything.
        is_placed: Whether the user said so.
        columns: Those that hold labels. Without any, each image's folder is its class.
    """

    table: Table
    split: str | None = None
    is_placed: bool = False
    columns: list[int] = field(default_factory=list)

    @property
    def has_indicators(self) -> bool:
        return are_indicators(self.table, self.columns)

    @property
    def indicated_classes(self) -> dict[int, str]:
        header = self.table.header
        titles = {c: header[c] if header else str(n) for n, c in enumerate(self.columns)}
        return {column: title for column, title in titles.items() if title != ROBOFLOWS_NONE}

    def splits(self) -> list[str | None]:
        """Return the split that the file gives each row."""
        if self.is_placed:
            return [self.split] * len(self.table.rows)
        return row_splits(self.table, self.split)

    def images(self, index: ImageIndex, strict: bool = True) -> list[str | None]:
        """Return each row's image. Unless `strict`, a name that fits several gives None."""
        table = self.table
        names = table.values(table.image_column)
        mentions = []
        for row, name, split in zip(table.rows, names, self.splits(), strict=True):
            # Of namesakes, a row means the one in the folder of its own split.
            source = table.path if split == self.split else f"{folder_of(table.path)}/{split}.csv"
            fitting = index.candidates(name, source)
            if len(fitting) > 1:
                fitting = _in_folder_of(row, fitting) or fitting
            mentions.append(Mention(name, source, fitting))
        found = index.without_strays(mentions)
        for row, name, fitting in zip(table.rows, names, found, strict=True):
            if len(fitting) > 1 and strict:
                raise ValueError(
                    f"{table.place(row)}: {name} could mean {fitting[0]} or {fitting[1]}. Name the "
                    "folder of the images with `images`, or write the folder before each name."
                )
        return [fitting[0] if len(fitting) == 1 else None for fitting in found]


def _in_folder_of(row: Row, images: list[str]) -> list[str]:
    return [image for image in images if folder_of(image).rpartition("/")[2] in row.cells]


@dataclass
class Labelled:
    """What one row says of an image."""

    image: str | None
    written: str
    classes: Names
    split: str | None
    table: Table
    row: Row

    @property
    def place(self) -> str:
        return self.table.place(self.row)


def read_rows(
    files: Sequence[LabelFile], index: ImageIndex, options: LayoutOptions
) -> Iterator[Labelled]:
    """Yield the rows of all files, whose cells are read by one rule."""
    places: dict[str, str] = {}
    title = ""
    for file in files:
        _refuse_long_rows(file.table)
        for column in [] if file.has_indicators else file.columns:
            title = title or file.table.titles[column]
            for row in file.table.rows:
                if row.cell(column) not in places:
                    places[row.cell(column)] = file.table.place(row)
    parsed = parse_cells(places, title, options)
    for file in files:
        table = file.table
        images = file.images(index)
        if file.has_indicators:
            classes = _indicated(file)
        elif file.columns:
            classes = [
                tuple(dict.fromkeys(n for c in file.columns for n in parsed[row.cell(c)]))
                for row in table.rows
            ]
        else:
            classes = [(class_name(Path(image).parent),) if image else () for image in images]
        for row, image, names, split in zip(
            table.rows, images, classes, file.splits(), strict=True
        ):
            yield Labelled(image, row.cell(table.image_column), names, split, table, row)
        for row in table.strays:
            yield Labelled(None, row.cell(table.image_column), (), file.split, table, row)


def _refuse_long_rows(table: Table) -> None:
    for row in table.rows:
        if table.header and len(row.cells) > len(table.header):
            raise ValueError(
                f"{table.place(row)} has {len(row.cells)} cells, and the header has "
                f"{len(table.header)}. Put quotes around a cell that holds the delimiter."
            )


def _indicated(file: LabelFile) -> list[Names]:
    table = file.table
    titles = file.indicated_classes
    if len(set(titles.values())) < len(titles):
        raise ValueError(f"{table.path} has two columns for one class: {list(titles.values())}.")
    writes_no = any(row.cell(c).casefold() in NO for row in table.rows for c in titles)
    found = []
    for row in table.rows:
        cells = {title: row.cell(column).casefold() for column, title in titles.items()}
        blank = [title for title, cell in cells.items() if not cell]
        if writes_no and 0 < len(blank) < len(cells):
            raise ValueError(f"{table.place(row)} says neither 0 nor 1 for {blank[0]!r}.")
        found.append(tuple(title for title, cell in cells.items() if cell in YES))
    return found


def by_folder(images: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.rpartition(os.sep)[0]].append(image)
    return groups
