"""Finding the image that an annotation or a list means, whatever the folders are called."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.split_names import SPLIT_NAMES

SPLIT_OF_WORD = {word: split for split, words in SPLIT_NAMES.items() for word in words}
# Pascal VOC's name for the training and validation images together.
SPLIT_OF_WORD |= {f"train{word}": "trainval" for word in SPLIT_NAMES["val"]}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_OF_WORD)})(?![a-z])")


def parts(path: str) -> list[str]:
    """Cut a path from any system into its parts, in the form in which they are compared."""
    return unicodedata.normalize("NFC", path).lower().replace("\\", "/").split("/")


def image_stem(path: str) -> str:
    name = parts(path)[-1]
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def split_of(path: str) -> str | None:
    """Return the split that the deepest part of a path names.

    >>> split_of("train_data/ValidImages"), split_of("instances_train2017.json"), split_of("oval")
    ('val', 'train', None)
    """
    for part in reversed(parts(re.sub("(?<=[a-z])(?=[A-Z])", "_", path))):
        splits = {SPLIT_OF_WORD[word] for word in SPLIT_WORD.findall(part)}
        if len(splits) == 1:
            return splits.pop()
    return None


def nearest(candidates: Iterable[str], reference: str) -> list[str]:
    """Return the paths that share the most parts with another."""
    wanted = set(parts(reference))
    shared = {path: len(wanted & set(parts(path))) for path in candidates}
    most = max(shared.values(), default=0)
    return [path for path in shared if shared[path] == most]


class ImageIndex:
    """Image files by their names without folder and suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self.by_stem[image_stem(path)].append(path)

    def __contains__(self, name: str) -> bool:
        return image_stem(name) in self.by_stem

    def find(self, name: str, source: str) -> str | None:
        """Return the image that the file `source` calls `name`."""
        found = self.by_stem.get(image_stem(name), [])
        if len(found) > 1:
            split = split_of(source if source.lower().endswith(".json") else folder_of(source))
            found = [path for path in found if split_of(folder_of(path)) == split] or found
            found = nearest(nearest(found, name), source)
        if len(found) > 1:
            found = [path for path in found if folder_of(path) == folder_of(source)] or found
        if len(found) > 1:
            raise ValueError(
                f"{source} could mean {found[0]} or {found[1]}. Name the folder of the images "
                "with `images`, or remove one of the two."
            )
        return found[0] if found else None


def folder_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0]
