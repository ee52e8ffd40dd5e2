"""The lines that say, before training, how a dataset was read."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_tricks.data.report import Report

SHOWN_CLASSES = 8


@dataclass(frozen=True)
class SplitSummary:
    """The number of a split's images, and where they came from."""

    count: int
    origin: str


@dataclass(frozen=True)
class DataSummary:
    """How a dataset was read.

    Attributes:
        root: Its folder or name.
        format: What it was taken to be, such as `class folders`.
        splits: Those that have images.
        classes: Their names.
        size: What the network gets, such as `32x32, colour`.
        report: What was left out or assumed.
    """

    root: str
    format: str
    splits: dict[str, SplitSummary]
    classes: Sequence[str]
    size: str
    report: Report

    def __str__(self) -> str:
        names = ", ".join(self.classes[:SHOWN_CLASSES])
        if len(self.classes) > SHOWN_CLASSES:
            names += ", ..."
        rows = {
            name: f"{split.count:,} image(s), {split.origin}" for name, split in self.splits.items()
        }
        rows["classes"] = f"{len(self.classes):,}: {names}"
        rows["size"] = self.size
        lines = [f"{title:<8} {text}" for title, text in rows.items()]
        lines += [f"{reason}: {len(places):,}" for reason, places in self.report.places.items()]
        return "\n  ".join([f"Data in {self.root}: {self.format}", *lines])
