"""Decoding many images, and finding those that cannot be read."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tricks.core.notices import warn
from lightning_tricks.core.progress import progress
from lightning_tricks.data.decoding import UnreadableImageError, check_readable
from lightning_tricks.data.remembered import UNKNOWN, Values, remembered
from lightning_tricks.data.report import SHOWN_IN_ERRORS, UNREADABLE, Report

CHUNK = 64
READABLE = 1


def decode_each(count: int, decode: Callable[[int], object]) -> dict[int, str]:
    """Call `decode` on threads for each row, and return the error of each unreadable one."""

    def failures(start: int) -> dict[int, str]:
        errors = {}
        for row in range(start, min(start + CHUNK, count)):
            try:
                decode(row)
            except UnreadableImageError as error:
                errors[row] = str(error)
        return errors

    starts = range(0, count, CHUNK)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        chunks = progress(pool.map(failures, starts), "Reading images", len(starts))
        return {row: error for chunk in chunks for row, error in chunk.items()}


def unreadable_files(files: Iterable[str]) -> dict[int, str]:
    """Return the error of each unreadable file by its row. Sound files are decoded once only."""
    errors: dict[str, str] = {}

    def verify(new: list[str]) -> Values:
        failed = decode_each(len(new), lambda row: check_readable(new[row]))
        errors.update({new[row]: error for row, error in failed.items()})
        return np.array([UNKNOWN if file in errors else READABLE for file in new], np.int64)

    paths = [str(file) for file in files]
    remembered("readable", paths, verify)
    return {row: errors[path] for row, path in enumerate(paths) if path in errors}


def readable_rows(count: int, errors: dict[int, str]) -> NDArray[np.intp]:
    return np.delete(np.arange(count), list(errors))


def readable_inputs(files: list[str], errors: dict[int, str]) -> list[str]:
    """Return the files to predict on, and name the others."""
    report = Report()
    for error in errors.values():
        report.add(UNREADABLE, error)
    if len(errors) == len(files):
        raise UnreadableImageError(
            f"None of the images can be read.\n{report.text(SHOWN_IN_ERRORS)}"
        )
    if errors:
        warn(report.text())
    return [files[row] for row in readable_rows(len(files), errors)]
