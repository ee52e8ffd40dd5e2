"""Telling whether two runs were scored on the same samples."""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.storage.torch_files import leaves

#: Labels name their samples if their sequence could not well be the same by chance.
TELLING_CHANGES = 16


class _Column:
    """One tensor of the batches of one loader."""

    def __init__(self) -> None:
        self.moments = torch.zeros(2, dtype=torch.float64)
        self.rows = 0
        self.labels: list[Tensor] = []

    def add(self, values: Tensor) -> None:
        values = values.detach().cpu()
        exact = values.double().nan_to_num(0, 0, 0)
        self.moments += torch.stack([exact.sum(), exact.square().sum()])
        self.rows += len(values)
        if values.numel() == len(values):
            self.labels.append(exact.flatten())

    def summary(self) -> dict[str, Any]:
        labels = torch.cat(self.labels).numpy() if self.labels else np.zeros(0)
        # Labels that are sorted by class, or dealt in turn, are alike in any stratified split.
        steps = np.diff(labels)
        is_regular = any(
            np.count_nonzero(labels[period:] != labels[:-period]) < TELLING_CHANGES
            for period in range(1, len(np.unique(labels)[:1000]) + 1)
            if period < len(labels) / 2
        )
        is_telling = np.count_nonzero(steps < 0) >= TELLING_CHANGES / 2 and not is_regular
        sequence = hashlib.sha256(labels.tobytes()).hexdigest()[:16] if is_telling else None
        return {"rows": self.rows, "moments": self.moments.tolist(), "sequence": sequence}


class SampleWatch:
    """Sums up one pass over the data, whatever its batch size and order."""

    def __init__(self) -> None:
        self._columns: dict[tuple[int, int], _Column] = {}

    def add(self, batch: Any, loader: int) -> None:
        for index, leaf in enumerate(leaves(batch)):
            if isinstance(leaf, Tensor) and leaf.ndim and _is_plain(leaf):
                self._columns.setdefault((loader, index), _Column()).add(leaf)

    def summary(self) -> dict[str, Any]:
        return {"columns": [column.summary() for column in self._columns.values()]}


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested)


def named_samples(data: Any, split: str, batches: Any) -> dict[str, Any] | None:
    """Sum up a split of a DataModule that can name its samples, of which `batches` are used."""
    if not hasattr(data, "sample_keys"):
        return None
    keys = hashlib.sha256(np.sort(data.sample_keys(split)).tobytes()).hexdigest()[:16]
    return {"keys": [keys, repr(batches)]}


def are_same(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    """Tell whether two summaries are of the same samples, however those were preprocessed."""
    if not (first and second) or "keys" in first or "keys" in second:
        return first == second
    if len(first["columns"]) == len(second["columns"]) and all(
        map(_have_same_values, first["columns"], second["columns"])
    ):
        return True
    sequences = [{column["sequence"] for column in side["columns"]} for side in (first, second)]
    return bool(sequences[0] & sequences[1] - {None})


def _have_same_values(first: dict[str, Any], second: dict[str, Any]) -> bool:
    # A sum may cancel, so its rounding goes by the size of the values.
    scale = 1e-9 * math.sqrt(first["moments"][1] * first["rows"])
    pairs = zip(first["moments"], second["moments"], strict=True)
    are_close = all(math.isclose(a, b, rel_tol=1e-9, abs_tol=scale) for a, b in pairs)
    return first["rows"] == second["rows"] and are_close
