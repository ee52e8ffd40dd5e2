"""Telling the user's own code from that of libraries."""

import site
import sysconfig
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [PACKAGE, *(Path(folder).resolve() for folder in folders)]


@cache
def is_installed(file: str) -> bool:
    """Tell whether a file belongs to Python, to an installed package or to this library."""
    if "site-packages" in file or "dist-packages" in file:
        return True
    path = Path(file).resolve()
    return any(path.is_relative_to(folder) for folder in _library_folders())
