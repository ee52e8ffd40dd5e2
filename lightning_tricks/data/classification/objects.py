"""Dataset objects, one or one for each split, in place of a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_tricks.data.classification.class_numbers import read_names
from lightning_tricks.data.classification.huggingface import is_huggingface, read_huggingface
from lightning_tricks.data.classification.options import LayoutOptions, Reading
from lightning_tricks.data.classification.torch_datasets import read_torch_dataset
from lightning_tricks.data.report import Report
from lightning_tricks.data.split_names import SPLITS, split_of

NO_SPLIT = "Left out, because its name is no split"
NO_LABELS = "Left out, because the split has no labels"


def stand_in(source: Any) -> str:
    """Return what a checkpoint stores as the root, since it cannot store the object."""
    return f"<{type(source).__name__}>"


def is_stand_in(root: str) -> bool:
    return root.startswith("<") and root.endswith(">")


def read_objects(source: Any, options: LayoutOptions, report: Report) -> Reading:
    given = source if isinstance(source, Mapping) else {"train": source}
    names = read_names(Path(), options)
    reading = Reading({}, "torch Dataset")
    for title, dataset in given.items():
        split = split_of(str(title))
        if split not in SPLITS:
            report.add(NO_SPLIT, str(title))
            continue
        if split in reading.origins:
            raise ValueError(
                f"Both {reading.origins[split]} and {title} could be the {split} split. Give a "
                "dict with the keys train, val and test."
            )
        reading.origins[split] = f"{type(dataset).__name__} {str(title)!r}"
        read = read_torch_dataset
        if is_huggingface(dataset):
            read = read_huggingface
            reading.format = "Hugging Face dataset"
        own = Report()
        images = read(dataset, split, names, options, own)
        if len(images):
            reading.splits[split] = images
            report.extend(own)
        elif split == "test":
            report.add(NO_LABELS, str(title))
        else:
            raise ValueError(
                f"The {split} dataset has no labelled image. Its items must be (image, label), or "
                "dicts whose `label_column` you name. For a GAN, pass allow_unlabelled=True."
            )
    if "train" not in reading.splits:
        raise ValueError(f"There is no train split among {list(given)}.")
    return reading
