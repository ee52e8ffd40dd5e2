"""Lists of class names, in which a name's position is its number."""

import re
from collections import Counter
from collections.abc import Collection

from lightning_tricks.data.detection.annotations import blaming, check_class_count, clean_name
from lightning_tricks.data.detection.formats.documents import (
    MAX_YAML_BYTES,
    YAML_SUFFIXES,
    check_size,
    read_yaml,
)
from lightning_tricks.storage.files import read_text

NAME_FILES = ".names", ".labels", "classes.txt", "labels.txt", "names.txt"
# `#` and `#10` are classes of keyboards and screws.
BLANK_OR_COMMENT = re.compile(r"|#+\s.*|#[^\W\d].*")


def read_names(path: str, used: Collection[int] = ()) -> list[str]:
    """Return the class names of a `data.yaml`, or of a file with one on each line.

    Args:
        path: The file.
        used: The class numbers that occur. They show whether blank lines and comments count.
    """
    is_yaml = path.lower().endswith(YAML_SUFFIXES)
    names = _yaml_names(path) if is_yaml else _line_names(path, used)
    if not any(names):
        raise ValueError(f"{path} names no class.")
    with blaming(path):
        check_class_count(len(names))
    return distinct_names(dict(enumerate(names)))


def distinct_names(names: dict[int, str]) -> list[str]:
    """Tell blank and repeated names, such as `N/A`, apart by their numbers."""
    counts = Counter(names.values())
    return [
        name if name and counts[name] == 1 else f"{name or 'unnamed'} ({number})"
        for number, name in names.items()
    ]


def _yaml_names(path: str) -> list[str]:
    names = read_yaml(path).get("names", [])
    if isinstance(names, dict):
        names = [names.get(str(label)) for label in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{path} must list the class names, or number them from 0 without gaps.")
    return list(map(clean_name, names))


def _line_names(path: str, used: Collection[int]) -> list[str]:
    text = read_text(check_size(path, MAX_YAML_BYTES))
    lines = list(map(clean_name, text.rstrip().splitlines()))
    gaps = {row for row, line in enumerate(lines) if BLANK_OR_COMMENT.fullmatch(line)}
    named = [line for row, line in enumerate(lines) if row not in gaps]
    highest = max(used, default=-1)
    if not gaps or highest < min(gaps):
        return named
    if highest >= len(named):
        return lines
    # Nobody labels with a blank, or has a class that reads like a sentence after `# `.
    if any(lines[row][1:2] in ("", " ", "#") for row in gaps.intersection(used)):
        return named
    raise ValueError(
        f"{path}:{min(gaps) + 1} is blank or a comment, and may or may not hold the place of class "
        f"{min(gaps)}. Remove that line, write a name there, or set --data.names."
    )
