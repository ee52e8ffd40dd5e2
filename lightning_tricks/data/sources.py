"""From a dataset's name or folder to its splits."""

from pathlib import Path

import numpy as np
from torchvision import datasets

from lightning_tricks.data.class_folders import read_folder_splits
from lightning_tricks.data.folders import has_image
from lightning_tricks.data.fonts import default_fonts, font_files, render_fonts
from lightning_tricks.data.idx import read_idx_splits
from lightning_tricks.data.labelled import LabelledImages, Splits
from lightning_tricks.data.locking import one_at_a_time

TORCHVISION_SETS = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashionmnist": datasets.FashionMNIST,
}


def read_splits(root: str, download_dir: str, allow_unlabelled: bool = False) -> Splits:
    """Return the splits of a folder or, where there is none, of the dataset of that name."""
    folder = Path(root).expanduser()
    if folder.is_dir():
        # A stray font among class folders of images must not hide them.
        if not has_image(folder) and (fonts := font_files(folder)):
            return render_fonts(fonts)
        return read_idx_splits(folder) or read_folder_splits(folder, allow_unlabelled)
    name = _plain_name(root)
    if name == "digits":
        return {"train": read_digits()}
    if name == "fonts":
        return render_fonts(default_fonts())
    if name in TORCHVISION_SETS:
        return {split: read_torchvision(name, split, download_dir) for split in ("train", "test")}
    raise FileNotFoundError(
        f"The data root {root!r} is neither a folder nor one of digits, fonts, cifar10, cifar100, "
        "mnist and fashion_mnist."
    )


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
