"""What a user says about a dataset's layout, and what reading it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_tricks.data.labelled import Splits
from lightning_tricks.data.split_names import SPLITS

Places = str | Path | Mapping[str, str | Path]
#: The value of `labels` that takes the classes from the folders, whatever files lie beside them.
FOLDERS = "folders"


@dataclass(frozen=True)
class LayoutOptions:
    """The arguments of `ImageData` that settle how its root is read.

    Attributes:
        known_classes: Those of a restored run, which has shown that such folders are classes.
    """

    labels: Places | None = None
    images: Places | None = None
    image_column: str | int | None = None
    label_column: str | int | Sequence[str | int] | None = None
    label_separator: str | None = None
    multi_label: bool | None = None
    names: str | Path | None = None
    allow_unlabelled: bool = False
    known_classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for given in self.labels, self.images:
            if isinstance(given, Mapping) and not given.keys() <= set(SPLITS):
                raise ValueError(f"Splits are called train, val and test, not {list(given)}.")
        if self.label_separator == "":
            raise ValueError("label_separator cannot be empty. For spaces, give `space`.")

    @property
    def label_columns(self) -> list[str]:
        given = self.label_column
        if given is None:
            return []
        return [str(given)] if isinstance(given, str | int) else [str(name) for name in given]


@dataclass
class Reading:
    """A dataset's splits, what its format is called, and where each split came from."""

    splits: Splits
    format: str
    origins: dict[str, str] = field(default_factory=dict)


def located(root: Path, path: str | Path) -> Path:
    for place in root / Path(path).expanduser(), Path(path):
        if place.exists():
            return place
    raise FileNotFoundError(f"There is no {path}, in {root} or here.")


def shown(path: str | Path, root: Path) -> str:
    """Return a path from the root, if it lies below that."""
    path = Path(path)
    return str(path.relative_to(root)) if root in path.parents else str(path)
