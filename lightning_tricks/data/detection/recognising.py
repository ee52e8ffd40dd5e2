"""Telling annotation files from all the other files of a dataset."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_tricks.data.detection.formats import (
    PER_IMAGE,
    TITLES,
    TRAINING_FORMATS,
    Format,
    cvat,
    voc,
)
from lightning_tricks.data.detection.formats.box_csv import parse_box_table
from lightning_tricks.data.detection.formats.coco import is_coco
from lightning_tricks.data.detection.formats.create_ml import is_create_ml
from lightning_tricks.data.detection.formats.documents import (
    MAX_JSON_BYTES,
    MAX_TABLE_BYTES,
    MAX_TEXT_BYTES,
    check_size,
    parse_json,
    read_xml,
    xml_root_tag,
)
from lightning_tricks.data.detection.formats.keras_yolo import is_keras_yolo
from lightning_tricks.data.detection.formats.label_studio import is_label_studio
from lightning_tricks.data.detection.formats.labelme import is_labelme
from lightning_tricks.data.detection.formats.yolo_txt import has_rows
from lightning_tricks.data.pairing import ImageIndex, folder_of
from lightning_tricks.data.split_names import SPLIT_WORD, VAGUE_NAMES
from lightning_tricks.storage.files import read_text

JSON_FORMATS: dict[Format, Callable[[Any], bool]] = {
    "coco": is_coco,
    "labelme": is_labelme,
    "label_studio": is_label_studio,
    "create_ml": is_create_ml,
}
SUFFIXES = dict.fromkeys(JSON_FORMATS, ".json") | {
    "voc": ".xml",
    "cvat": ".xml",
    "csv": ".csv",
    "yolo": ".txt",
    "keras_yolo": ".txt",
}
#: A JSON file without any of these is not worth parsing.
JSON_KEYS = '"images"', '"annotations"', '"imagePath"', '"annotation_id"', '"shapes"'
#: A file that cannot be parsed was meant as annotations if it has one of these near its start.
MARKS = re.compile(rb'"(images|annotations|shapes)"\s*:\s*\[|<annotations?[\s>]|xmin')
MARKED_BYTES = 2**16
# COCO itself keeps these of the same images beside its boxes.
COCO_EXTRAS = "captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_"


@dataclass(frozen=True)
class Other:
    """Why a file holds no annotations, and whether it is `damaged` or just something else."""

    reason: str
    damaged: bool


class UnlabelledError(ValueError):
    """A COCO file lists images alone, as those of a competition's test set do."""


class Recognition:
    """Sorts files by their format.

    Args:
        sources: The files that may be annotations.
        index: The images.
        only: Look for this format alone.

    Attributes:
        files: For each format that is there, its files and what is already parsed of them.
        others: The files with a format's suffix that are not in it.
        unlabelled: The files that name images and give no boxes.
    """

    def __init__(self, sources: list[str], index: ImageIndex, only: Format | None) -> None:
        self.index = index
        self.files: dict[Format, dict[str, Any]] = defaultdict(dict)
        self.others: dict[str, Other] = {}
        self.unlabelled: list[str] = []
        suffixes = {SUFFIXES[only]} if only else set(SUFFIXES.values())
        recognisers = {".json": _json, ".xml": _xml, ".csv": _csv, ".txt": _box_list}
        with_instances = {folder_of(p) for p in sources if Path(p).name.startswith("instances_")}
        texts = []
        for path in sources:
            suffix = Path(path).suffix.lower()
            if suffix not in suffixes:
                continue
            if Path(path).name.startswith(COCO_EXTRAS) and folder_of(path) in with_instances:
                continue
            if suffix == ".txt" and self._is_own(path):
                texts.append(path)
            else:
                self._sort(path, recognisers[suffix], only)
        if only in (None, "yolo"):
            self._add_label_files(texts)

    def _is_own(self, path: str) -> bool:
        """Tell whether a file is named like an image."""
        return Path(path).stem in self.index

    def _sort(self, path: str, recognise: Callable[[str], Any], only: Format | None) -> None:
        try:
            if recognise is _xml and self._is_own(path):
                check_size(path, MAX_TEXT_BYTES)
            format, content = recognise(path)
        except UnlabelledError as error:
            self.unlabelled.append(path)
            self.others[path] = Other(str(error), damaged=False)
        except ValueError as error:
            self.others[path] = Other(str(error), damaged=True)
        else:
            if format is None:
                self.others[path] = Other(f"{path} {content}.", damaged=False)
            elif only in (None, format):
                self.files[format][path] = content

    def _add_label_files(self, paths: Iterable[str]) -> None:
        """Take the text files of each folder in which one has rows, or all are empty."""
        folders = defaultdict(list)
        for path in paths:
            folders[folder_of(path)].append(path)
        with_rows = [own for own in folders.values() if any(map(has_rows, own))]
        if self.files and not with_rows:
            return
        empty = [own for own in folders.values() if all(has_rows(path) is None for path in own)]
        # Where nothing else is there, reading them will say what is wrong with them.
        for own in with_rows + empty if with_rows else folders.values():
            self.files["yolo"] |= dict.fromkeys(own)

    def chosen(self, root: Path) -> Format:
        """Return the one format to read."""
        formats = [each for each in TRAINING_FORMATS if each in self.files] or list(self.files)
        if len(formats) > 1:
            examples = ", ".join(f"{each} ({min(self.files[each])})" for each in formats)
            raise ValueError(
                f"There are annotations in several formats: {examples}. Choose with "
                "--data.annotations, a file or a folder, or with --data.annotation_format."
            )
        if formats:
            return formats[0]
        for path, other in self.others.items():
            if (len(self.others) == 1 and not path.endswith(".txt")) or _has_marks(path):
                raise ValueError(f"Found no annotations in {root}. {other.reason}")
        raise ValueError(
            f"Found no annotations for the images in {root}. These are read: "
            f"{', '.join(TITLES.values())}. A YOLO file must be named like its image."
        )

    def lost(self, format: Format) -> dict[str, Other]:
        """Return the files that should have been in a format, to judge by name or content."""
        if format == "yolo":
            return {}
        others = {p: o for p, o in self.others.items() if p.lower().endswith(SUFFIXES[format])}
        if format in PER_IMAGE:
            folders = set(map(folder_of, self.files[format]))
            return {
                path: other
                for path, other in others.items()
                if other.damaged
                and (_has_marks(path) or (self._is_own(path) and folder_of(path) in folders))
            }
        patterns = set(map(_name_pattern, self.files[format]))

        def is_lost(path: str) -> bool:
            stem = Path(path).stem.lower()
            is_sibling = _name_pattern(path) in patterns and not self._is_own(path)
            if others[path].damaged:
                return is_sibling or bool(SPLIT_WORD.fullmatch(stem)) or _has_marks(path)
            # `eval.json` is as often a file of scores.
            return is_sibling and (stem not in VAGUE_NAMES or _has_marks(path))

        return {path: others[path] for path in filter(is_lost, others)}


def _name_pattern(path: str) -> str:
    """Return what the files of different splits share: `train/a.json` is like `valid/a.json`."""
    return SPLIT_WORD.sub("*", path.lower())


def _has_marks(path: str) -> bool:
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return bool(MARKS.search(file.read(MARKED_BYTES)))


# Each returns a format and the parsed content, or else None and what is amiss.


def _json(path: str) -> tuple[Format | None, Any]:
    text = _text(path, MAX_JSON_BYTES)
    if not any(key in text for key in JSON_KEYS):
        return None, "holds no annotations"
    content = parse_json(text, path)
    for format, fits in JSON_FORMATS.items():
        if fits(content):
            return format, content
    if isinstance(content, dict) and isinstance(content.get("images"), list):
        if "annotations" not in content:
            raise UnlabelledError(f"{path} has no annotations.")
        return None, "has no categories"
    return None, "is in no known format"


def _xml(path: str) -> tuple[Format | None, Any]:
    tag = xml_root_tag(path)
    if tag == voc.ROOT_TAG:
        return "voc", None
    if tag == cvat.ROOT_TAG and cvat.is_cvat(root := read_xml(path, MAX_TABLE_BYTES)):
        return "cvat", root
    return None, "is in no known format"


def _csv(path: str) -> tuple[Format | None, Any]:
    table = parse_box_table(_text(path, MAX_TABLE_BYTES))
    if table is None:
        return None, "lacks the columns filename, class, xmin, ymin, xmax and ymax"
    return "csv", table


def _box_list(path: str) -> tuple[Format | None, Any]:
    return ("keras_yolo", None) if is_keras_yolo(path) else (None, "lists no boxes")


def _text(path: str, limit: int) -> str:
    text = read_text(check_size(path, limit))
    if not text or text.isspace():
        raise ValueError(f"{path} is empty.")
    return text
