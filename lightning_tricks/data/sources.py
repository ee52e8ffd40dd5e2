"""From a dataset's name or folder to its splits."""

from pathlib import Path

import numpy as np
from torchvision import datasets

from lightning_tricks.data.classification import huggingface
from lightning_tricks.data.classification.class_numbers import with_names
from lightning_tricks.data.classification.layout import Layout
from lightning_tricks.data.classification.objects import is_stand_in, read_objects
from lightning_tricks.data.classification.options import LayoutOptions, Reading
from lightning_tricks.data.folders import has_image
from lightning_tricks.data.fonts import default_fonts, font_files, render_fonts
from lightning_tricks.data.idx import read_idx_splits
from lightning_tricks.data.labelled import LabelledImages
from lightning_tricks.data.locking import one_at_a_time
from lightning_tricks.data.report import Report

TORCHVISION_SETS = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashionmnist": datasets.FashionMNIST,
}


def read_source(root: str, download_dir: str, options: LayoutOptions, report: Report) -> Reading:
    """Read a folder or, where there is none, the dataset of that name."""
    folder = Path(root).expanduser()
    if folder.is_dir():
        return _read_folder(folder if folder.parts else Path.cwd(), options, report)
    if root.startswith(huggingface.PREFIX):
        return read_objects(huggingface.load_named(root), options, report)
    name = _plain_name(root)
    if name == "digits":
        return Reading({"train": read_digits()}, "scikit-learn's digits")
    if name == "fonts":
        return Reading(render_fonts(default_fonts()), "rendered fonts")
    if name in TORCHVISION_SETS:
        splits = {split: read_torchvision(name, split, download_dir) for split in ("train", "test")}
        return Reading(splits, "torchvision's files", dict.fromkeys(splits, download_dir))
    if is_stand_in(root):
        raise FileNotFoundError(
            f"The run's data was a {root[1:-1]}, which a checkpoint cannot store. Pass it again in "
            "Python, as in Run.open(path, data=ImageData(dataset)), or name a folder as the root."
        )
    if folder.is_file():
        raise ValueError(
            f"The data root {root} is a file. Give the folder of the images as the root and, if "
            "this file labels them, give it as `labels`."
        )
    raise FileNotFoundError(
        f"The data root {root!r} is neither a folder nor one of digits, fonts, cifar10, cifar100, "
        "mnist and fashion_mnist."
    )


def _read_folder(folder: Path, options: LayoutOptions, report: Report) -> Reading:
    if huggingface.is_saved(folder):
        return read_objects(huggingface.load_saved(folder), options, report)
    # A stray font or table among class folders of images must not hide them.
    has_images = options.images is not None or has_image(folder)
    fonts = [] if has_images else font_files(folder)
    if fonts:
        return Reading(render_fonts(fonts), "rendered fonts")
    idx = read_idx_splits(folder)
    if idx:
        named = {split: with_names(images, folder, options) for split, images in idx.items()}
        return Reading(named, "idx files")
    parquet = {} if has_images else huggingface.load_parquet(folder)
    if parquet:
        return read_objects(parquet, options, report)
    return Layout(folder, options, report).read()


def is_fixed(root: str) -> bool:
    """Tell whether a root names a built-in dataset, which can neither gain nor lose images."""
    is_folder = Path(root).expanduser().is_dir()
    return not is_folder and _plain_name(root) in ("digits", *TORCHVISION_SETS)


def _plain_name(root: str) -> str:
    return root.lower().replace("-", "").replace("_", "")


def read_digits() -> LabelledImages:
    """Return the 1,797 handwritten 8x8 digits that come with scikit-learn."""
    from sklearn.datasets import load_digits  # Half a second that other sources need not pay.

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    return LabelledImages(pixels, digits.target.astype(np.int64), list("0123456789"))


def read_torchvision(name: str, split: str, download_dir: str) -> LabelledImages:
    folder = Path(download_dir).expanduser()
    try:
        # The commands read the data on each rank before a Trainer could call `prepare_data`.
        with one_at_a_time(folder / f".{name}.lock"):
            dataset = TORCHVISION_SETS[name](folder, train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(f"Could not download {name} into {folder}: {error}") from error
    labels = np.asarray(dataset.targets, dtype=np.int64)
    return LabelledImages(np.asarray(dataset.data), labels, list(dataset.classes))
