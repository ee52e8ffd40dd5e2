"""From what the rows of label files say to the images and classes of each split."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from lightning_tricks.data.classification.label_cells import (
    Names,
    refuse_misspellings,
    sorted_classes,
)
from lightning_tricks.data.classification.label_rows import Labelled
from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.labelled import LabelledImages, Splits
from lightning_tricks.data.pairing import parts
from lightning_tricks.data.report import NO_IMAGE, Report
from lightning_tricks.data.split_names import HELD_OUT, SPLITS

NO_LABEL = "Left out, because its label is blank"
NO_MARK = "Left out, because no class is marked"
NO_CLASS = "Taken to show none of the classes"
CONTRADICTED = "Left out, because its rows disagree"
ALSO_HELD_OUT = "Kept out of training, because it is also held out"
REMEDIES = {
    NO_IMAGE: "Name the folder of the images with `images`, or remove those rows.",
    NO_MARK: "If they show none of the classes, set `multi_label` to true.",
}


class Gathering:
    """Gives each labelled image one entry in one split.

    Args:
        folders: The folder of each split that has one.
        options: What the user has settled.
        report: Gets whatever is left out.

    Attributes:
        entries: By split, the first row of each image.
    """

    def __init__(self, folders: dict[str, Path], options: LayoutOptions, report: Report) -> None:
        self.options = options
        self.report = report
        self.entries: dict[str, dict[str, Labelled]] = defaultdict(dict)
        self._starts = {split: f"{folder}{os.sep}" for split, folder in folders.items()}

    def _folder_split(self, image: str) -> str | None:
        inside = [split for split, start in self._starts.items() if image.startswith(start)]
        return max(inside, key=lambda split: len(self._starts[split]), default=None)

    def _is_namesake(self, row: Labelled, image: str) -> bool:
        """Tell whether a held-out row found a bare name only in another split's folder."""
        if (
            row.split not in HELD_OUT
            or row.split not in self._starts
            or len(parts(row.written)) > 1
        ):
            return False
        other = self._starts.get(self._folder_split(image) or "", self._starts[row.split])
        return other != self._starts[row.split]

    def _split(self, row: Labelled, image: str) -> str:
        if row.split in HELD_OUT:
            return row.split
        held = self._folder_split(image)
        if held not in HELD_OUT or self._starts[held] == self._starts.get("train"):
            return "train"
        if row.split == "train":
            self.report.add(ALSO_HELD_OUT, f"{row.place}: {image}")
            return ""
        return held

    def add(self, rows: Iterable[Labelled]) -> None:
        contradicted = []
        for row in rows:
            if row.image is None or self._is_namesake(row, row.image):
                self.report.add(NO_IMAGE, f"{row.place}: {row.written}")
                continue
            split = self._split(row, row.image)
            first = self.entries[split].setdefault(row.image, row) if split else row
            if not (first.classes and row.classes):
                first.classes = first.classes or row.classes
            elif _disagree(first, row) and not self._joined(first, row):
                contradicted.append((split, row.image))
                self.report.add(CONTRADICTED, f"{first.place} and {row.place}")
        for split, image in contradicted:
            self.entries[split].pop(image, None)
        for split in HELD_OUT:
            for image, row in self.entries[split].items():
                trained = self.entries["train"].pop(image, None)
                if trained and trained.table is not row.table and _disagree(trained, row):
                    raise ValueError(f"{_said(trained, row)} Choose the files with `labels`.")
                if trained:
                    self.report.add(ALSO_HELD_OUT, image)

    def _joined(self, first: Labelled, row: Labelled) -> bool:
        """Give an image the classes of both its rows, if it may have several."""
        said = _said(first, row)
        if first.table is not row.table:
            raise ValueError(f"{said} Choose the label file with `labels`.")
        if self.options.multi_label is None:
            raise ValueError(
                f"{said} Set `multi_label` to true if it is both, or to false to leave it out."
            )
        if self.options.multi_label:
            first.classes = tuple(dict.fromkeys(first.classes + row.classes))
        return self.options.multi_label

    def _rows(self) -> list[Labelled]:
        return [row for entries in self.entries.values() for row in entries.values()]

    def _is_multi_label(self) -> bool:
        several = next((row for row in self._rows() if len(row.classes) > 1), None)
        if several and self.options.multi_label is False:
            raise ValueError(
                f"{several.place} says {list(several.classes)}, but multi_label is false."
            )
        return bool(several or self.options.multi_label)

    def splits(self, columns: Sequence[str], names: Sequence[str]) -> Splits:
        """Return the splits that have images.

        Args:
            columns: The classes, if each has a column.
            names: The classes, if the user listed them. Numbers are then positions among them.
        """
        if names:
            self._name(names)
        else:
            places = {name: row.place for row in reversed(self._rows()) for name in row.classes}
            refuse_misspellings(places)
        multi_label = self._is_multi_label()
        for entries in self.entries.values():
            for image in [image for image, row in entries.items() if not row.classes]:
                reason = NO_CLASS if multi_label else NO_MARK if columns else NO_LABEL
                row = entries[image] if multi_label else entries.pop(image)
                self.report.add(reason, f"{row.place}: {row.written}")
        self.report.refuse_heavy_losses(REMEDIES, len(self._rows()))

        splits = {}
        for split in (split for split in SPLITS if self.entries[split]):
            images = sorted(self.entries[split])
            labels = [self.entries[split][image].classes for image in images]
            counted = [row.classes for row in self._rows()] if multi_label else labels
            used = {name for own in counted for name in own}
            classes = list(names or columns)
            classes += sorted_classes(used - set(classes))
            splits[split] = LabelledImages.named(np.array(images), labels, classes, multi_label)
        return splits

    def _name(self, names: Sequence[str]) -> None:
        known = {str(position): name for position, name in enumerate(names)}
        used = {name for row in self._rows() for name in row.classes}
        if used <= set(names):
            return
        if not used <= known.keys():
            known = {name: name for name in names} if used & set(names) else known
        for row in self._rows():
            row.classes = _renamed(row, known)


def _disagree(first: Labelled, row: Labelled) -> bool:
    return bool(first.classes and row.classes) and set(first.classes) != set(row.classes)


def _said(first: Labelled, row: Labelled) -> str:
    return (
        f"{first.place} calls {row.written} {list(first.classes)}, but {row.place} calls it "
        f"{list(row.classes)}."
    )


def _renamed(row: Labelled, known: dict[str, str]) -> Names:
    for name in row.classes:
        if name not in known:
            raise ValueError(
                f"{row.place}: {name!r} is neither one of the {len(known):,} classes, nor a "
                "position among them, counted from 0."
            )
    return tuple(known[name] for name in row.classes)
