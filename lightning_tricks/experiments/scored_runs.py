"""Opening finished runs for a study that measures them."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning_tricks.core.hardware import best_device
from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.paths import absolute
from lightning_tricks.storage.run_folder import RunFolder


def open_runs(paths: Sequence[Path], root: str | None = None) -> list[Run]:
    """Open runs on the fastest device."""
    runs = [Run.open(path, root=root) for path in paths]
    for run in runs:
        run.model.to(best_device())
    return runs


def run_names(runs: Sequence[Run]) -> list[str]:
    """Name runs by the parts of their paths that differ."""
    files = [absolute(run.checkpoint.path) for run in runs]
    if len(set(files)) < len(files):
        raise ValueError("The same run is given twice.")
    folders = [run.folder for run in runs]
    places = [
        folder if folders.count(folder) == 1 or file == absolute(RunFolder(folder).last) else file
        for folder, file in zip(folders, files, strict=True)
    ]
    levels = zip(*(run.folder.parent.parts for run in runs), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(place.parts[shared:]) for place in places]


def scored_split(data: Any) -> str:
    """Return `test` if the data has such a split, and else `val`."""
    return "test" if has_split(data, "test") else "val"


def has_split(data: Any, split: str) -> bool:
    # A DataModule whose splits depend on its files says which it has.
    return data.has_split(split) if hasattr(data, "has_split") else provides_loader(data, split)


def loader(run: Run, split: str) -> Any:
    return getattr(run.data, f"{split}_dataloader")()
