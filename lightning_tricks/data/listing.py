"""A dataset's images as its files give them, before any are held out."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from lightning_tricks.data.identities import Identities, identify
from lightning_tricks.data.labelled import LabelledImages


class Listing:
    """Lists and hashes each split once, and only when it is asked for.

    Args:
        read: Returns the root's splits, as `LabelledImages` or `BoxedImages`.
        read_test: Returns the test split, where that lies apart from the root.
    """

    def __init__(
        self, read: Callable[[], Mapping[str, Any]], read_test: Callable[[], Any] | None = None
    ) -> None:
        self._read = read
        self._read_test = read_test
        self._identities: dict[str, Identities] = {}

    @cached_property
    def _in_root(self) -> Mapping[str, Any]:
        return self._read()

    @cached_property
    def _test_apart(self) -> Any:
        return self._read_test() if self._read_test else None

    def is_apart(self, name: str) -> bool:
        return name == "test" and self._read_test is not None

    def __contains__(self, name: str) -> bool:
        return self.is_apart(name) or name in self._in_root

    def __getitem__(self, name: str) -> Any:
        return self._test_apart if self.is_apart(name) else self._in_root[name]

    def exists(self) -> bool:
        """Tell whether the root, and the files that it is read with, are there."""
        try:
            return self._in_root is not None
        except FileNotFoundError:
            return False

    def count(self, name: str) -> int:
        return len(self[name]) if name in self else 0

    def identities(self, name: str) -> Identities:
        if name not in self._identities:
            self._identities[name] = _identities_of(self[name]) if name in self else Identities()
        return self._identities[name]


def _identities_of(split: Any) -> Identities:
    return split.identities() if isinstance(split, LabelledImages) else identify(split.images)
