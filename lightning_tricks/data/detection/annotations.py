"""What annotation files say, before it is checked against the images."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_tricks.data.decoding import Size
from lightning_tricks.data.pairing import image_stem

# The largest public sets, such as V3Det, have about 13,000.
MAX_CLASSES = 20_000
NO_BOX = "Shapes left out, because they enclose no area or have no class"

Corners = tuple[float, float, float, float]
Point = Sequence[float]


class Box(NamedTuple):
    """Corners in pixels or, where the annotations are `normalised`, in shares of the sides."""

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
        split: The split that the annotation states.
        items: The JSON list in which each box's `line` is a position.
        image: The file that it turned out to mean.
    """

    source: str
    names: tuple[str, ...]
    boxes: list[Box] = field(default_factory=list)
    size: Size | None = None
    id: int | str | None = None
    split: str | None = None
    items: str = ""
    image: str = ""

    def place(self, line: int) -> str:
        """Say where a box is written. JSON is mostly one long line, so its boxes are counted."""
        if self.items:
            return f"{self.source}: {self.items}[{line}] of {self.names[0]}"
        return f"{self.source}:{line}"


@dataclass
class Annotations:
    """Entries whose labels index `classes`, with the id under which each class is reported."""

    entries: list[Entry]
    classes: list[str]
    category_ids: list[int]
    normalised: bool = False


class ClassNumbers:
    """Numbers class names as they occur.

    Args:
        names: The only classes that may occur. Without them, those that do end up sorted.
    """

    def __init__(self, names: list[str] | None) -> None:
        self.names = names
        self.labels = {name: label for label, name in enumerate(names or [])}

    def label(self, name: Any) -> int:
        name = clean_name(name)
        if name not in self.labels:
            if self.names is not None:
                raise ValueError(f"the class {name!r} is not among the names.")
            check_class_count(len(self.labels) + 1)
            self.labels[name] = len(self.labels)
        return self.labels[name]

    def annotations(self, entries: list[Entry], normalised: bool = False) -> Annotations:
        """Give the boxes their final labels."""
        classes = self.names or sorted(self.labels)
        final = {self.labels[name]: label for label, name in enumerate(classes)}
        for entry in entries:
            entry.boxes = [box._replace(label=final[box.label]) for box in entry.boxes]
        return Annotations(entries, classes, list(range(len(classes))), normalised)


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"there can be at most {MAX_CLASSES:,} classes.")


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Name the part of a file that lacks a value, or has one of the wrong kind."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place} has no {error}.") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{place} cannot be used: {error}") from error


def clean_name(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name)).strip()


def number(text: str) -> float:
    """Read a number with a decimal point or comma."""
    return float(text.replace(",", "."))


def stated_size(height: Any, width: Any) -> Size | None:
    """Return None for the blanks and zeros that some tools write."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def own_image_names(source: str, inside: str) -> tuple[str, ...]:
    """Return the names of the image that has a file of its own, which calls it `inside`."""
    stem = Path(source).stem
    # Files get renamed in pairs, which leaves the name inside them stale.
    return (inside,) if image_stem(inside) == image_stem(stem) else (stem, inside)


def enclosing(points: Iterable[Point]) -> Corners:
    pairs = [(float(x), float(y)) for x, y in points]
    if not pairs or not all(map(math.isfinite, map(sum, pairs))):
        raise ValueError("a shape needs points of finite numbers.")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(corners: Corners, degrees: float, pivot: Point) -> Corners:
    """Enclose a rectangle that was turned clockwise about a point."""
    if not degrees:
        return corners
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    centre = complex(*pivot)
    points = [complex(x, y) for x in corners[::2] for y in corners[1::2]]
    turned = [centre + (point - centre) * turn for point in points]
    return enclosing((point.real, point.imag) for point in turned)


def turned_ellipse(centre: Point, radii: Point, degrees: float = 0) -> Corners:
    """Enclose an ellipse that was turned about its centre."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    across = math.hypot(radii[0] * cos, radii[1] * sin)
    down = math.hypot(radii[0] * sin, radii[1] * cos)
    return centre[0] - across, centre[1] - down, centre[0] + across, centre[1] + down
