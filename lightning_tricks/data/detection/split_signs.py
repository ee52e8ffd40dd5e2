"""The signs by which a dataset shows its splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_tricks.data.detection.annotations import Entry
from lightning_tricks.data.detection.formats.documents import read_lines, read_yaml
from lightning_tricks.data.detection.layout import Layout
from lightning_tricks.data.detection.split_tables import SETTLE_SPLIT, stated_splits
from lightning_tricks.data.folders import is_image
from lightning_tricks.data.pairing import Mention, folder_of
from lightning_tricks.data.split_names import (
    HELD_OUT,
    SPLIT_WORD,
    VAGUE_NAMES,
    split_of,
    split_words,
)

LIST_NAME = re.compile(rf"[\d_-]*{SPLIT_WORD.pattern}[\d_-]*(list|files|images)?\.txt")
Lists = Mapping[str, str | Sequence[str]]
#: Gives an entry's split, and the file or folder that says so.
Place = Callable[[Entry], tuple[str | None, str]]
#: Held out, and beside a split with a plainer name: `eval` where there is a `val`.
ASIDE = "aside"


@dataclass
class Sign:
    """What one kind of sign says.

    Attributes:
        deliberate: Somebody chose the members one by one, so the others are not meant to train.
        members: For each split, the annotated images in each file or folder that gives it.
    """

    deliberate: bool
    members: dict[str, dict[str, set[str]]] = field(default_factory=lambda: defaultdict(dict))

    def images(self, split: str) -> set[str]:
        return set().union(*self.members.get(split, {}).values())

    def origins(self, split: str) -> list[str]:
        return sorted(self.members.get(split, {}))

    def set_vague_names_aside(self) -> "Sign":
        for split in HELD_OUT:
            vague = list(filter(_is_vague, self.origins(split)))
            if len(vague) < len(self.origins(split)):
                self.members[ASIDE] |= {place: self.members[split].pop(place) for place in vague}
        return self


def _is_vague(path: str) -> bool:
    """Tell whether the part of a path that names its split does so with a vague word."""
    deciding = next(filter(split_of, reversed(Path(path).parts)), "")
    return any(word in VAGUE_NAMES for word in split_words(deciding))


class Signs:
    """Finds the signs among a dataset's files, each only when it is asked for."""

    def __init__(self, layout: Layout, entries: list[Entry], per_image: bool) -> None:
        self.layout = layout
        self.entries = entries
        self.per_image = per_image
        self.images = {entry.image for entry in entries}

    def in_order(self, lists: Lists | None) -> Iterator[Sign]:
        if lists:
            yield self._given_lists(lists)
        if self.layout.given_splits:
            yield self._given_paths()
        if not self.per_image:
            yield self._file_names()
        for path in self.layout.dataset_yamls:
            yield self._yaml(Path(path))
        yield self._found_lists()
        yield self.tables
        yield self.folders(lambda entry: entry.image)
        yield self.folders(lambda entry: entry.source)

    def _by(self, deliberate: bool, place: Place) -> Sign:
        sign = Sign(deliberate)
        for entry in self.entries:
            split, origin = place(entry)
            sign.members[split or ""].setdefault(origin, set()).add(entry.image)
        return sign

    def _given_paths(self) -> Sign:
        given = self.layout.given_splits

        def place(entry: Entry) -> tuple[str | None, str]:
            path = entry.source if entry.source in given else entry.image
            is_file = path == entry.source and not self.per_image
            return given.get(path), self.layout.relative(path if is_file else folder_of(path))

        return self._by(True, place)

    def _file_names(self) -> Sign:
        def place(entry: Entry) -> tuple[str | None, str]:
            origin = self.layout.relative(entry.source)
            # Some tools save such a file for each image too, under the image's name.
            if Path(origin).stem == Path(entry.image).stem:
                origin = folder_of(origin)
            stated = None if self.layout.as_of_old_run else entry.split
            return stated or split_of(origin), origin

        return self._by_names(place)

    def folders(self, path_of: Callable[[Entry], str]) -> Sign:
        def place(entry: Entry) -> tuple[str | None, str]:
            folder = folder_of(self.layout.relative(path_of(entry)))
            return split_of(folder), folder

        return self._by_names(place)

    def _by_names(self, place: Place) -> Sign:
        sign = self._by(False, place).set_vague_names_aside()
        for split in HELD_OUT:
            # A whole dataset that is called `dev` is not thereby held out.
            if all(map(_is_vague, sign.origins(split))) and sign.images(split) == self.images:
                del sign.members[split]
        return sign

    def _given_lists(self, lists: Lists) -> Sign:
        sign = Sign(deliberate=True)
        for split, paths in lists.items():
            for path in _as_list(paths):
                members = self._listed(str(self.layout.located(path)))
                if not members:
                    raise ValueError(f"{path} names no annotated image. Correct --data.lists.")
                sign.members[split][path] = members
        return sign

    def _found_lists(self) -> Sign:
        texts = {Path(path) for path in self.layout.files if path.lower().endswith(".txt")}
        paths = list(filter(self._is_list, texts))
        # VOC has other lists for segmentation, layout and actions.
        main = [path for path in paths if path.parent.name.lower() == "main"]
        sign = self._lists(main or paths)
        if main or self.layout.as_of_old_run:
            return sign.set_vague_names_aside()
        others = self._lists(list(filter(self._is_list_by_content, texts - set(paths))))
        # Without a list of held-out images, `broken_train.txt` is hardly the training set.
        if not any(each.images(split) for each in (sign, others) for split in HELD_OUT):
            return sign.set_vague_names_aside()
        has_train = bool(sign.images("train"))
        for split, members in others.members.items():
            if split in HELD_OUT or not has_train:
                sign.members[split] |= members
        if others.members:
            self._doubt_rival_splits(sign)
        return sign.set_vague_names_aside()

    def _lists(self, paths: list[Path]) -> Sign:
        files = defaultdict(list)
        for path in sorted(paths):
            files[split_of(path.name) or ""].append(str(path))
        if "train" in files:
            files.pop("trainval", None)
        sign = Sign(deliberate=True)
        for split, own in files.items():
            sign.members[split] = {self.layout.relative(path): self._listed(path) for path in own}
        return sign

    def _doubt_rival_splits(self, sign: Sign) -> None:
        """Stop where files divide the same images in several ways, as folds do."""
        for split in HELD_OUT:
            if len(sign.origins(split)) > 1 and sign.images(split) & sign.images("train"):
                first, second = sign.origins(split)[:2]
                self.layout.doubt(
                    f"{first} and {second} in {self.layout.root} belong to different splits of "
                    "the same images.",
                    SETTLE_SPLIT,
                )

    @cached_property
    def tables(self) -> Sign:
        """What tables say, unless the caller has placed the images."""
        sign = Sign(deliberate=True)
        if self.layout.given_splits or self.layout.as_of_old_run:
            return sign
        sources = {entry.source for entry in self.entries}
        for path, split, names in stated_splits(self.layout, sources):
            # Of namesakes, a row means the one in the folder of its own split.
            source = f"{folder_of(path)}/{split}.csv"
            if images := self.images.intersection(self._found(names, source, path)):
                sign.members[split][self.layout.relative(path)] = images
        self._doubt_rival_splits(sign)
        holds_out = any(map(sign.images, HELD_OUT))
        return sign.set_vague_names_aside() if holds_out else Sign(deliberate=True)

    def _is_list_by_content(self, path: Path) -> bool:
        """Tell `pets_val.txt` from `val_log.txt`, and from VOC's lists for single classes."""
        index = self.layout.index
        if path.stem in index or not split_of(path.name):
            return False
        try:
            lines = [line for _, line in read_lines(str(path))]
        except ValueError:
            return False
        names = [line for line in lines if line in index or is_image(line.split()[0])]
        return 2 * len(names) > len(lines) and any(self._name_in(name) in index for name in names)

    def _is_list(self, path: Path) -> bool:
        if not LIST_NAME.fullmatch(path.name.lower()) or path.stem in self.layout.index:
            return False
        if not _is_vague(path.name):
            return True
        # `eval.txt` is as often a log.
        try:
            return any(
                self._name_in(line) in self.layout.index for _, line in read_lines(str(path))
            )
        except ValueError:
            return False

    def _name_in(self, line: str) -> str:
        # Some lists follow a name with a number or with boxes.
        return line if line in self.layout.index else line.split()[0]

    def _found(self, names: list[str], source: str, path: str) -> list[str | None]:
        candidates = self.layout.candidates
        mentions = [Mention(name, path, candidates(name, source, self.images)) for name in names]
        return self.layout.find_images(mentions)

    def _listed(self, path: str) -> set[str]:
        images = set()
        lines = read_lines(path)
        found = self._found([self._name_in(line) for _, line in lines], path, path)
        for (number, _), image in zip(lines, found, strict=True):
            if image:
                images.add(image)
            else:
                self.layout.report.add("Listed, but there is no such image", f"{path}:{number}")
        return images & self.images

    def _yaml(self, path: Path) -> Sign:
        content = read_yaml(str(path))
        places: dict[Path, set[str]] = defaultdict(set)
        keys = [key for key in content if SPLIT_WORD.fullmatch(key)]
        plain = {split_of(key) for key in keys if key not in VAGUE_NAMES}
        for key in keys:
            split = ASIDE if key in VAGUE_NAMES and split_of(key) in plain else split_of(key)
            for value in dict.fromkeys(filter(None, _as_list(content[key]))):
                if place := _yaml_place(path, content.get("path"), value):
                    places[place].add(split or "")
                else:
                    self.layout.report.add("Named as a split, but not there", f"{path}: {value}")
        below = self._images_below([str(place) for place in places if place.is_dir()])
        sign = Sign(deliberate=True)
        for place, splits in places.items():
            members = below[str(place)] if place.is_dir() else self._listed(str(place))
            for split in splits:
                origin = f"{self.layout.relative(str(place))} ({path.name})"
                is_folder_of_all = split == "train" and place.is_dir()
                sign.members[split][origin] = (
                    _not_held(members, place) if is_folder_of_all else members
                )
        return sign

    def _images_below(self, folders: list[str]) -> dict[str, set[str]]:
        by_folder = defaultdict(list)
        for image in self.images:
            by_folder[os.path.dirname(image)].append(image)  # noqa: PTH120  A Path for each is slow.
        below: dict[str, set[str]] = {folder: set() for folder in folders}
        for folder, images in by_folder.items():
            for above in below.keys() & {folder, *map(str, Path(folder).parents)}:
                below[above].update(images)
        return below


def _not_held(images: set[str], folder: Path) -> set[str]:
    """Pass over the held-out folders within a training folder."""
    start = len(str(folder))
    return {
        image for image in images if split_of(folder_of(image[start:])) not in HELD_OUT
    } or images


def _as_list(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(each) for each in values if isinstance(each, str | Path)]


def _yaml_place(path: Path, base: Any, value: str) -> Path | None:
    """Such paths are often another machine's, so try ever shorter ends of them."""
    whole = f"{base if isinstance(base, str) else ''}/{value}"
    steps = [step for step in re.split(r"[\\/]", whole) if step not in ("..", "")][-64:]
    places = (path.parent.joinpath(*steps[start:]) for start in range(len(steps)))
    # Unlike a Path's own method, this survives a name that is too long.
    return next(filter(os.path.exists, places), None)
