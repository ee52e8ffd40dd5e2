"""The outcomes of a study's runs, on disk."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from lightning_tricks.experiments.engine.inputs import Inputs, first_change, first_difference
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.storage.files import write_text
from lightning_tricks.storage.paths import is_remote


@dataclass
class Outcome:
    """A finished run.

    Attributes:
        record: What it did.
        folder: Where its files are, if it has any.
        inputs: The name of the list of the files that it read.
        variables: Digests of the variables that it read.
        is_cached: Whether it is from before this study began.
        calls: How often training was started for it.
    """

    record: Record
    folder: str | None = None
    inputs: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    is_cached: bool = False
    calls: int = 0


class Store:
    """Keeps each outcome under its variant's key and its seed, with the files that it read.

    Attributes:
        changed: The files whose change has outdated a run.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changed: list[str] = []
        self._current: dict[str, bool] = {}

    def _file(self, key: str, seed: int) -> Path:
        return self.folder / "outcomes" / f"{key}_{seed}.json"

    def read(self, key: str, seed: int) -> Outcome | None:
        """Return an outcome, unless a file that it read has changed since."""
        file = self._file(key, seed)
        try:
            content = json.loads(file.read_bytes())
            outcome = Outcome(Record.read(content.pop("record")), **content, is_cached=True)
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None
        return outcome if outcome.inputs and self.is_current(outcome.inputs) else None

    def write(self, key: str, seed: int, outcome: Outcome) -> None:
        content = asdict(outcome)
        del content["is_cached"]
        del content["calls"]
        write_text(self._file(key, seed), json.dumps(content))

    @contextmanager
    def locked(self, key: str, seed: int) -> Iterator[None]:
        """Wait for any other process that is at work on the same run."""
        lock = self._file(key, seed).with_suffix(".lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        with nullcontext() if is_remote(lock) else FileLock(lock):
            yield

    def keep_inputs(self, inputs: Inputs) -> str:
        """Store a list of inputs, which many runs share, and return its name."""
        text = json.dumps(inputs, sort_keys=True)
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        if not self._inputs_file(name).exists():
            write_text(self._inputs_file(name), text)
        return name

    def _inputs_file(self, name: str) -> Path:
        return self.folder / "inputs" / f"{name}.json"

    def _inputs(self, name: str) -> Inputs:
        return json.loads(self._inputs_file(name).read_bytes())

    def is_current(self, name: str) -> bool:
        if name not in self._current:
            is_kept = self._inputs_file(name).exists()
            change = first_change(self._inputs(name)) if is_kept else None
            self._current[name] = is_kept and change is None
            if change and change not in self.changed:
                self.changed.append(change)
        return self._current[name]

    def disagreement(self, names: set[str]) -> str | None:
        """Name a file that changed between the runs with these inputs."""
        seen: Inputs = {}
        for inputs in map(self._inputs, sorted(names)):
            if path := first_difference(inputs, seen):
                return path
            seen |= inputs
        return None
