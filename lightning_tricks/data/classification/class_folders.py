"""Images laid out as one folder for each class."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_tricks.data.folders import (
    DRAWN_BOXES,
    class_name,
    files_in,
    find_files,
    has_image,
    is_image,
    subfolders,
)
from lightning_tricks.data.labelled import UNLABELLED, LabelledImages
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import split_of
from lightning_tricks.storage.files import SOFTWARE

NO_CLASS = "Left out, because it is in no class folder"
NO_IMAGE_SUFFIX = "Left out, because its name does not end like an image's"
#: What Windows and `predict` leave beside images.
CLUTTER = "thumbs.db", "desktop.ini", DRAWN_BOXES
OUR_OUTPUT = "Folders left out, because one of our commands wrote them"
SAMPLED = re.compile(r"[\\/]\d+_[^\\/]*[\\/]seed_\d+(_truncation_.+)?\.png")
#: Folders with these names hold images, and are no class.
CONTAINERS = "images", "image", "imgs", "img", "data", "jpegimages"


def loose_images(folder: Path) -> list[str]:
    return [path for path in files_in(folder) if is_image(path.rpartition(os.sep)[2])]


def image_folders(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if has_image(child)]


def unwrapped(folder: Path) -> Path:
    """Step into the second `train` of `train/train/<class>`, as archives often unpack."""
    children = image_folders(folder)
    if len(children) != 1 or loose_images(folder):
        return folder
    name = children[0].name
    is_same_split = split_of(name) is not None and split_of(name) == split_of(folder.name)
    is_wrapper = is_same_split or name == folder.name or name.lower() in CONTAINERS
    return unwrapped(children[0]) if is_wrapper else folder


def _is_our_figure(path: str) -> bool:
    if not path.endswith(".png"):
        return False
    with suppress(OSError), Path(path).open("rb") as file:
        return f"Software\0{SOFTWARE}".encode() in file.read(256)
    return False


def _are_our_output(paths: list[str], folder: str) -> bool:
    """Tell whether a folder holds only our figures, or is one that `sample` has filled."""
    names = (path.removeprefix(folder) for path in paths)
    return all(map(SAMPLED.fullmatch, names)) or all(map(_is_our_figure, paths))


def read_class_folders(folder: Path, report: Report, allow_unlabelled: bool) -> LabelledImages:
    """List `folder/<class>/**/<image>` or, if that is allowed, `folder/<image>` as one class."""
    # One walk, so that a link from one class to another repeats no file.
    prefix = os.path.join(folder, "")  # noqa: PTH118  A Path drops the last separator.
    by_folder = defaultdict(list)
    others = []
    for path in find_files(folder):
        top, separator, _ = path.removeprefix(prefix).partition(os.sep)
        if is_image(path.rpartition(os.sep)[2]):
            by_folder[top if separator else ""].append(path)
        elif separator and not path.lower().endswith(CLUTTER):
            others.append((top, path))
    loose = [path for path in by_folder.pop("", []) if not _is_our_figure(path)]
    ours = [top for top, paths in by_folder.items() if _are_our_output(paths, prefix + top)]
    for top in ours:
        del by_folder[top]
        report.add(OUR_OUTPUT, prefix + top)
    if allow_unlabelled and loose and not by_folder:
        return LabelledImages(np.array(loose), np.zeros(len(loose), np.int64), [UNLABELLED])
    classes = [path for path in subfolders(folder) if path.name not in ours]
    if not classes or (loose and not by_folder):
        message = f"{folder} has no class folders. Lay it out as [train/]<class>/<image>"
        if loose:
            message += ", or name a label file with `labels`. For a GAN, pass allow_unlabelled=True"
        raise ValueError(f"{message}.")
    empty = [str(path) for path in classes if path.name not in by_folder]
    if empty:
        raise ValueError(f"No images in {', '.join(empty)}. Add some, or remove the folder.")
    files = [by_folder[path.name] for path in classes]
    if allow_unlabelled and len(loose) > sum(map(len, files)):
        raise ValueError(
            f"{folder} holds {len(loose)} images of no class, and fewer in {classes[0]}. "
            "Move all of them into class folders, or none."
        )
    for path in loose:
        report.add(NO_CLASS, path)
    for top, path in others:
        if top in by_folder:
            report.add(NO_IMAGE_SUFFIX, path)
    return LabelledImages(
        # Unlike a list, an array of fixed-width strings is not copied into each forked worker.
        images=np.array([path for found in files for path in found]),
        labels=np.repeat(np.arange(len(classes)), [len(found) for found in files]),
        classes=[class_name(path) for path in classes],
    )
