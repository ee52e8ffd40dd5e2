"""Noting the files that a process and its children open.

It imports only the standard library, since a script's interpreter runs it as `sitecustomize`.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, source_from_cache
from typing import Any

SPOOL_VARIABLE = "LIGHTNING_TRICKS_SPOOL"
READ = "read"
WRITTEN = "written"
LISTED = "listed"
CODE = "code"
#: After so many files a process notes only their folders, which a dataset has far fewer of.
MOST_FILES = 1000


class _Watcher:
    """An audit hook cannot be removed, so there is one, which rests while it has no spool."""

    def __init__(self) -> None:
        self.spool: int | None = None
        self.noted: set[tuple[str, str]] = set()
        self.reads = 0
        self.is_installed = False

    def start(self, spool: str) -> None:
        self.noted = set()
        self.reads = 0
        self.spool = os.open(spool, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        if not self.is_installed:
            sys.addaudithook(self.hear)
            self.is_installed = True

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.spool is None:
            return
        if event == "open":
            is_written = arguments[2] & (os.O_WRONLY | os.O_CREAT)
            self.note(WRITTEN if is_written else READ, arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            # An import lists each folder on the path.
            if "importlib" not in sys._getframe(1).f_code.co_filename:
                self.note(LISTED, arguments[0])
        elif event == "import":
            # It names a file only for a compiled extension.
            self.note(CODE, arguments[1])
        elif event == "os.mkdir":
            self.note(WRITTEN, arguments[0])

    def note(self, kind: str, name: Any) -> None:
        if self.spool is None or name is None or isinstance(name, int):
            return
        path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100
        if kind == READ and path.endswith((".py", ".pyc")):
            kind = CODE
            with suppress(ValueError):
                path = source_from_cache(path)
        elif kind == READ and (kind, path) not in self.noted:
            self.reads += 1
            if self.reads > MOST_FILES:
                kind = LISTED
                path = os.path.dirname(path)  # noqa: PTH120
        if (kind, path) not in self.noted:
            self.noted.add((kind, path))
            os.write(self.spool, json.dumps([kind, path]).encode() + b"\n")


_watcher = _Watcher()


@contextmanager
def watching(spool: str) -> Iterator[None]:
    """Append to a file what is opened within a block, as lines of JSON."""
    _watcher.start(spool)
    try:
        yield
    finally:
        descriptor = _watcher.spool
        _watcher.spool = None
        if descriptor is not None:
            os.close(descriptor)


def _watch_script() -> None:
    _watcher.start(os.environ[SPOOL_VARIABLE])
    # This file hides the `sitecustomize` of the user's own installation.
    others = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    _watch_script()
