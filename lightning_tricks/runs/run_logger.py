"""The logger that owns a run folder."""

import csv
import re
import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.storage.files import write_csv
from lightning_tricks.storage.paths import is_remote
from lightning_tricks.storage.run_folder import RunFolder

UPLOAD_SECONDS = 30


class RunLogger(CSVLogger):
    """Appends to the folder's `metrics.csv`. Lightning's `CSVLogger` would delete it on resume."""

    def __init__(self, folder: RunFolder) -> None:
        place = folder.path
        number = re.fullmatch(r"version_(0|[1-9]\d*)", place.name)
        version = int(number[1]) if number else place.name
        super().__init__(str(place.parent.parent), place.parent.name, version)
        self.path = folder.metrics
        self.columns: list[str] = []
        self._waiting: list[dict[str, Any]] = []
        self._written_at = time.monotonic()

    @property
    def experiment(self) -> Any:
        """Return the logger itself. Creating Lightning's writer is what deletes the file."""
        return self

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, because `config.yaml` holds them all."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {"step": step} | {name: float(value) for name, value in metrics.items()}
        if "epoch" in metrics:
            row["epoch"] = int(metrics["epoch"])
        self._waiting.append(row)
        # An object store cannot append, so the whole file goes up now and then.
        if not is_remote(self.path) or time.monotonic() - self._written_at > UPLOAD_SECONDS:
            self.flush()

    @rank_zero_only
    def flush(self) -> None:
        rows = self._waiting
        self._waiting = []
        self._written_at = time.monotonic()
        names = list(dict.fromkeys(name for row in rows for name in row))
        if rows and (is_remote(self.path) or not set(names) <= set(self.columns)):
            self._rewrite(names, rows)
        elif rows:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerows(rows)

    def _rewrite(self, names: list[str], added: list[dict[str, Any]]) -> None:
        header, *rows = self._read()
        self.columns = header + [name for name in names if name not in header]
        padding = [""] * (len(self.columns) - len(header))
        earlier = [row + padding for row in rows]
        later = [[row.get(name, "") for name in self.columns] for row in added]
        write_csv(self.path, [self.columns, *earlier, *later])

    @rank_zero_only
    def forget_from(self, step: int) -> None:
        """Drop the rows that a killed run wrote after its last checkpoint, and any half a row."""
        header, *rows = self._read()
        if header:
            kept = [row for row in rows if len(row) == len(header) and int(row[0]) < step]
            write_csv(self.path, [header, *kept])

    def _read(self) -> list[list[str]]:
        if not self.path.exists():
            return [[]]
        with self.path.open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file)) or [[]]

    def save(self) -> None:
        """Do nothing, because `log_metrics` decides when to write."""

    def finalize(self, status: str) -> None:
        self.flush()
