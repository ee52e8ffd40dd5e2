"""Finding out how a folder of images is labelled and split."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from lightning_tricks.data.classification.class_folders import (
    CONTAINERS,
    image_folders,
    loose_images,
    read_class_folders,
    unwrapped,
)
from lightning_tricks.data.classification.columns import candidate_columns
from lightning_tricks.data.classification.imagenet import read_in_order
from lightning_tricks.data.classification.label_cells import sorted_classes
from lightning_tricks.data.classification.label_files import NOT_READ, LabelFiles
from lightning_tricks.data.classification.label_rows import (
    LabelFile,
    Labelled,
    by_folder,
    read_rows,
)
from lightning_tricks.data.classification.label_splits import ALSO_HELD_OUT, Gathering
from lightning_tricks.data.classification.options import (
    FOLDERS,
    LayoutOptions,
    Reading,
    located,
    shown,
)
from lightning_tricks.data.classification.split_folders import (
    NO_SPLIT,
    find_split_folders,
    refuse_doubtful_splits,
    refuse_splits_as_classes,
)
from lightning_tricks.data.classification.tables import lines_of
from lightning_tricks.data.folders import class_name, find_images, has_image
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import HELD_OUT, split_of

UNNAMED_IMAGE = "Left out, because no label file names it"
UNLABELLED_FOLDER = "Left out, because the folder has no labels"
NUMBERED = "Numbers taken for positions among the sorted classes, which `names` would overrule"
IN_ORDER = "Lines taken for the labels of the images in the order of their names"
# A test file with one label for more images than this holds placeholders.
MAX_ALIKE = 10


def read_names(root: Path, options: LayoutOptions) -> list[str]:
    """Return the classes that the user listed in a file, if any."""
    if options.names is None:
        return []
    names = lines_of(located(root, options.names))
    if len(set(names)) < len(names):
        raise ValueError(f"{options.names} lists a class twice.")
    return names


class Layout:
    """Reads class folders, label files, or the first for training and the second beside them."""

    def __init__(self, root: Path, options: LayoutOptions, report: Report) -> None:
        self.root = root
        self.options = options
        self.report = report
        self.files = LabelFiles(root, options, report)
        self.folders = find_split_folders(root, options, report)
        self.reading = Reading({}, "")
        self._formats: dict[str, None] = {}
        self._lists: list[LabelFile] = []

    def read(self) -> Reading:
        given = self.options.labels
        if given == FOLDERS or (given is None and self.options.allow_unlabelled):
            self._read_training_folders()
        elif given is not None:
            self._read_chosen_files()
        elif self._has_classes("train") and not self.options.label_columns:
            self._read_folders_and_files_beside()
        else:
            self._read_found_files()
        for split in HELD_OUT:
            if split in self.folders and split not in self.reading.splits:
                self._read_held_out_folder(split)
        self._keep_held_out_files_from_training()
        self.reading.format = ", and ".join(self._formats)
        return self.reading

    def _add(self, split: str, images: LabelledImages, origins: Sequence[str | Path]) -> None:
        self.reading.splits[split] = images
        self.reading.origins[split] = ", ".join(shown(path, self.root) for path in origins)

    # Class folders.

    def _class_parent(self, split: str) -> Path:
        """Return the folder that should hold a split's classes."""
        folder = self.folders[split]
        inner = unwrapped(folder)
        is_settled = self.options.images is not None or self.options.allow_unlabelled
        if folder == self.root and is_settled:
            return folder
        # A single class may be called like its split, or `images`.
        return inner if image_folders(inner) else folder

    def _has_classes(self, split: str) -> bool:
        if split not in self.folders:
            return False
        parent = self._class_parent(split)
        names = [class_name(folder) for folder in image_folders(parent)]
        if split == "train":
            are_classes = [n for n in names if n.lower() not in CONTAINERS and not split_of(n)]
            return len(names) > 1 and bool(are_classes)
        known = self.reading.splits["train"].classes
        is_flat = names and (unwrapped(parent) != parent or len(loose_images(parent)) > len(names))
        return bool(names) and (not is_flat or not set(names).isdisjoint(known))

    def _read_folder(self, split: str) -> None:
        parent = self._class_parent(split)
        images = read_class_folders(parent, self.report, self.options.allow_unlabelled)
        self._add(split, images, [parent])
        self._formats["class folders"] = None

    def _refuse_doubtful_folders(self) -> None:
        if self.options.images is None:
            refuse_doubtful_splits(self.root, self.folders)
            if self.folders["train"] == self.root:
                refuse_splits_as_classes(self._class_parent("train"), self.options.known_classes)
        elif "train" not in self.folders:
            raise ValueError("`images` names no folder for train.")

    def _read_training_folders(self) -> None:
        self._refuse_doubtful_folders()
        self._read_folder("train")

    def _read_held_out_folder(self, split: str) -> None:
        folder = self.folders[split]
        unconditional = self.options.allow_unlabelled and not image_folders(self.folders["train"])
        if unconditional or self._has_classes(split) or not has_image(folder):
            self._read_folder(split)
        elif split == "test":
            self.report.add(UNLABELLED_FOLDER, str(folder))
        else:
            raise ValueError(
                f"{folder} has no class folders, and no label file names its images. Name one with "
                "`labels`, as in {val: labels.csv}, or leave it out with `images`, as in "
                "{train: train}."
            )

    def _read_folders_and_files_beside(self) -> None:
        parent = self._class_parent("train")
        classes = image_folders(parent)
        paths = self.files.paths(self.root, outside=classes)
        files = self.files.discovered(paths, needed=False)
        is_known = [class_name(folder) for folder in classes] == list(self.options.known_classes)
        if not is_known:
            self.files.refuse_empty(paths, set(HELD_OUT) - self.folders.keys())
        if files and not is_known:
            # Before the folders are judged, since the file may be what explains them.
            listed = _as_they_lie(classes)
            self.files.refuse_disagreement(files, listed)
        self._read_training_folders()
        for split in HELD_OUT:
            if split in self.folders and not self._has_classes(split):
                self._label_flat_folder(split, files, paths)

    def _label_flat_folder(self, split: str, files: list[LabelFile], paths: list[str]) -> None:
        images = find_images(self.folders[split])
        own = set(images)
        fitting = []
        for file in files:
            found = file.images(self.files.index, strict=False)
            if candidate_columns(file.table) and 2 * sum(i in own for i in found) > len(found):
                fitting.append(LabelFile(file.table, split, is_placed=True))
        self.read_files(fitting)
        for path in [] if split in self.reading.splits else paths:
            if split_of(shown(path, self.root)) == split and self._read_in_order(split, path):
                return

    def _read_in_order(self, split: str, path: str | Path) -> bool:
        images = find_images(self.folders[split])
        labelled = read_in_order(Path(path), images, self.reading.splits["train"].classes)
        if labelled is not None:
            self._add(split, labelled, [path])
            self.report.add(IN_ORDER, str(path))
        return labelled is not None

    # Label files.

    def _read_found_files(self) -> None:
        paths = self.files.paths(self.root)
        self.read_files(self.files.likeliest(self.files.discovered(paths, needed=True)))
        if "train" in self.reading.splits:
            return
        tables = [path for path in paths if path.lower().endswith((".csv", ".tsv"))]
        if tables and not self.options.known_classes:
            raise ValueError(
                f"{self.root} has no class folders, and {tables[0]} has no rows with both the name "
                "of a training image and a label. Name the label file with `labels`, and the "
                "folder of the images with `images`."
            )
        self._read_training_folders()

    def _read_chosen_files(self) -> None:
        files = self.files.chosen()
        if all(file.split in HELD_OUT for file in files) and self._has_classes("train"):
            self._read_training_folders()
        self.read_files(files)
        if "train" not in self.reading.splits:
            raise ValueError(
                f"{self.options.labels} labels no training image. Give `labels` one for each "
                "split, as in {train: a.csv, val: b.csv}, and check `label_column`."
            )

    def _labelling(self, files: list[LabelFile]) -> list[LabelFile]:
        """Return the files that give labels. Bare lists do if the images lie in class folders."""
        self.files.settle_columns(files)
        if not any(file.columns for file in files):
            return files if self.options.labels is not None else []
        labelling = []
        lists = []
        for file in files:
            cells = {tuple(row.cell(column) for column in file.columns) for row in file.table.rows}
            is_blank = cells == {("",) * len(file.columns)}
            are_placeholders = len(cells) == 1 and len(file.table.rows) > MAX_ALIKE and not is_blank
            if file.split == "test" and are_placeholders and not file.is_placed:
                self.report.add(NOT_READ, f"{file.table.path} gives all images one label")
            elif not is_blank:
                labelling.append(file)
            else:
                lists.append(file)
        # Such a list says which of the labelled images are held out.
        self._lists = [file for file in lists if file.split in HELD_OUT]
        return labelling

    def _place_by_lists(self, rows: list[Labelled]) -> None:
        for file in self._lists:
            listed = set(file.images(self.files.index, strict=False))
            # A competition's test file names other images, which may be called like these.
            placed = [row for row in rows if row.image and row.image in listed and not row.split]
            for row in placed:
                row.split = file.split
            if file.split == "val" and not placed:
                raise ValueError(
                    f"{file.table.path} should hold the val split, but has no labels. Add them, "
                    "or name the files to read with `labels`."
                )

    def read_files(self, files: list[LabelFile]) -> None:
        files = self._labelling(files)
        if not files:
            return
        gathering = Gathering(self.folders, self.options, self.report)
        rows = list(read_rows(files, self.files.index, self.options))
        self._place_by_lists(rows)
        gathering.add(rows)
        columns = [t for f in files if f.has_indicators for t in f.indicated_classes.values()]
        if not self.options.label_columns:
            columns = sorted_classes(columns)
        names = read_names(self.root, self.options)
        train = self.reading.splits.get("train")
        if train is not None and not names:
            used = {name for row in rows for name in row.classes}
            if all(map(str.isdecimal, used)) and not used <= set(train.classes):
                names = list(train.classes)
                self.report.add(NUMBERED, files[0].table.path)
        for split, images in gathering.splits(list(dict.fromkeys(columns)), names).items():
            sources = {row.table.path: None for row in gathering.entries[split].values()}
            self._add(split, images, list(sources))
        self._formats[_described(files[0])] = None
        for file in files:
            if file.split in HELD_OUT and file.split not in self.reading.splits:
                raise ValueError(f"{file.table.path} labels none of the images in {self.root}.")
        self._report_unnamed({row.image for row in rows if row.image})

    def _report_unnamed(self, named: set[str]) -> None:
        # The file may have drawn on a folder that is called like no split.
        kept = [f for f in self.report.places.pop(NO_SPLIT, []) if not _holds_any(f, named)]
        for folder in kept:
            self.report.add(NO_SPLIT, folder)
        accounted = [*kept, *(self.folders[s] for s in HELD_OUT if s in self.folders)]
        if "class folders" in self._formats:
            accounted.append(self.folders["train"])
        starts = tuple(f"{folder}{os.sep}" for folder in accounted)
        for folder, images in by_folder(self.files.images).items():
            unnamed = [image for image in images if image not in named]
            if len(unnamed) < len(images):
                for image in unnamed:
                    self.report.add(UNNAMED_IMAGE, image)
            elif not images[0].startswith(starts):
                self.report.add(UNLABELLED_FOLDER, folder)

    def _keep_held_out_files_from_training(self) -> None:
        """Follow links, by which one file may lie in two splits."""
        splits = self.reading.splits
        real_folder = cache(os.path.realpath)

        def real(path: str) -> str:
            if os.path.islink(path):  # noqa: PTH114  A Path costs as much again.
                return os.path.realpath(path)
            folder, name = os.path.split(path)
            return real_folder(folder) + os.sep + name

        held = {
            real(p) for name in HELD_OUT if name in splits for p in splits[name].images.tolist()
        }
        if not held:
            return
        train = splits["train"]
        is_held = np.array([real(path) in held for path in train.images.tolist()])
        if is_held.all():
            raise ValueError(f"Every training image in {self.root} is also a held-out one.")
        for path in train.images[is_held].tolist():
            self.report.add(ALSO_HELD_OUT, path)
        splits["train"] = train.select(~is_held)


def _holds_any(folder: str, images: set[str]) -> bool:
    return any(image.startswith(f"{folder}{os.sep}") for image in images)


def _as_they_lie(classes: list[Path]) -> LabelledImages:
    files = [find_images(folder) for folder in classes]
    labels = np.repeat(np.arange(len(files)), [len(found) for found in files])
    images = np.array([path for found in files for path in found])
    return LabelledImages(images, labels, [class_name(folder) for folder in classes])


def _described(file: LabelFile) -> str:
    if not file.columns:
        return "lists of images in class folders"
    if file.has_indicators:
        return "a label file with a column for each class"
    titles = ", ".join(file.table.titles[column] for column in file.columns)
    return f"a label file (column {titles})"


def read_test_folder(root: Path, options: LayoutOptions, report: Report) -> LabelledImages:
    """Read a folder that is one split, with the columns and classes of the training labels."""
    labels = FOLDERS if options.labels == FOLDERS or len(image_folders(root)) > 1 else None
    layout = Layout(root, replace(options, labels=labels, images="."), report)
    if labels is None and not options.allow_unlabelled:
        files = layout.files.likeliest(layout.files.discovered(layout.files.paths(root), True))
        layout.read_files([LabelFile(file.table, "train", is_placed=True) for file in files])
    if "train" in layout.reading.splits:
        return layout.reading.splits["train"]
    return read_class_folders(root, report, options.allow_unlabelled)
