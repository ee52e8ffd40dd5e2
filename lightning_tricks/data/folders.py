"""Finding the files below a folder: each of them once, and none that a run wrote."""

import os
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_tricks.data.split_names import split_of
from lightning_tricks.storage.run_folder import RunFolder

# HEIC is listed although Pillow needs a plugin for it: such photos must not be skipped silently.
VIDEO_SUFFIXES = ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm"),
)
#: How the pictures end that `predict` draws.
DRAWN_BOXES = ".boxes.jpg"
SYSTEM_FOLDERS = "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"
RUN_NAME = re.compile(r"version_\d+")
WANDB_RUN_NAME = re.compile(r"(offline-)?run-\d{8}_\d{6}-\w+")
#: The folders in which our commands, Lightning and W&B collect their runs.
RUN_ROOTS = "runs", "lightning_logs", "wandb"


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    is_ours = name.endswith(DRAWN_BOXES)
    return is_visible(name) and name.lower().endswith(IMAGE_SUFFIXES) and not is_ours


def class_name(folder: Path) -> str:
    # macOS writes accents as separate characters.
    return unicodedata.normalize("NFC", folder.name)


def is_output(folder: Path) -> bool:
    """Tell whether a folder is a run's, or only collects runs."""
    if WANDB_RUN_NAME.fullmatch(folder.name):
        return True
    if RUN_NAME.fullmatch(folder.name):
        run = RunFolder(folder)
        marks = run.lock, run.metrics, run.checkpoints, folder / "hparams.yaml"
        return any(mark.exists() for mark in marks) or not any(folder.iterdir())
    if folder.name in RUN_ROOTS:
        return _leads_to_a_run(folder, depth=4)
    return False


def _leads_to_a_run(folder: Path, depth: int) -> bool:
    with os.scandir(folder) as entries:
        children = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    if any(map(is_output, children)):
        return True
    return depth > 1 and any(_leads_to_a_run(child, depth - 1) for child in children)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike the entry's own method, this survives a link to itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _leads_back(link: str) -> bool:
    """Tell whether a link points at a folder that holds it."""
    return Path(link).parent.resolve().is_relative_to(Path(link).resolve())


def _may_enter(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and _leads_back(entry.path):
        return False
    return not is_output(Path(entry))


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if is_visible(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """Return the folders in a folder that may hold data."""
    found = [Path(e) for e in _visible_entries(folder) if _is_folder(e) and _may_enter(e)]
    return sorted((path for path in found if not _holds_only_runs(path)), key=class_name)


def _holds_only_runs(folder: Path, depth: int = 3) -> bool:
    """Recognise a `default_root_dir` of any name."""
    found = False
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_image(entry.name):
                return False
            if is_visible(entry.name) and entry.is_dir(follow_symlinks=False):
                found = is_output(Path(entry))
                found = found or (depth > 1 and _holds_only_runs(Path(entry), depth - 1))
                if not found:
                    return False
    return found


def files_in(folder: Path) -> list[str]:
    """Return the files that lie directly in a folder, sorted."""
    return [entry.path for entry in _visible_entries(folder) if not _is_folder(entry)]


def walk(folder: Path, wanted: Callable[[str], bool] = is_visible) -> Iterator[str]:
    """Yield the files at any depth below a folder.

    What links lead to comes last, and only if it is new. Links that put one folder or image into
    several splits are all followed, since they are what defines those splits.
    """
    seen: set[tuple[str, str | None]] = set()
    linked_images: list[tuple[str, str | None]] = []
    waiting: deque[tuple[str, str, str | None]] = deque()
    waiting.append((str(folder), os.path.realpath(folder), None))
    while waiting:
        parent, real_parent, split = waiting.pop()
        if (real_parent, split) in seen:
            continue
        seen.add((real_parent, split))
        for entry in _visible_entries(parent):
            if _is_folder(entry):
                if _may_enter(entry):
                    queue = waiting.appendleft if entry.is_symlink() else waiting.append
                    queue((entry.path, os.path.realpath(entry), split_of(entry.name) or split))
            elif wanted(entry.name):
                # Stores of blobs link equal label files to one, so only images count as repeated.
                if entry.is_symlink() and is_image(entry.name):
                    linked_images.append((entry.path, split))
                else:
                    yield entry.path
    for path, split in sorted(linked_images, key=lambda pair: pair[0]):
        target = os.path.realpath(path)
        real_parent, name = os.path.split(target)
        was_listed = (real_parent, split) in seen and is_image(name) and os.path.lexists(target)
        if not was_listed and (target, split) not in seen:
            seen.add((target, split))
            yield path


def find_files(folder: Path, wanted: Callable[[str], bool] = is_visible) -> list[str]:
    """Return the files at any depth below a folder, sorted."""
    return sorted(walk(folder, wanted))


def find_images(folder: Path) -> list[str]:
    return find_files(folder, is_image)


def has_image(folder: Path) -> bool:
    # Mostly the first entry tells, where the walk would list and sort them all.
    with os.scandir(folder) as entries:
        if any(is_image(entry.name) and entry.is_file() for entry in entries):
            return True
    return any(walk(folder, is_image))


def input_images(source: str | Path) -> list[str]:
    """Return one file, or the images below a folder."""
    source = Path(source).expanduser()
    if source.is_file():
        return [str(source)]
    files = find_images(source)
    videos = find_files(source, lambda name: name.lower().endswith(VIDEO_SUFFIXES))
    if videos:
        warnings.warn(
            f"Left out {len(videos):,} video(s), such as {videos[0]}. Give each by its own path.",
            stacklevel=2,
        )
    if not files:
        raise ValueError(f"There are no images in {source}.")
    return files
