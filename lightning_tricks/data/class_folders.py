"""Datasets laid out as one folder for each class."""

import os
import warnings
from pathlib import Path

import numpy as np

from lightning_tricks.data.folders import class_name, find_images, is_image, subfolders
from lightning_tricks.data.labelled import LabelledImages, Splits
from lightning_tricks.data.split_names import SPLIT_NAMES

UNLABELLED = "image"


def read_class_folders(folder: Path, allow_unlabelled: bool = False) -> LabelledImages:
    """List `folder/<class>/**/<image>` or, if that is allowed, `folder/<image>` as one class."""
    classes = subfolders(folder)
    loose = sorted(entry.path for entry in os.scandir(folder) if is_image(entry.name))
    if allow_unlabelled and loose and not any(map(find_images, classes)):
        return LabelledImages(np.array(loose), np.zeros(len(loose), np.int64), [UNLABELLED])
    if not classes:
        raise ValueError(
            f"{folder} has no class folders. Lay it out as [train/]<class>/<image>."
            + " For a GAN, pass allow_unlabelled=True." * bool(loose)
        )
    files = [find_images(path) for path in classes]
    if empty := [str(path) for path, found in zip(classes, files, strict=True) if not found]:
        raise ValueError(f"No images in {', '.join(empty)}. Add some, or remove the folder.")
    if allow_unlabelled and len(loose) > sum(map(len, files)):
        raise ValueError(
            f"{folder} holds {len(loose)} images of no class, and fewer in {classes[0]}. "
            "Move all of them into class folders, or none."
        )
    if loose:
        warnings.warn(
            f"Left out {len(loose)} image(s) of no class, such as {loose[0]}", stacklevel=2
        )
    return LabelledImages(
        # Unlike a list, an array of fixed-width strings is not copied into each forked worker.
        images=np.array([path for found in files for path in found]),
        labels=np.repeat(np.arange(len(classes)), [len(found) for found in files]),
        classes=[class_name(path) for path in classes],
    )


def read_folder_splits(root: Path, allow_unlabelled: bool = False) -> Splits:
    """Read `root/<split>/<class>/`, or `root/<class>/` as a training split alone."""
    children = subfolders(root)
    folders = {}
    for split, names in SPLIT_NAMES.items():
        matches = [child for child in children if child.name.lower() in names]
        if len(matches) > 1:
            raise ValueError(f"Both {matches[0]} and {matches[1]} could be the {split} split.")
        if matches:
            folders[split] = matches[0]

    # A folder of pictures called "train" is a class, like "bus" beside it.
    others = [child for child in children if child not in folders.values()]
    if not children or (others and not any(map(subfolders, folders.values()))):
        return {"train": read_class_folders(root, allow_unlabelled)}
    if "train" not in folders:
        raise ValueError(f"{root} has a {next(iter(folders))} split but no folder called train.")
    if len(folders) == 1 and (extra := next(filter(find_images, others), None)):
        raise ValueError(
            f"{folders['train']} looks like a split, but {extra} looks like a class. "
            "Use the first as the root, or call the second val or test."
        )
    labelled = subfolders(folders["train"])
    if (
        labelled
        and "test" in folders
        and not subfolders(folders["test"])
        and find_images(folders["test"])
    ):
        warnings.warn(f"Left out {folders.pop('test')}: it has no class folders", stacklevel=2)
    return {
        split: read_class_folders(folder, allow_unlabelled) for split, folder in folders.items()
    }
