"""Telling a user's mistake, which gets a message, from a bug in code, which keeps its traceback."""

import traceback
from collections.abc import Collection
from pathlib import Path

from lightning_tricks.core.libraries import is_installed

LIBRARIES = {"lightning", "lightning_tricks", "pytorch_lightning", "timm", "torch", "torchvision"}


def chain(error: BaseException) -> list[BaseException]:
    """Return an error and those that led to it, outermost first."""
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    return errors


def _is_library_file(name: str) -> bool:
    return is_installed(name) or not Path(name).is_file()


def raised_in_users_code(error: BaseException, named: Collection[str]) -> BaseException | None:
    """Return the error of a chain that passed through the user's code, if one did.

    That is code outside the installed libraries, or in a package that the command `named`.
    """
    packages = {name.partition(".")[0] for name in named} - LIBRARIES
    for cause in chain(error):
        # An error of a worker names the files that it passed through there.
        if not all(map(_is_library_file, getattr(cause.__cause__, "remote_files", ()))):
            return cause
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in packages or not _is_library_file(frame.f_code.co_filename):
                return cause
    return None
