"""Finding the files below a folder that label its images."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from lightning_tricks.data.classification.columns import (
    are_synonyms,
    candidate_columns,
    find_label_columns,
    given_columns,
    has_label_title,
)
from lightning_tricks.data.classification.label_rows import LabelFile
from lightning_tricks.data.classification.numbered_images import NumberedIndex
from lightning_tricks.data.classification.options import LayoutOptions, located, shown
from lightning_tricks.data.classification.split_columns import (
    DIVISION,
    read_cub_split,
    split_columns,
)
from lightning_tricks.data.classification.tables import (
    TABLE_SUFFIXES,
    Table,
    UnreadableTableError,
    lines_of,
    read_table,
)
from lightning_tricks.data.folders import find_files, find_images
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.pairing import ImageIndex
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import HELD_OUT, SPLIT_WORD, split_of

NOT_READ = "Not taken for labels"
MAX_DEPTH = 4
LABELS_WORD = r"label|class|annot|truth|solution|meta|list|(?<![a-z])gt(?![a-z])"
ANSWERS = re.compile(r"submi|predict", re.IGNORECASE)
#: How the files of `predict` begin.
OUR_HEADERS = ["file", "class", "probability"], ["file", "predicted_classes"]


def _is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES)


class LabelFiles:
    """The label files of a dataset. Nothing is read or indexed before it is needed."""

    def __init__(self, root: Path, options: LayoutOptions, report: Report) -> None:
        self.root = root
        self.options = options
        self.report = report
        self._unread: list[str] = []

    @cached_property
    def images(self) -> list[str]:
        given = self.options.images
        places = list(given.values()) if isinstance(given, Mapping) else [given or "."]
        found = (path for place in places for path in find_images(located(self.root, place)))
        return list(dict.fromkeys(found))

    @cached_property
    def index(self) -> ImageIndex:
        return NumberedIndex(self.images, f"{self.root}{os.sep}")

    def _split_of(self, path: str) -> str | None:
        inside = self.root in Path(path).parents
        return split_of(shown(path, self.root) if inside else Path(path).name)

    def _read(self, path: str) -> Table | None:
        column = self.options.image_column
        table = read_cub_split(path)
        table = table or read_table(path, self.index, None if column is None else str(column))
        if table:
            table.given_labels = self.options.label_columns
        return table

    def comparison(self, path: str | Path) -> str:
        """Show a row of a file that names no image, beside the name of one."""
        lines = lines_of(path) if Path(path).is_file() else []
        if len(lines) < 2 or not self.images:
            return ""
        image = shown(self.images[0], self.root)
        return (
            f" It has rows such as {lines[-1][:80]!r}, and the images have names such as {image}."
        )

    def refuse_unread_division(self) -> None:
        """Raise if a file is called like a division into splits, and could not be followed."""
        for path in self._unread:
            if DIVISION.search(Path(path).stem):
                raise ValueError(
                    f"{path} seems to hold images out, but cannot be matched with them. Give it "
                    "the columns `image` and `split`. To pass it over, set `labels` to the files "
                    "to read, or to `folders`."
                )

    def paths(self, folder: Path, outside: Iterable[Path] = ()) -> list[str]:
        """Return the files that may be tables, but for those below some class folders."""
        classes = set(outside)
        found = []
        for path in map(Path, find_files(folder, _is_table)):
            steps = path.relative_to(folder).parts
            is_in_class = not classes.isdisjoint(path.parents)
            if len(steps) <= MAX_DEPTH and not is_in_class and not ANSWERS.search(path.name):
                found.append(path)
        # A file that is named like an image is its caption or its boxes.
        return [str(p) for p in found if split_of(p.stem) or p.stem not in self.index]

    def discovered(self, paths: list[str], needed: bool) -> list[LabelFile]:
        """Read the files that name images. If labels are `needed`, no likely file may fail."""
        files = []
        failures = []
        for path in paths:
            try:
                table = self._read(path)
            except ValueError as error:
                if needed and self._is_likely(path) and not path.lower().endswith(".json"):
                    raise
                failures.append((path, error))
                self._unread.append(path)
                continue
            if table is None:
                self._unread.append(path)
            if table and not _is_ours(table) and not _is_legend(table):
                files.append(LabelFile(table, self._split_of(path)))
            elif needed and table is None:
                self._refuse_empty_held_out(path)
        if needed and failures and not files:
            raise failures[0][1]
        for path, failure in failures:
            if isinstance(failure, UnreadableTableError) and path.lower().endswith(
                (".csv", ".tsv")
            ):
                self.report.add(NOT_READ, str(failure))
        return files

    def _is_likely(self, path: str) -> bool:
        return bool(self._split_of(path) or re.search(LABELS_WORD, Path(path).name.lower()))

    def refuse_empty(self, paths: list[str], splits: Collection[str]) -> None:
        """Raise if a file that is named after one of these splits has no lines."""
        for path in paths:
            if (
                self._split_of(path) in splits
                and Path(path).is_file()
                and not Path(path).stat().st_size
            ):
                self._refuse_empty_held_out(path)

    def _refuse_empty_held_out(self, path: str) -> None:
        split = self._split_of(path)
        rest = SPLIT_WORD.sub("", Path(path).stem.lower())
        is_plainly_named = re.fullmatch(rf"[\W\d_]*(({LABELS_WORD})[a-z]*[\W\d_]*)?", rest)
        if split not in HELD_OUT or not is_plainly_named:
            return
        # Competitions list test images that come apart.
        if split == "test" and len(lines_of(path)) > 1:
            self.report.add(NOT_READ, f"{path} names none of the images")
            return
        raise ValueError(
            f"{path} should hold the {split} split, but names none of the images. Fill it, or "
            "set `labels` to the files to read, or to `folders`."
        )

    def chosen(self) -> list[LabelFile]:
        """Return the files that the user named."""
        given = self.options.labels
        assert given is not None
        places: Mapping[str | None, str | Path]
        places = dict(given.items()) if isinstance(given, Mapping) else {None: given}
        files = []
        for split, name in places.items():
            place = located(self.root, name)
            if place.is_dir():
                found = self.discovered(self.paths(place), needed=True)
            else:
                table = self._read(str(place))
                found = [LabelFile(table, self._split_of(str(place)))] if table else []
            if not found:
                raise ValueError(
                    f"{place} names none of the images in {self.options.images or self.root}."
                    f"{self.comparison(place)} Mend the names, or name their folder with `images`."
                )
            files += [LabelFile(file.table, split, True) for file in found] if split else found
        return files

    def likeliest(self, files: list[LabelFile]) -> list[LabelFile]:
        """Drop the files that repeat those of the splits, or tell something else of the images."""
        with_values = [file for file in files if candidate_columns(file.table)]
        named = [file for file in files if file.split]
        if any(file.split not in HELD_OUT for file in named if file in with_values):
            kept = named
        else:
            likely = [
                f for f in with_values if self._is_likely(f.table.path) or has_label_title(f.table)
            ]
            kept = [file for file in files if file in (likely or with_values) or file in named]
        # A file that only gives each image's split goes with any labels.
        kept = kept + [f for f in files if f not in kept + with_values and split_columns(f.table)]
        for file in with_values:
            if file not in kept:
                self.report.add(NOT_READ, file.table.path)
        return kept

    def settle_columns(self, files: list[LabelFile]) -> None:
        """Choose each file's label columns. Held-out files follow the training file."""
        titles: list[str] = []
        for file in sorted(files, key=lambda file: file.split in HELD_OUT):
            table = file.table
            given = self.options.label_columns
            present = [table.column(title) for title in given or titles]
            is_held = file.split in HELD_OUT
            if not candidate_columns(table) and not (given and None not in present):
                continue
            if given and (None not in present or not is_held):
                file.columns = given_columns(table, given)
            elif is_held and table.header and len(titles) == 1 and present != [None]:
                file.columns = given_columns(table, titles)
            elif not (file.split == "test" and table.header and set(present) == {None}):
                file.columns = find_label_columns(table)
            if table.header and not titles:
                titles = [table.titles[column] for column in file.columns]

    def refuse_disagreement(self, files: list[LabelFile], train: LabelledImages) -> None:
        """Raise if a file beside the class folders says anything else of the training images."""
        label_of = dict(zip(train.images.tolist(), train.labels.tolist(), strict=True))
        listed: set[str] = set()
        labelling = None
        for file in files:
            table = file.table
            images = file.images(self.index, strict=False)
            rows = [n for n, image in enumerate(images) if image in label_of]
            if 10 * len(rows) < len(images) or not rows:
                continue
            splits = file.splits()
            columns = candidate_columns(table)
            if any(splits[n] in HELD_OUT for n in rows):
                raise _doubt(table, "holds out images that its folders would train on")
            if not (self._is_likely(table.path) or has_label_title(table) or len(columns) == 1):
                continue
            folders = [label_of[str(images[n])] for n in rows]
            groupings = [[table.rows[n].cell(column) for n in rows] for column in columns]
            groupings.append(list(zip(*groupings, strict=True)))  # type: ignore[arg-type]
            if columns and not any(are_synonyms(folders, own) for own in groupings):
                raise _doubt(table, "groups the images otherwise than their folders do")
            if len(columns) > 1 and not are_synonyms(folders, groupings[-1]):
                self.report.add(NOT_READ, f"{table.path}, which says more than the class folders")
            if columns or file.split:
                labelling = table
                listed.update(str(images[n]) for n in rows)
        if labelling and len(listed) < len(label_of):
            raise _doubt(labelling, f"names only {len(listed):,} of {len(label_of):,} images")


def _doubt(table: Table, what: str) -> ValueError:
    return ValueError(
        f"{table.path} {what}. Set `labels` to that file, or to one for each split, to read it, "
        "or to `folders` to take the folders for the classes."
    )


def _is_ours(table: Table) -> bool:
    return any(table.header[: len(header)] == header for header in OUR_HEADERS)


def _is_legend(table: Table) -> bool:
    """Tell a list such as `0 cat`, `1 dog` from the labels of the images 0 and 1."""
    if len(table.rows) < 2 or not all(map(str.isdecimal, table.values(table.image_column))):
        return False
    columns = range(len(table.titles))
    return all(len(set(table.values(column))) == len(table.rows) for column in columns)
