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
from lightning_tricks.data.classification.class_numbers import (
    folders_by_value,
    read_names,
    with_names,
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
    shown,
)
from lightning_tricks.data.classification.split_folders import (
    NO_SPLIT,
    find_split_folders,
    refuse_doubtful_splits,
    refuse_splits_as_classes,
)
from lightning_tricks.data.folders import class_name, find_images, has_image
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import HELD_OUT, split_of

UNNAMED_IMAGE = "Left out, because no label file names it"
UNLABELLED_FOLDER = "Folders left out, because they have no labels"
NUMBERED = "Numbers taken for positions among the sorted classes, which `names` would overrule"
IN_ORDER = "Lines taken for the labels of the images in the order of their names"
# A test file with one label for more images than this holds placeholders.
MAX_ALIKE = 10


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
        if given is None and not self.options.known_classes and len(self.reading.splits) == 1:
            self.files.refuse_unread_division()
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
        self._add(split, with_names(images, self.root, self.options), [parent])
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
                f"of a training image and a label.{self.files.comparison(tables[0])} Mend the "
                "names, or name the label file with `labels` and the images' folder with `images`."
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
        self._lists = [file for file in lists if not set(file.splits()).isdisjoint(HELD_OUT)]
        return labelling

    def _place_by_lists(self, rows: list[Labelled]) -> None:
        for file in self._lists:
            images = file.images(self.files.index, strict=False)
            listed = {
                image: split
                for image, split in zip(images, file.splits(), strict=True)
                if image and split in HELD_OUT
            }
            # A competition's test file names other images, which may be called like these.
            movable = (None,) if file.split in HELD_OUT else (None, "train", "trainval")
            placed = [row for row in rows if row.image in listed and row.split in movable]
            for row in placed:
                row.split = listed[str(row.image)]
            if file.split == "val" and not placed:
                raise ValueError(
                    f"{file.table.path} should hold the val split, but has no labels. Add them, "
                    "or name the files to read with `labels`."
                )

    def _names_for(self, rows: list[Labelled], source: str) -> list[str]:
        """Return the classes that numbers count, or put the numbered folders in their place."""
        names = read_names(self.root, self.options)
        train = self.reading.splits.get("train")
        used = {name for row in rows for name in row.classes}
        if names or train is None or used <= set(train.classes):
            return names
        if not all(map(str.isdecimal, used)):
            return []
        folders = folders_by_value(used, train.classes, source)
        if folders is None:
            self.report.add(NUMBERED, source)
            return list(train.classes)
        for row in rows:
            row.classes = tuple(folders[number] for number in row.classes)
        return []

    def read_files(self, files: list[LabelFile]) -> None:
        files = self._labelling(files)
        if not files:
            return
        gathering = Gathering(self.folders, self.options, self.report)
        rows = list(read_rows(files, self.files.index, self.options))
        self._place_by_lists(rows)
        names = self._names_for(rows, files[0].table.path)
        gathering.add(rows)
        columns = [t for f in files if f.has_indicators for t in f.indicated_classes.values()]
        if not self.options.label_columns:
            columns = sorted_classes(columns)
        for split, images in gathering.splits(list(dict.fromkeys(columns)), names).items():
            sources = {row.table.path: None for row in gathering.entries[split].values()}
            self._add(split, images, list(sources))
        self._formats[_described(files[0])] = None
        for file in files:
            if file.split in HELD_OUT and file.split not in self.reading.splits:
                raise ValueError(f"{file.table.path} labels none of the images in {self.root}.")
        used = {path for images in self.reading.splits.values() for path in images.images.tolist()}
        self._report_unnamed(used | {row.image for row in rows if row.image})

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
    titles = file.table.titles
    labels = "labels in " + ", ".join(titles[column] for column in file.columns)
    if file.has_indicators:
        labels = "a column for each class"
    return f"a label file (images in column {titles[file.table.image_column]}, {labels})"


def read_test_folder(root: Path, options: LayoutOptions, report: Report) -> LabelledImages:
    """Read a folder that is one split, with the columns and classes of the training labels."""
    labels = FOLDERS if options.labels == FOLDERS or len(image_folders(root)) > 1 else None
    layout = Layout(root, replace(options, labels=labels, images="."), report)
    if labels is None and not options.allow_unlabelled:
        files = layout.files.likeliest(layout.files.discovered(layout.files.paths(root), True))
        layout.read_files([LabelFile(file.table, "train", is_placed=True) for file in files])
    if "train" in layout.reading.splits:
        return layout.reading.splits["train"]
    return with_names(read_class_folders(root, report, options.allow_unlabelled), root, options)
