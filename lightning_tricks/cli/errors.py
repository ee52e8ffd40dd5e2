"""Telling a user's mistake, which gets a message, from a bug in code, which keeps its traceback."""

import site
import sysconfig
import traceback
from collections.abc import Collection
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
LIBRARIES = {"lightning", "lightning_tricks", "pytorch_lightning", "timm", "torch", "torchvision"}


def chain(error: BaseException) -> list[BaseException]:
    """Return an error and those that led to it, outermost first."""
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    return errors


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [PACKAGE, *(Path(folder).resolve() for folder in folders)]


def _is_library_file(name: str) -> bool:
    path = Path(name)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    if is_installed or not path.is_file():
        return True
    return any(path.resolve().is_relative_to(folder) for folder in _library_folders())


def raised_in_users_code(error: BaseException, named: Collection[str]) -> BaseException | None:
    """Return the error of a chain that passed through the user's code, if one did.

    That is code outside the installed libraries, or in a package that the command `named`.
    """
    packages = {name.partition(".")[0] for name in named} - LIBRARIES
    for cause in chain(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in packages or not _is_library_file(frame.f_code.co_filename):
                return cause
    return None
