"""Labels that come as Python values, from a dataset object."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_tricks.data.classification.label_cells import Names, sorted_classes
from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.labelled import UNLABELLED, ImageStore, LabelledImages
from lightning_tricks.data.report import Report

NO_LABEL = "Left out, because it has no label"


def labelled_rows(
    store: ImageStore,
    split: str,
    labels: Mapping[int, Any],
    names: Sequence[str],
    options: LayoutOptions,
    report: Report,
    lists_positions: bool = False,
) -> LabelledImages:
    """Return the rows of a store that have labels.

    Args:
        store: The images.
        split: What they are called in messages.
        labels: By row: a name, a position, a list of either, or a 0 or 1 for each class.
        names: The classes, if the dataset or the user gives them.
        options: What the user has settled.
        report: Gets the rows without a label.
        lists_positions: Whether a list of numbers is known to hold positions.
    """
    values = {row: _plain(label) for row, label in labels.items()}
    if options.allow_unlabelled and all(value is None for value in values.values()):
        values = dict.fromkeys(values, UNLABELLED)
    lists = [value for value in values.values() if isinstance(value, list)]
    is_vector = not lists_positions and _are_vectors(lists)
    if is_vector:
        names = names or [str(position) for position in range(len(lists[0]))]
        values = {row: np.flatnonzero(value).tolist() for row, value in values.items()}
    elif lists and not lists_positions and all(len(value) == 1 for value in lists):
        values = {row: v[0] if isinstance(v, list) else v for row, v in values.items()}
        lists = []
    multi_label = options.multi_label
    if multi_label is None:
        multi_label = any(isinstance(v, list) and len(v) != 1 for v in values.values())

    classes_of: dict[int, Names] = {}
    for row, value in values.items():
        place = f"{split}[{row}]"
        items = value if isinstance(value, list) else [value]
        if len(items) > 1 and not multi_label:
            raise ValueError(f"{place} has the labels {items}, but multi_label is false.")
        # Hugging Face marks an unlabelled image with -1.
        if value is None or (value == -1 and names) or not (items or multi_label):
            report.add(NO_LABEL, place)
        else:
            classes_of[row] = tuple(_name(item, names, place) for item in items)
    used = {name for own in classes_of.values() for name in own}
    classes = [*names, *sorted_classes(used - set(names))]
    images = np.array([f"{split}[{row}]" for row in classes_of], str)
    return replace(
        LabelledImages.named(images, list(classes_of.values()), classes, multi_label), store=store
    )


def _plain(label: Any) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    return [_plain(item) for item in label] if isinstance(label, list | tuple) else label


def _are_vectors(lists: list[list[Any]]) -> bool:
    lengths = set(map(len, lists))
    is_binary = all(item in (0, 1) for value in lists for item in value)
    return is_binary and len(lengths) == 1 and lengths.pop() > 1


def _name(label: Any, names: Sequence[str], place: str) -> str:
    if isinstance(label, str):
        return label
    if not (isinstance(label, int | float) and float(label).is_integer()):
        raise ValueError(f"{place} has the label {label!r:.60}, which is no class.")
    if not names:
        return str(int(label))
    if not 0 <= label < len(names):
        raise ValueError(f"{place} has the label {label}, but there are {len(names)} classes.")
    return names[int(label)]
