"""Finding `00007.jpg` by the `7` or `7.0` that a spreadsheet or pandas has made of its name."""

import re
from functools import cached_property

from lightning_tricks.data.pairing import ImageIndex

WHOLE_NUMBER = re.compile(r"(0|[1-9]\d*)(\.0+)?")


class NumberedIndex(ImageIndex):
    """Takes a number that is no image's name for the one name that has its value."""

    @cached_property
    def _stem_of_number(self) -> dict[str, str | None]:
        stems: dict[str, str | None] = {}
        for stem in filter(str.isdecimal, self.by_stem):
            number = stem.lstrip("0") or "0"
            stems[number] = None if number in stems else stem
        return stems

    def _respelled(self, name: str) -> str:
        number = WHOLE_NUMBER.fullmatch(name)
        if number is None or name in self.by_stem:
            return name
        return self._stem_of_number.get(number[1]) or name

    def __contains__(self, name: str) -> bool:
        return super().__contains__(self._respelled(name))

    def candidates(self, name: str, source: str) -> list[str]:
        return super().candidates(self._respelled(name), source)
