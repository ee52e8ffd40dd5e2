"""What annotation files say, before it is checked against the images."""

import math
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_tricks.data.decoding import Size

# The largest public sets: COCO train's file has 470 MB, and Objects365 has 365 classes.
MAX_JSON_BYTES, MAX_TEXT_BYTES, MAX_CLASSES = 2_000_000_000, 50_000_000, 20_000


class Box(NamedTuple):
    """Corners in pixels or, from YOLO files, in shares of the sides."""

    x1: float
    y1: float
    x2: float
    y2: float
    label: int
    line: int
    crowd: bool = False
    difficult: bool = False
    area: float = math.nan


@dataclass
class Entry:
    """One annotated image.

    Attributes:
        source: The annotation file.
        names: What its image file may be called, likeliest first.
        size: The height and width that the annotation states.
        id: COCO's number for it.
        image: The file that it turned out to mean.
    """

    source: str
    names: tuple[str, ...]
    boxes: list[Box] = field(default_factory=list)
    size: Size | None = None
    id: int | str | None = None
    image: str = ""

    def place(self, box: Box) -> str:
        """Say where a box is written. JSON is mostly one long line, so its boxes are counted."""
        return (
            f"{self.source}:{box.line}"
            if self.id is None
            else f"{self.source}: annotations[{box.line}] of {self.names[0]}"
        )


@dataclass
class Annotations:
    """Entries whose labels index `classes`, with the id under which each class is reported."""

    entries: list[Entry]
    classes: list[str]
    category_ids: list[int]
    normalised: bool = False


class Report:
    """The places in a dataset where something was clipped, dropped or assumed, by reason."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, place: str) -> None:
        self.places[reason].append(place)

    def text(self, limit: int | None = None) -> str:
        lines = []
        for reason, places in self.places.items():
            shown = places[:limit]
            lines += [f"{reason} ({len(places):,}):", *(f"  {place}" for place in shown)]
            lines += [f"  and {len(places) - len(shown):,} more"] * (len(shown) < len(places))
        return "\n".join(lines)


def clean_name(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name)).strip()


def stated_size(height: Any, width: Any) -> Size | None:
    """Return None for the blanks and zeros that some tools write."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def check_size(path: str, limit: int) -> str:
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"{path} is not a plain file.")
    if Path(path).stat().st_size > limit:
        raise ValueError(f"{path} is past the limit of {limit:,} bytes for such a file.")
    return path
