"""Finding the image that a label means, however its name is spelled and its folders are called."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from lightning_tricks.data.folders import IMAGE_SUFFIXES
from lightning_tricks.data.split_names import split_of

# Label Studio puts this before the name of a file that was uploaded or exported.
UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)(?=.)")


def parts(path: str) -> list[str]:
    """Cut a path or URL from any system into its parts, in the form in which they are compared.

    >>> parts("C:\\\\Set\\\\%C3%89cran.PNG"), parts("/data/local-files/?d=set/a.jpg")[-2:]
    (['c:', 'set', 'écran.png'], ['set', 'a.jpg'])
    """
    if "?" in path:
        path = path.replace("/?d=", "/")
        path = path.partition("?")[0] if "://" in path else path
    text = unicodedata.normalize("NFC", unquote(path, errors="surrogateescape"))
    return text.lower().replace("\\", "/").split("/")


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def image_stem(path: str) -> str:
    return _without_suffix(parts(path)[-1])


def folder_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0]


def _name_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _as_uploaded(stem: str) -> str:
    """Spell a name as Django, on which Label Studio is built, stores it."""
    return re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_"))


class _Namesakes:
    """Images of one stem. Each way of narrowing them is worked out once, so a search is short."""

    def __init__(self, paths: list[str], root: str) -> None:
        self.paths = paths
        self.root = root

    @cached_property
    def _by_trait(self) -> dict[Hashable, "_Namesakes"]:
        groups = defaultdict(list)
        for path in self.paths:
            for trait in set(self._traits(path)):
                groups[trait].append(path)
        return {
            trait: _Namesakes(paths, self.root)
            for trait, paths in groups.items()
            if len(paths) < len(self.paths)
        }

    def _traits(self, path: str) -> Iterator[Hashable]:
        yield "split", split_of(folder_of(path.removeprefix(self.root)))
        yield "folder", folder_of(path)
        yield from _placed_folders(path)
        yield from _folders(path)
        yield "name", parts(path)[-1]
        yield "spelling", _name_of(path)
        yield "spelling", _name_of(path).rpartition(".")[0]

    def narrowed(self, traits: Iterable[Hashable]) -> "_Namesakes":
        """Keep those with each trait in turn, the rarest first, unless none would be left."""
        if len(self.paths) == 1:
            return self
        telling = [trait for trait in traits if trait in self._by_trait]
        telling.sort(key=lambda trait: len(self._by_trait[trait].paths))
        left = self
        for trait in telling:
            if len(left.paths) > 1:
                left = left._by_trait.get(trait, left)
        return left


def _placed_folders(path: str) -> list[Hashable]:
    return list(enumerate(reversed(parts(path)[:-1])))


def _folders(path: str) -> list[Hashable]:
    return list(parts(path)[:-1])


class Mention(NamedTuple):
    """A name, the file or folder of labels that has it, and the images that it may mean."""

    name: str
    source: str
    images: list[str]


class ImageIndex:
    """Image files by their names without folder and suffix.

    Names match whatever their case, Unicode form and percent-encoding.

    Args:
        paths: The images.
        root: The dataset's folder, whose own name says nothing about a split.
    """

    def __init__(self, paths: Iterable[str], root: str | os.PathLike[str] = "") -> None:
        self.root = os.fspath(root)
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self.by_stem[image_stem(path)].append(path)
        self._namesakes: dict[str, _Namesakes] = {}

    @cached_property
    def _uploaded_stems(self) -> dict[str, str | None]:
        stems: dict[str, str | None] = {}
        for stem in self.by_stem:
            uploaded = _as_uploaded(stem)
            stems[uploaded] = None if uploaded in stems else stem
        return stems

    def _stem(self, name: str) -> str | None:
        file_name = parts(name)[-1]
        stem = _without_suffix(file_name)
        for candidate in stem, file_name:
            if candidate in self.by_stem:
                return candidate
        prefix = UPLOAD_PREFIX.match(stem)
        if not prefix:
            return None
        stem = stem[prefix.end() :]
        return stem if stem in self.by_stem else self._uploaded_stems.get(stem)

    def __contains__(self, name: str) -> bool:
        return self._stem(name) is not None

    def candidates(self, name: str, source: str) -> list[str]:
        """Return the images that fit best what the file `source` calls `name`."""
        stem = self._stem(name)
        if stem is None:
            return []
        if len(self.by_stem[stem]) == 1:
            return self.by_stem[stem]
        if stem not in self._namesakes:
            self._namesakes[stem] = _Namesakes(self.by_stem[stem], self.root)
        # A file for one image is named after that image; any other may be named after a split.
        source_stem = _without_suffix(parts(source)[-1].rpartition(".")[0])
        is_own = source_stem == stem
        relative = source.removeprefix(self.root)
        split = split_of(folder_of(relative) if is_own else relative)
        named_split = split_of(folder_of(name.removeprefix(self.root)))
        left = self._namesakes[stem]
        left = left.narrowed([("split", split or named_split)])
        left = left.narrowed(_placed_folders(name)).narrowed(_folders(name))
        left = left.narrowed([] if is_own else [source_stem])
        left = left.narrowed([("folder", folder_of(source))])
        left = left.narrowed(_placed_folders(source)).narrowed(_folders(source))
        left = left.narrowed([("name", parts(name)[-1]), ("spelling", _name_of(name))])
        return left.paths

    def without_strays(self, mentions: Sequence[Mention]) -> list[list[str]]:
        """Return each mention's images, less the namesakes of an image that is gone.

        A name alone cannot tell that from an image that was moved. The names around it can.
        """
        found = [mention.images for mention in mentions]
        by_source = defaultdict(list)
        for row, mention in enumerate(mentions):
            if mention.images:
                by_source[mention.source].append(row)
        for rows in by_source.values():
            by_folder = defaultdict(list)
            for row in rows:
                by_folder[folder_of(mentions[row].name)].append(row)
            for own in by_folder.values():
                avoided = self._avoided_folders([mentions[row] for row in own])
                for row in own if avoided else ():
                    found[row] = [image for image in found[row] if folder_of(image) not in avoided]
            # Where most of a file's paths are true, the others lead nowhere.
            true = {
                row: [image for image in found[row] if self._is_at(mentions[row].name, image)]
                for row in rows
                if folder_of(mentions[row].name)
            }
            if 2 * sum(map(bool, true.values())) > len(rows):
                for row, images in true.items():
                    found[row] = images
        return found

    def _is_at(self, name: str, image: str) -> bool:
        """Tell whether an image is in or below the folder that a name gives."""
        folders = parts(image)[-2:-1] + parts(image.removeprefix(self.root))[:-1]
        return any(folder in folders for folder in parts(name)[-2:-1])

    def _avoided_folders(self, mentions: list[Mention]) -> set[str]:
        """Return the folders that these names pass over wherever they have a choice."""
        landed = Counter(folder_of(image) for mention in mentions for image in mention.images)
        if len(landed) == 1:
            return set()
        chosen = [mention.images[0] for mention in mentions if len(mention.images) == 1]
        chosen = [image for image in chosen if len(self.by_stem[image_stem(image)]) > 1]
        stems = set(map(image_stem, chosen))
        is_written = any(self._is_at(mentions[0].name, image) for image in chosen)
        # Unless the names spell out their folder, a few chance namesakes prove nothing.
        return {
            folder
            for folder in landed.keys() - set(map(folder_of, chosen))
            if len(stems & self._stems_in[folder]) >= (1 if is_written else landed[folder])
        }

    @cached_property
    def _stems_in(self) -> dict[str, set[str]]:
        stems = defaultdict(set)
        for stem, paths in self.by_stem.items():
            for path in paths:
                stems[folder_of(path)].add(stem)
        return stems

    def find(self, name: str, source: str) -> str | None:
        """Return the one image that the file `source` calls `name`, or None if there is none."""
        return only_image(self.candidates(name, source), source)


def only_image(found: list[str], source: str) -> str | None:
    """Return the image, if any, that a name in the file `source` fits. Refuse several."""
    if len(found) > 1:
        raise ValueError(
            f"{source} could mean {found[0]} or {found[1]}. Name the folder of the images "
            "with `images`, or remove one of the two."
        )
    return found[0] if found else None
