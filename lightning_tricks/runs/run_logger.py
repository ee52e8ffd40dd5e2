"""The logger that owns a run folder."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.storage.files import write_csv


class RunLogger(CSVLogger):
    """Appends to `folder/metrics.csv`. Lightning's `CSVLogger` would delete it on resume."""

    def __init__(self, folder: Path) -> None:
        number = re.fullmatch(r"version_(0|[1-9]\d*)", folder.name)
        version = int(number[1]) if number else folder.name
        super().__init__(folder.parent.parent, folder.parent.name, version)
        self.path = folder / "metrics.csv"
        self.columns: list[str] = []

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
        if not row.keys() <= set(self.columns):
            self._add_columns(list(row))
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns).writerow(row)

    def _add_columns(self, names: list[str]) -> None:
        header, *rows = self._read() if self.path.exists() else [[]]
        self.columns = header + [name for name in names if name not in header]
        padding = [""] * (len(self.columns) - len(header))
        write_csv(self.path, [self.columns, *(row + padding for row in rows)])

    @rank_zero_only
    def forget_from(self, step: int) -> None:
        """Drop the rows that a killed run wrote after its last checkpoint, and any half a row."""
        if self.path.exists():
            header, *rows = self._read()
            kept = [row for row in rows if len(row) == len(header) and int(row[0]) < step]
            write_csv(self.path, [header, *kept])

    def _read(self) -> list[list[str]]:
        with self.path.open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))

    def save(self) -> None:
        """Do nothing, because each row is written as it is logged."""

    def finalize(self, status: str) -> None:
        """Do nothing, because no file stays open."""
