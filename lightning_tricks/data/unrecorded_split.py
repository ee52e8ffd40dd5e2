"""Checkpoints of format 1, whose split has to be made again from their arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from lightning_tricks.data.division import Division
from lightning_tricks.data.identities import Identities
from lightning_tricks.data.listing import Listing
from lightning_tricks.data.sides import Sides, SplitSettings
from lightning_tricks.data.split_record import SplitRecord


@dataclass(frozen=True)
class UnrecordedSplit:
    """All that is known of the split of a run that kept no record.

    Attributes:
        arguments: Those of the run's DataModule.
        written_at: When its checkpoint was written, as a file's modification time.
    """

    arguments: dict[str, Any]
    written_at: float | None = None

    @classmethod
    def read(cls, state: Any) -> Self:
        if not (isinstance(state, dict) and isinstance(state.get("arguments"), dict)):
            raise ValueError("The stored split is damaged: it lacks the data's arguments.")
        if not isinstance(state.get("written_at"), int | float | None):
            raise ValueError("The stored split is damaged: written_at must be a number.")
        SplitSettings.read(state["arguments"])
        return cls(dict(state["arguments"]), state.get("written_at"))

    def state(self) -> dict[str, Any]:
        return {"format_1": {"arguments": self.arguments, "written_at": self.written_at}}

    @property
    def settings(self) -> SplitSettings:
        return SplitSettings.read(self.arguments)

    def source(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Return those of the named arguments that were stored, which say where the images are."""
        found = {name: self.arguments[name] for name in names if name in self.arguments}
        for name, value in found.items():
            if not _is_place(value):
                raise ValueError(f"The stored {name} is damaged: it is a {type(value).__name__}.")
        return found

    def newer_file(self, images: NDArray) -> str | None:
        """Return a file written after the checkpoint. If all were, the dataset was only copied."""
        if self.written_at is None or images.ndim > 1:
            return None
        newer = [path for path in images.tolist() if Path(path).stat().st_mtime > self.written_at]
        return newer[0] if 0 < len(newer) < len(images) else None


def rebuild_split(
    run: UnrecordedSplit,
    listing: Listing,
    ordered_rule: Callable[[Listing, SplitSettings], Sides],
    sign_of_change: Callable[[UnrecordedSplit, Any, Any], str | None],
) -> tuple[SplitRecord, str | None]:
    """Return the record that a run would have kept, and the reason if it cannot be known.

    In that case any listed training image may have trained, which still lets the run be tested.
    """
    settings = run.settings
    division = Division(listing, settings, lambda: ordered_rule(listing, settings))
    record = division.record_after_training()
    if not (listing.count("train") and settings.divides("val" in listing)):
        return record, None
    listed = listing["train"]
    sign = sign_of_change(run, listed, listed.select(division.part("train").rows))
    if sign is None:
        return record, None
    refusal = (
        f"The dataset or its split has changed since this run trained: {sign}. The checkpoint is "
        "too old to record its split, so its training images cannot be told from the others. "
        "Put the dataset and its settings back as they were, use `test` with a test split of new "
        "images, or start a new run."
    )
    return replace(record, trained=listing.identities("train"), val=Identities()), refusal


def _is_place(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str | Path | bool | None)
    for paths in value.values():
        listed = paths if isinstance(paths, list | tuple) else [paths]
        if not all(isinstance(path, str | Path) for path in listed):
            return False
    return True
