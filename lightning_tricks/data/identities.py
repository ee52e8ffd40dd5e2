"""Recognising an image again, by its content or by where its file lies."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tricks.core.progress import progress
from lightning_tricks.data.remembered import remembered

Keys = NDArray[np.int64]
Mask = NDArray[np.bool_]

FILES_PER_TASK = 256
BLOCK_BYTES = 2**20
#: Stands for the path of an image that has no file of its own.
NO_PATH = 0


def _no_keys() -> Keys:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Identities:
    """64-bit hashes of some images' contents, and of their absolute paths."""

    keys: Keys = field(default_factory=_no_keys)
    paths: Keys = field(default_factory=_no_keys)

    def select(self, rows: NDArray) -> Self:
        return type(self)(self.keys[rows], self.paths[rows])

    def joined(self, other: Self) -> Self:
        """Return these images, and those of `other` whose content or path is new."""
        new = ~(np.isin(other.keys, self.keys) & np.isin(other.paths, self.paths))
        keys = np.concatenate([self.keys, other.keys[new]])
        paths = np.concatenate([self.paths, other.paths[new]])
        return type(self)(keys, paths)

    def share_a_path_with(self, other: Self) -> Mask:
        return np.isin(self.paths, other.paths) & (self.paths != NO_PATH)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identities):
            return NotImplemented
        return np.array_equal(self.keys, other.keys) and np.array_equal(self.paths, other.paths)


def identify(images: NDArray) -> Identities:
    """Hash a vector of paths, or uint8 pixels with one image in each row."""
    if images.ndim > 1:
        keys = [key_of(image.tobytes()) for image in images]
        return Identities(np.array(keys, np.int64), np.full(len(images), NO_PATH, np.int64))
    files = images.tolist()
    return Identities(remembered("content", files, _content_keys), _path_keys(files))


def key_of(content: bytes) -> int:
    return _shortened(hashlib.sha256(content).digest())


def _shortened(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little", signed=True)


def _file_key(path: str) -> int:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  A Path costs as much again.
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
    except OSError:
        # Decoding will name this file, together with all others that cannot be read.
        return key_of(os.fsencode(path))
    return _shortened(digest.digest())


def _content_keys(files: list[str]) -> Keys:
    starts = range(0, len(files), FILES_PER_TASK)

    def hash_from(start: int) -> list[int]:
        return [_file_key(path) for path in files[start : start + FILES_PER_TASK]]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        chunks = progress(pool.map(hash_from, starts), "Hashing images", len(starts))
        return np.array([key for chunk in chunks for key in chunk], np.int64)


def _path_keys(files: list[str]) -> Keys:
    @cache
    def resolved(folder: str) -> str:
        return str(Path(folder).resolve())

    keys = []
    for path in files:
        folder, name = os.path.split(path)
        keys.append(key_of(os.fsencode(resolved(folder) + os.sep + name)))
    return np.array(keys, np.int64)
