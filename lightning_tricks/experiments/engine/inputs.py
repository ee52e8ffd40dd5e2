"""The code and the data that a run read, and whether they are still the same."""

import hashlib
import json
import os
import re
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_tricks.core.libraries import is_installed
from lightning_tricks.experiments.engine import watcher

#: For each path: its size, its time and a digest. Equal digests outweigh another time.
Inputs = dict[str, list[Any]]
#: The stamp of code that was edited after it was loaded, which no file has.
OUTDATED = [None, None, "outdated"]
MOST_FOLDERS = 100_000
LARGEST_HASHED = 2**26
SYSTEM = re.compile(r"^/(proc|sys|dev|etc|run)/|[/\\]\.(git|config|netrc)([/\\]|$)")
#: Libraries read these without Python's `open`, so they are found by their names in the code.
READ_NATIVELY = re.compile(
    r"\.(arrow|csv|db|feather|h5|hdf5|mdb|nc|parquet|safetensors|sqlite3?|tsv)\b"
)
#: A quoted text, or the value of a key in YAML.
MAYBE_PATH = re.compile(r"""(?:["']|: )([\w.~/\\:-]+)""")
#: Code is full of `//`, `~` and `..`, which lead to whole disks and name no data.
HAS_NAME = re.compile(r"\w")
NAMING_DATA = ".py", ".yaml", ".yml", ".toml"
#: The process began no later than this.
_STARTED_BY = time.time() - time.process_time()


def stamp(path: str) -> list[Any] | None:
    """Describe a file, or the entries of a folder, or return None if it is not there."""
    try:
        status = Path(path).stat()
        if Path(path).is_dir():
            return [None, None, _digest_of_listing(path)]
        return [status.st_size, status.st_mtime_ns, _digest_of_file(path, status)]
    except OSError:
        return None


def _digest_of_listing(path: str) -> str:
    with os.scandir(path) as entries:
        rows = [
            (
                entry.name,
                *((entry.stat().st_size, entry.stat().st_mtime_ns) if entry.is_file() else ()),
            )
            for entry in entries
            if not entry.name.startswith((".", "__pycache__"))
        ]
    return hashlib.sha256(repr(sorted(rows)).encode(errors="backslashreplace")).hexdigest()[:16]


def _digest_of_file(path: str, status: os.stat_result) -> str:
    if status.st_size > LARGEST_HASHED or not Path(path).is_file():
        return f"{status.st_size} {'' if is_installed(path) else status.st_mtime_ns}"
    return _hashed(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _hashed(path: str, *_: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


def first_change(inputs: Inputs) -> str | None:
    """Name a path that is no longer as it was."""
    for path, recorded in inputs.items():
        with suppress(OSError):
            status = Path(path).stat()
            if is_installed(path) and [status.st_size, status.st_mtime_ns] == recorded[:2]:
                continue
        now = stamp(path)
        if now and recorded == _as_loaded.get(path, (None, None))[1] and recorded[3:] == now[2:]:
            continue
        if now is None or now[2] != recorded[2]:
            return path
    return None


def first_difference(first: Inputs, second: Inputs) -> str | None:
    """Name a path that two runs read in different states."""
    return next(
        (path for path in first if first[path][2] != second.get(path, first[path])[2]), None
    )


_as_loaded: dict[str, tuple[Any, list[Any] | None]] = {}


def loaded_code() -> Inputs:
    """Stamp the modules of this process as they were when it loaded them.

    The main program is left out: its functions are told by their code, so that it can be edited
    to add a variant.
    """
    found = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        file = attributes.get("__file__")
        if not isinstance(file, str) or name in ("__main__", "__mp_main__"):
            continue
        # Reloading a module gives it a new spec.
        spec = attributes.get("__spec__")
        if file not in _as_loaded or (_as_loaded[file][0] is not spec and not is_installed(file)):
            is_outdated = _was_edited_since_import(file, spec)
            _as_loaded[file] = spec, _passing_stamp(file) if is_outdated else stamp(file)
        if known := _as_loaded[file][1]:
            found[os.path.abspath(file)] = known  # noqa: PTH100
    return found


def _passing_stamp(file: str) -> list[Any]:
    """Stamp code that may not be the file's. It holds while both stay as they are."""
    return [None, None, f"loaded as {uuid.uuid4().hex}", *(stamp(file) or ())[2:]]


def _was_edited_since_import(file: str, spec: Any) -> bool:
    """Tell by the compiled file, which Python writes as it imports, or else by the time."""
    with suppress(OSError):
        source = Path(file).stat()
        is_recent = _STARTED_BY < source.st_mtime <= time.time()
        is_compiled = type(getattr(spec, "loader", None)) is SourceFileLoader and spec.cached
        if not is_compiled or sys.dont_write_bytecode or not Path(spec.cached).exists():
            return is_recent
        if is_recent or not is_installed(file):
            noted = Path(spec.cached).read_bytes()[8:16]
            numbers = int(source.st_mtime), source.st_size
            is_other = noted != b"".join((n & 0xFFFFFFFF).to_bytes(4, "little") for n in numbers)
            return is_other or (is_recent and Path(spec.cached).stat().st_mtime < source.st_mtime)
    return False


class Opened:
    """The files that a run read and did not write.

    Args:
        spool: What the watcher noted.
        named: Texts that may be paths of its data, such as its arguments.
        hints: Texts that count only if they lead to files that libraries read in C.
        outputs: The study's folder.
        is_own_process: Whether the spool is of a whole process, or else of a part of this one.
    """

    def __init__(
        self,
        spool: Path,
        named: Iterable[str],
        hints: Iterable[str],
        outputs: Path,
        is_own_process: bool,
    ) -> None:
        noted: dict[str, set[str]] = defaultdict(set)
        for line in spool.read_bytes().splitlines():
            kind, path = json.loads(line)
            noted[kind].add(path)
        written = map(Path, [*noted[watcher.WRITTEN], str(outputs), str(Path.cwd())])
        busy = {str(folder) for path in written for folder in (path, *path.parents)}
        data = noted[watcher.READ] | noted[watcher.LISTED]
        sources = data | noted[watcher.CODE]
        if not is_own_process:
            sources |= {*loaded_code(), getattr(sys.modules["__main__"], "__file__", None) or ""}
        data |= _below(named, busy)
        hinted = [*filter(HAS_NAME.search, hints), *_named_in(sources)]
        data |= set(filter(_is_read_natively, _below(hinted, busy)))
        self.code = noted[watcher.CODE]
        self.is_own_process = is_own_process
        self.data = {
            path
            for path in data - busy
            if not (SYSTEM.search(path) or Path(path).is_relative_to(outputs) or is_installed(path))
        }

    def stamped(self, since: float) -> Inputs:
        """Stamp them at the end of a run that began at a `time.time()`."""
        # What changed during the run is taken for its output, since torch writes in C++.
        stamps = {path: stamp(path) for path in self.data if not _changed_since(path, since)}
        if not self.is_own_process:
            stamps |= loaded_code()
        for path in self.code if self.is_own_process else ():
            stamps[path] = OUTDATED if _changed_since(path, since) else stamp(path)
        return {path: found for path, found in stamps.items() if found}

    def are_untouched(self, since: float) -> bool:
        folders = filter(Path.is_dir, map(Path, self.data))
        entries = [str(entry) for folder in folders for entry in folder.iterdir()]
        return not any(_changed_since(path, since) for path in (*self.code, *self.data, *entries))


def _changed_since(path: str | Path, since: float) -> bool:
    with suppress(OSError):
        status = Path(path).stat()
        return since <= max(status.st_mtime, status.st_ctime) <= time.time()
    return False


def _named_in(sources: Iterable[str]) -> Iterable[str]:
    for source in sources:
        if source.endswith(NAMING_DATA) and not is_installed(source):
            with suppress(OSError):
                text = Path(source).read_text(encoding="utf-8", errors="replace")
                names = MAYBE_PATH.findall(text) if READ_NATIVELY.search(text) else []
                for name in filter(HAS_NAME.search, names):
                    yield name
                    yield str(Path(source).parent / name)


def _is_read_natively(path: str) -> bool:
    names = [entry.name for entry in Path(path).iterdir()] if Path(path).is_dir() else [path]
    return any(READ_NATIVELY.fullmatch(Path(name).suffix) for name in names)


def _below(named: Iterable[str], busy: set[str]) -> set[str]:
    """Return the files among some texts, and the folders among them with all of their folders."""
    found: set[str] = set()
    for text in set(named):
        with suppress(OSError, RuntimeError, ValueError):
            path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100
            if SYSTEM.search(f"{path}/") or path == path.parent:
                continue
            if path.is_file():
                found.add(str(path))
            elif path.is_dir() and str(path) not in busy:
                found |= {folder for folder, _, _ in islice(os.walk(path), MOST_FOLDERS)}
    return found
