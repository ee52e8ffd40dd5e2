"""Reading text, and writing files so that a crash leaves the old version whole."""

import csv
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from lightning_tricks.storage.paths import as_path, is_remote

#: Marks our figures, so that a later command can tell them from a user's pictures.
SOFTWARE = "lightning_tricks"
FORMULA = re.compile(r"(?![+-]?(\d+(\.\d+)?(e[+-]?\d+)?|inf)$)[=+\-@\t\r]")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary local path, which takes the place of `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            temporary = Path(folder, "upload")
            yield temporary
            remote: Any = path
            remote.fs.put_file(str(temporary), remote.path)
        return
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def claim_folder(parent: Path, prefix: str) -> Path:
    """Create `parent/<prefix><n>` past the highest n in use. No two callers get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    suffixes = [path.name.removeprefix(prefix) for path in parent.glob(f"{prefix}*")]
    numbers = count(max(map(int, filter(str.isdecimal, suffixes)), default=-1) + 1)
    while True:
        folder = parent / f"{prefix}{next(numbers)}"
        try:
            folder.mkdir()
            if is_remote(folder):
                # An object store has no empty folders.
                (folder / ".claimed").touch(exist_ok=False)
        except FileExistsError:
            continue
        return folder


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as temporary, source.open("rb") as old, temporary.open("wb") as new:
        shutil.copyfileobj(old, new)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    """Write strict JSON, in which a number that is not finite becomes null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    try:
        text = json.dumps(content, indent=indent, allow_nan=False)
    except ValueError:
        text = json.dumps(strict(content), indent=indent)
    write_text(path, text + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write rows, with an apostrophe before any text that a spreadsheet would run as a formula."""
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
            for row in rows
        )


def file_name(text: str) -> str:
    """Turn a user's text into one part of a path, which any file system accepts.

    >>> file_name("../T-shirt/top")
    '_._T-shirt_top'
    """
    return re.sub(r'^\.|[. ]$|[\x00-\x1f/\\:*?"<>|]', "_", text[:60]) or "_"


def read_text(path: str | Path) -> str:
    """Read a text file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    content = as_path(path).read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: this is not UTF-8 text. Save it as such.") from error
