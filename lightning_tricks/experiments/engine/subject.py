"""What a study is about: something that trains, and its variants."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import Record


@dataclass(eq=False)
class Variant:
    """One arm of a study.

    Attributes:
        name: What the table calls it.
        callbacks: What the study adds to its Trainer.
        settings: What the subject makes of it: keywords, arguments or a whole config.
        tricks: The callbacks by which it differs from the base, if only they and `switches` do.
        switches: The module's attributes that it changes, which only evaluation reads.
    """

    name: str
    callbacks: Sequence[Any] = ()
    settings: Any = None
    tricks: Sequence[Any] | None = None
    switches: dict[str, Any] = field(default_factory=dict)


class LostRunError(Exception):
    """A run was killed from outside, and may be started again."""


class Subject:
    """Trains on request.

    Attributes:
        name: Names the study's folder.
        first_seed: Where the seeds begin.
        resumes: Whether it continues a killed run from that run's folder by itself.
        is_own_process: Whether each run has a process of its own.
        has_base: Whether it can run without the values of a search.
    """

    name: str
    first_seed = 0
    resumes = False
    is_own_process = False
    has_base = True

    def base(self) -> Variant:
        return Variant("base")

    def with_callbacks(self, name: str, callbacks: dict[type, dict[str, Any]]) -> Variant:
        """Return the variant that adds these classes of callbacks, with these arguments."""
        built = [cls(**arguments) for cls, arguments in callbacks.items()]
        return Variant(name, built, tricks=built)

    def with_settings(self, values: dict[str, Any]) -> Variant:
        """Return the variant that has these values under the keys of a search."""
        raise NotImplementedError

    def identity(self, variant: Variant) -> Any:
        """Return all that decides a variant's runs, apart from the seed and from files."""
        raise NotImplementedError

    def named_paths(self, variant: Variant) -> list[str]:
        """Return the texts of a variant that may name its data."""
        return []

    def path_hints(self) -> list[str]:
        """Return further texts, which count if they lead to files that libraries read in C."""
        return []

    def train(self, variant: Variant, seed: int, plan: Plan, spool: Path | None) -> Record:
        """Run once. A process of its own notes the files that it opens in the spool."""
        raise NotImplementedError


def texts_in(value: Any, left_out: Sequence[str] = ()) -> list[str]:
    """Return the texts and paths in nested settings, but for those under some keys."""
    if isinstance(value, str | Path):
        return [str(value)]
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in left_out]
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts_in(item, left_out)]
    return []
