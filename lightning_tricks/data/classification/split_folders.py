"""Telling the folders of splits from the folders of classes."""

from collections.abc import Collection, Mapping
from pathlib import Path

from lightning_tricks.data.classification.class_folders import image_folders, loose_images
from lightning_tricks.data.classification.options import LayoutOptions, located
from lightning_tricks.data.folders import class_name, has_image, subfolders
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import (
    HELD_OUT,
    SPLIT_NAMES,
    SPLITS,
    VAGUE_NAMES,
    split_of,
    split_words,
)

NO_SPLIT = "Folders left out, because they are no split"
NAME_THEM = "Name the folder of each split with `images`, as in {train: a, val: b}"
POOL_THEM = "If every folder here is a class, set `images` to `.`"


def _is_plain(folder: Path) -> bool:
    """Tell whether a folder's whole name is one of a split's usual names."""
    name = folder.name.lower()
    return name not in VAGUE_NAMES and any(name in names for names in SPLIT_NAMES.values())


def _likeliest(folders: list[Path]) -> list[Path]:
    clear = [f for f in folders if set(split_words(f.name)) - set(VAGUE_NAMES)]
    return list(filter(_is_plain, folders)) or clear or folders


def _named_like_splits(children: list[Path]) -> dict[str, list[Path]]:
    candidates = [child for child in children if _is_plain(child) or has_image(child)]
    found = {
        split: [child for child in candidates if split_of(child.name) == split] for split in SPLITS
    }
    if not found["train"]:
        found["train"] = [child for child in candidates if split_of(child.name) == "trainval"]
    return {split: _likeliest(folders) for split, folders in found.items() if folders}


def _are_splits(named: dict[str, list[Path]], children: list[Path]) -> bool:
    folders = [folder for found in named.values() for folder in found]
    plain = list(filter(_is_plain, folders))
    # A folder of pictures called "train" is a class, like "bus" beside it.
    if plain and (len(plain) == len(children) or any(map(subfolders, plain))):
        return True
    if "train" not in named:
        return False
    if len(named) == 1:
        return named["train"] == list(filter(has_image, children))
    return len(folders) == len(children) or any(map(image_folders, named["train"]))


def find_split_folders(root: Path, options: LayoutOptions, report: Report) -> dict[str, Path]:
    """Return the folder of each split. Without any, the root is that of the training images."""
    if isinstance(options.images, Mapping):
        return {split: located(root, path) for split, path in options.images.items()}
    if options.images is not None:
        return {"train": located(root, options.images)}
    children = subfolders(root)
    if [class_name(child) for child in children] == list(options.known_classes):
        return {"train": root}
    named = _named_like_splits(children)
    if not _are_splits(named, children):
        inner = _wrapped_splits(root, children)
        return find_split_folders(inner, options, report) if inner else {"train": root}
    for split, folders in named.items():
        if len(folders) > 1:
            raise ValueError(
                f"Both {folders[0]} and {folders[1]} could be the {split} split. {NAME_THEM}."
            )
    found = {split: folders[0] for split, folders in named.items()}
    for child in children:
        if child not in found.values() and has_image(child):
            report.add(NO_SPLIT, str(child))
    return found


def _wrapped_splits(root: Path, children: list[Path]) -> Path | None:
    """Return the only folder with images, if it leads to splits."""
    with_images = list(filter(has_image, children))
    if len(with_images) != 1 or loose_images(root):
        return None
    inner = subfolders(with_images[0])
    named = _named_like_splits(inner)
    if "train" in named and _are_splits(named, inner):
        return with_images[0]
    return _wrapped_splits(with_images[0], inner)


def refuse_doubtful_splits(root: Path, folders: dict[str, Path]) -> None:
    """Raise if folders that were found by their names cannot serve as the splits of classes."""
    if "train" not in folders:
        raise ValueError(
            f"{root} has a {next(iter(folders))} split but no folder called train. {NAME_THEM}."
        )
    train = folders["train"]
    if len(folders) == 1 and train != root:
        for extra in image_folders(train.parent):
            if extra != train:
                raise ValueError(
                    f"{train} looks like a split, but {extra} looks like a class. {NAME_THEM}. "
                    f"{POOL_THEM}."
                )


def refuse_splits_as_classes(folder: Path, known_classes: Collection[str]) -> None:
    """Raise if reading the folders in a folder as classes might train on held-out images."""
    classes = subfolders(folder)
    if {class_name(child) for child in classes} <= set(known_classes):
        return
    held = [child for child in classes if split_of(child.name) in HELD_OUT]
    has_train = any(split_of(child.name) == "train" for child in classes)
    for child in held:
        # "valid" and "invalid" are classes, and so is "test tube" among a thousand others.
        is_usual = _is_plain(child) and child.name.lower() != "valid"
        if is_usual or (has_train and len(classes) <= 10) or _has_siblings_folders(child, classes):
            raise ValueError(
                f"{child} looks like a split, but would be a class. {NAME_THEM}. {POOL_THEM}."
            )
    for child in classes:
        inner = {split_of(path.name): path for path in subfolders(child)}
        if "train" in inner and inner.keys() & set(HELD_OUT):
            raise ValueError(
                f"{inner['train']} looks like a split within the class {child.name!r}. Lay the "
                "images out as <split>/<class>/<image> or, to divide them all anew, set `images` "
                "to `.`."
            )


def _has_siblings_folders(folder: Path, siblings: list[Path]) -> bool:
    names = [path.name for path in subfolders(folder)]
    others = (sibling for sibling in siblings if sibling != folder)
    return len(names) > 1 and any((other / names[0]).is_dir() for other in others)
