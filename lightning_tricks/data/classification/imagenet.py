"""Labels for a flat folder that name no images, but follow their order, as ImageNet's do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_tricks.data.classification.tables import UnreadableTableError, lines_of
from lightning_tricks.data.labelled import LabelledImages

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"


def read_in_order(path: Path, images: list[str], classes: Sequence[str]) -> LabelledImages | None:
    """Return the images with the class on each one's line, or None if the file is not that."""
    try:
        lines = lines_of(path)
    except UnreadableTableError:
        return None
    if len(lines) != len(images):
        return None
    if path.name == GROUND_TRUTH:
        synsets = _synsets(path.with_name("meta.mat"))
        lines = [synsets.get(line, line) for line in lines]
    # A list of the classes themselves says nothing of the images.
    if not set(lines) <= set(classes) or sorted(lines) == sorted(classes):
        return None
    # Order is only certain where the names count up with equally many digits.
    if len({len(Path(image).stem) for image in images}) > 1:
        raise ValueError(
            f"{path} has a class for each image, but their order is unclear. Write each image's "
            "name before its class."
        )
    return LabelledImages.named(np.array(sorted(images)), [(line,) for line in lines], classes)


def _synsets(meta: Path) -> dict[str, str]:
    """Return the WordNet id of each of the development kit's numbers, which are not sorted."""
    from scipy.io import loadmat

    if not meta.is_file():
        raise FileNotFoundError(f"{GROUND_TRUTH} needs the development kit's {meta} beside it.")
    synsets = loadmat(meta, squeeze_me=True)["synsets"]
    return {str(int(row["ILSVRC2012_ID"])): str(row["WNID"]) for row in synsets}
