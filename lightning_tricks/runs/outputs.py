"""Deciding whether a command may write a file."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning_tricks.core.notices import tell
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.files import SOFTWARE
from lightning_tricks.storage.paths import absolute, as_path, lies_within
from lightning_tricks.storage.run_folder import CHECKPOINTS, SNAPSHOTS, RunFolder, run_of

# How the results of our commands begin, by their suffix.
SIGNATURES = {
    ".csv": (
        rb"(file,(frame,)?(class,probability|predicted_classes)|(file,)?prediction(_0)?)[,\r\n]"
    ),
    ".json": rb'\[\]|\[\{"image_id": .{,400}"category_name"|\{\s+"(extractor|sharpness|metric)"',
    ".png": rb".{,200}Software\x00" + SOFTWARE.encode(),
    ".pt": rb"PK.{,300}predictions",
}


def is_our_result(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2048)
    signature = SIGNATURES.get(path.suffix.lower())
    return bool(signature and re.match(signature, start, re.DOTALL))


def require_free(path: Path) -> None:
    """Raise if a path that the user did not name holds anything but an earlier result."""
    if path.exists() and not is_our_result(path):
        raise ValueError(f"{path} exists, and you did not name it. Move it, or choose an --output.")


def make_way(path: Path) -> None:
    """Free a path that the user did not name. An earlier result moves aside; all else stays."""
    require_free(path)
    if not path.exists():
        return
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    aside = next(name for name in numbered if not name.exists())
    path.rename(aside)
    tell(f"The earlier {path} is now {aside}.")


def refuse_precious(path: Path, sources: Iterable[Path] = (), data: Any = None) -> None:
    """Raise if a named output would replace a source, a file of a run, or a part of a dataset.

    Args:
        path: The output.
        sources: The files and folders that the command reads.
        data: The DataModule, whose hyperparameters name its files and folders.
    """
    if not path.exists():
        return
    if _belongs_to_a_run(path):
        raise ValueError(f"That would overwrite {path}, a file of a run. Choose another --output.")
    places = [*sources, *_places_in(dict(getattr(data, "hparams", {})))]
    is_source = any(absolute(path) == absolute(place) for place in places)
    is_inside = path.suffix.lower() in (".csv", ".json") and any(
        lies_within(path, p) for p in places
    )
    if is_source or (is_inside and not is_our_result(path)) or _is_annotation(path):
        raise ValueError(
            f"That would overwrite {path}, which is an input or part of a dataset. Choose another "
            "--output."
        )


def _belongs_to_a_run(path: Path) -> bool:
    place = absolute(path)
    if place.parent.name == CHECKPOINTS or place.parent.name.startswith(SNAPSHOTS):
        return place.suffix == ".ckpt" or place.name.startswith("member_")
    # A `dirpath` may lie anywhere.
    if place.suffix == ".ckpt":
        with suppress(ValueError):
            return "loops" in Checkpoint.read(place).content
    folder = RunFolder(place.parent)
    return run_of(place) is not None and place in (folder.config, folder.metrics, folder.summary)


def _is_annotation(path: Path) -> bool:
    """Tell whether a file is COCO's JSON, which has these keys in any order and at any length."""
    if path.suffix.lower() != ".json":
        return False
    content = path.read_bytes()
    return b'"images"' in content and b'"categories"' in content


def _places_in(arguments: Any) -> Iterator[Path]:
    if isinstance(arguments, dict):
        arguments = list(arguments.values())
    if isinstance(arguments, list):
        for item in arguments:
            yield from _places_in(item)
    elif isinstance(arguments, str | Path) and str(arguments) and "://" not in str(arguments):
        yield as_path(arguments)
