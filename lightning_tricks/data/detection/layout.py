"""The files of a dataset: where they are, and which image each name means."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from lightning_tricks.data.detection.formats.documents import (
    MAX_YAML_BYTES,
    YAML_SUFFIXES,
    read_yaml,
)
from lightning_tricks.data.folders import find_files, is_image
from lightning_tricks.data.pairing import ImageIndex, Mention, folder_of, only_image
from lightning_tricks.data.report import Report

Paths = str | Path | Mapping[str, str | Path]
# What `predict --pictures` draws, and the plots and guessed labels of other YOLO trainers.
OUTPUT = re.compile(r"\.boxes\.jpg$|(^|[\\/])runs[\\/](detect|segment|pose|obb)[\\/]")
MASK_FOLDER = re.compile(r"segmentation|mask", re.IGNORECASE)
NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names *:", re.MULTILINE)


class Layout:
    """The files below a folder, and those that the caller names.

    Args:
        root: The folder below which everything is looked for, and from which other paths start.
        annotations: A file or folder that holds the annotations, or one for each split.
        images: The folder that holds the images, or one for each split.
        report: Takes what is left out or assumed.
        lenient: Only report a doubtful reading, since a run has already trained on it.
        as_of_old_run: Pass over the signs that a run which predates the doubts did not know. Its
            split can only be rebuilt from the images as it saw them.
    """

    def __init__(
        self,
        root: Path,
        annotations: Paths | None,
        images: Paths | None,
        report: Report,
        lenient: bool = False,
        as_of_old_run: bool = False,
    ) -> None:
        self.root = root
        self.report = report
        self.lenient = lenient
        self.as_of_old_run = as_of_old_run
        self.files = _data_files(root)
        #: The split of each file that the caller placed in one.
        self.given_splits: dict[str, str] = {}
        self.sources = self._below(annotations)
        self.images = [path for path in self._below(images) if is_image(Path(path).name)]
        if not self.images:
            raise ValueError(f"There are no images in {images or root}.")
        self.index = ImageIndex(self.images, root)
        self.chosen = annotations is not None

    def located(self, path: str | Path) -> Path:
        for place in self.root / Path(path).expanduser(), Path(path):
            if place.exists():
                return place.resolve() if place.name in ("", "..") else _settled(place)
        raise FileNotFoundError(f"There is no {path}, in {self.root} or here.")

    def _below(self, given: Paths | None) -> list[str]:
        if given is None:
            return self.files
        if isinstance(given, Mapping):
            found = {split: self._below(path) for split, path in given.items()}
            # A held-out folder may lie within the training one.
            for split in sorted(found, key=lambda split: split != "train"):
                self.given_splits |= dict.fromkeys(found[split], split)
            return list(dict.fromkeys(path for paths in found.values() for path in paths))
        place = self.located(given)
        return _data_files(place) if place.is_dir() else [str(place)]

    def relative(self, path: str) -> str:
        return path.removeprefix(f"{self.root}{os.sep}")

    def doubt(self, problem: str, remedy: str) -> None:
        """Stop at a reading that may be wrong."""
        if not self.lenient:
            raise ValueError(f"{problem} {remedy}")
        self.report.add("Doubtful, and read as when the run trained", problem)

    def candidates(self, name: str, source: str, likely: Collection[str] = ()) -> list[str]:
        """Return the images that `source` may call `name`, and not a mask that is named so."""
        found = self.index.candidates(name, source)
        if len(found) == 1:
            return found
        photos = [path for path in found if not self._is_mask(path)]
        return [path for path in found if path in likely] or photos or found

    def find_images(self, mentions: Sequence[Mention]) -> list[str | None]:
        """Return the image that each mention means, or None if that is missing."""
        found = [mention.images for mention in mentions]
        if not self.as_of_old_run:
            found = self.index.without_strays(mentions)
        return list(map(only_image, found, (mention.source for mention in mentions)))

    def _is_mask(self, image: str) -> bool:
        return bool(MASK_FOLDER.search(folder_of(self.relative(image))))

    @cached_property
    def dataset_yamls(self) -> list[str]:
        """The YAML files that name classes."""
        paths = [path for path in self.files if path.lower().endswith(YAML_SUFFIXES)]
        return list(filter(_names_classes, paths))


def _settled(place: Path) -> Path:
    """Resolve all but the last part, which may be a link that has a name of its own."""
    return place.parent.resolve() / place.name


def _data_files(folder: Path) -> list[str]:
    start = len(str(folder))
    return [path for path in find_files(folder) if not OUTPUT.search(path, start)]


def _names_classes(path: str) -> bool:
    try:
        return "names" in read_yaml(path)
    except ValueError:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            if NAMES_KEY.search(file.read(MAX_YAML_BYTES)):
                raise
        return False
