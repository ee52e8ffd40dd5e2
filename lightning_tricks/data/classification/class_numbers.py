"""What numbers mean beside the names of classes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_tricks.data.classification.label_cells import sorted_classes
from lightning_tricks.data.classification.options import LayoutOptions, located
from lightning_tricks.data.classification.tables import lines_of
from lightning_tricks.data.labelled import UNLABELLED, LabelledImages

LEADING_NUMBER = re.compile(r"(\d+)($|[ ._-])")


def read_names(root: Path, options: LayoutOptions) -> list[str]:
    """Return the classes that the user listed in a file, if any."""
    if options.names is None:
        return []
    names = lines_of(located(root, options.names))
    if len(set(names)) < len(names):
        raise ValueError(f"{options.names} lists a class twice.")
    return names


def with_names(images: LabelledImages, root: Path, options: LayoutOptions) -> LabelledImages:
    """Give class folders the order in `names` or, if they are numbers, the names there."""
    own = list(images.classes)
    if options.names is None or own == [UNLABELLED] or set(own) <= set(options.known_classes):
        return images
    names = read_names(root, options)
    if set(own) <= set(names):
        return images.relabel(names)
    are_numbers = all(map(str.isdecimal, own))
    for name in own:
        if not (int(name) < len(names) if are_numbers else name in names):
            raise ValueError(
                f"The class {name!r} is neither one of the {len(names):,} in {options.names}, nor "
                "a position among them, counted from 0. Mend that file, or leave `names` out."
            )
    return replace(images, classes=[names[int(name)] for name in own]).relabel(names)


def folders_by_value(
    numbers: Collection[str], classes: Sequence[str], source: str
) -> dict[str, str] | None:
    """Return the class folder that bears each number, or None if the numbers are positions."""
    matches = {name: LEADING_NUMBER.match(name) for name in classes}
    of_value = {int(match[1]): name for name, match in matches.items() if match}
    if len(of_value) < len(classes):
        return None
    by_value = {n: of_value[int(n)] for n in numbers if int(n) in of_value}
    by_position = {n: classes[int(n)] for n in numbers if int(n) < len(classes)}
    are_bare = all(map(str.isdecimal, classes))
    if len(by_value) == len(numbers):
        if are_bare or len(by_position) < len(numbers) or by_position == by_value:
            return by_value
        other = by_value
    else:
        # As text, 10 comes before 2.
        in_order = sorted_classes(classes)
        other = {n: in_order[int(n)] for n in by_position}
    for number in sorted(by_position, key=int):
        if by_position[number] != other[number]:
            raise ValueError(
                f"In {source}, the label {number} could mean the folder {other[number]!r} or "
                f"{by_position[number]!r}. Write the folders' names there, or list them in a "
                "file given as `names`, in which the numbers then count from 0."
            )
    return None
