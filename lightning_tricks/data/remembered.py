"""Facts about the files of a large dataset, kept in the user's cache until a file changes."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.data.locking import one_at_a_time
from lightning_tricks.storage.files import replacing

Values = NDArray[np.int64]

#: Fewer files are quicker to look at again.
MIN_FILES = 1000
#: Facts about other files of the same folder are kept up to this number.
MAX_OTHERS = 20_000_000
#: A value that is never stored.
UNKNOWN = 0


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_tricks"


def remembered(kind: str, files: list[str], compute: Callable[[list[str]], Values]) -> Values:
    """Return a number for each file, and call `compute` only for the new and the changed ones.

    Processes that share the cache wait for the first, so that only one of them does the work.
    """
    if len(files) < MIN_FILES:
        return compute(files)
    stamps = np.array([_stamp(file) for file in files], np.int64)
    ends = [str(Path(file).absolute().parent) for file in (min(files), max(files))]
    folder_key = _hashed(os.path.commonpath(ends)).hex()
    path = cache_folder() / "files" / f"{kind}_{folder_key}.npy"
    with one_at_a_time(path.with_suffix(".lock")):
        table = _read_table(path)
        values = _looked_up(table, stamps)
        new = np.flatnonzero(values == UNKNOWN)
        if len(new):
            values[new] = compute([files[row] for row in new])
        learned = new[values[new] != UNKNOWN]
        if len(learned):
            added = np.stack([stamps[learned], values[learned]], axis=1)
            with suppress(OSError), replacing(path) as temporary, temporary.open("wb") as file:
                np.save(file, np.concatenate([table[-MAX_OTHERS:], added]))
    return values


def _hashed(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:8]


def _stamp(path: str) -> int:
    """Return a number that changes whenever the file does."""
    try:
        status = os.stat(path)  # noqa: PTH116  A Path costs as much again.
    except OSError:
        return UNKNOWN
    name = path.rpartition(os.sep)[2]
    facts = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return int.from_bytes(_hashed(repr(facts)), "little", signed=True)


def _read_table(path: Path) -> Values:
    with suppress(OSError, ValueError, EOFError):
        table = np.load(path)
        if table.dtype == np.int64 and table.shape[1:] == (2,):
            return table
    return np.zeros((0, 2), np.int64)


def _looked_up(table: Values, stamps: Values) -> Values:
    if not len(table):
        return np.full(len(stamps), UNKNOWN, np.int64)
    table = table[table[:, 0].argsort()]
    rows = np.searchsorted(table[:, 0], stamps).clip(max=len(table) - 1)
    return np.where((table[rows, 0] == stamps) & (stamps != UNKNOWN), table[rows, 1], UNKNOWN)
