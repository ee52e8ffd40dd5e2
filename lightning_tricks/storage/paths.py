"""Paths on this machine and behind fsspec, such as `s3://bucket/runs`, under one interface."""

import os
import platform
from pathlib import Path
from typing import cast

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Return a local `Path`, or for a URL an object with the same methods."""
    text = str(path).removeprefix("file://")
    if "://" in text:
        # `--help` should not wait for fsspec.
        from upath import UPath

        return cast(Path, UPath(text))
    return Path(text).expanduser()


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def may_map(path: PathLike) -> bool:
    """Tell whether a file may be mapped into memory. Windows could then not replace it."""
    return not is_remote(path) and platform.system() != "Windows"


def absolute(path: PathLike) -> Path:
    """Return a path that means the same from any folder, with its links followed."""
    located = as_path(path)
    return located if is_remote(located) else located.resolve()


def lies_within(path: PathLike, folder: PathLike) -> bool:
    """Tell whether a path is that folder or below it."""
    inner = absolute(path)
    return str(absolute(folder)) in map(str, (inner, *inner.parents))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()
