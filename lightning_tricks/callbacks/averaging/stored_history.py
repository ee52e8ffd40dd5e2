"""The history of a run's weights as a checkpoint and its run folder hold it."""

import math
import re
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file
from torch import Tensor

from lightning_tricks.callbacks.averaging.stored import StoredAverage
from lightning_tricks.callbacks.progress import Start, check_start
from lightning_tricks.optim.averaging import Weights
from lightning_tricks.optim.history import ema_shares, fit_sums, local_speeds, mean_shares
from lightning_tricks.storage.paths import PathLike, absolute, may_map
from lightning_tricks.storage.weight_files import write_safetensors

FOLDER_PREFIX = "history_"
#: The error, relative to an average's distance from the raw weights, that is worth a warning.
TOLERANCE = 0.05
#: How many values of each tensor show how fast the weights moved.
SAMPLED_VALUES = 256
SWEPT_DECAYS = (0.9, 0.97, 0.99, 0.997, 0.999, 0.9997, 0.9999, 0.99997, 0.99999)
SWEPT_STARTS = (0.25, 0.5, 0.75, 0.9)


class SumFiles:
    """A folder with the sums of one run's weights up to some steps.

    Args:
        folder: The folder.
        token: Tells this run's folder from another of the same name.
    """

    def __init__(self, folder: Path, token: str) -> None:
        self.folder = folder
        self.token = token

    @property
    def marker(self) -> Path:
        return self.folder / f"{self.token}.id"

    def path(self, step: int) -> Path:
        return self.folder / f"sum_{step:09d}.safetensors"

    def write(self, step: int, sums: Weights) -> None:
        write_safetensors(self.path(step), sums, {"step": str(step)})

    def read(self, step: int) -> dict[str, Tensor]:
        path = self.path(step)
        try:
            return load_file(path) if may_map(path) else load(path.read_bytes())
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged. Delete it; the others will do.") from error


def find_files(state: dict[str, Any], run_folders: Iterable[Path]) -> SumFiles | None:
    """Look in run folders for the files of a state, which may be anyone's."""
    name = state["folder"]
    token = state["token"]
    is_plain = re.fullmatch(rf"{FOLDER_PREFIX}\d+/[0-9a-f]{{32}}", f"{name}/{token}")
    if not (is_plain and all(type(mark) is int and mark > 0 for mark in state["marks"])):
        raise ValueError("The checkpoint's history names files that AverageHistory never writes.")
    candidates = (SumFiles(folder / name, token) for folder in run_folders)
    return next((files for files in candidates if files.marker.is_file()), None)


def steps_before(fraction: float, steps: float) -> int:
    """Return how many of a run's steps an average that starts at a fraction leaves out."""
    return math.floor(min(fraction * steps + 1e-9, steps - 1))


def folders_around(checkpoint_path: PathLike) -> list[Path]:
    """Return the folders of which one is a checkpoint's run folder."""
    return list(absolute(checkpoint_path).parents)[:2]


class StoredHistory:
    """The state of an `AverageHistory`, from which averages are rebuilt.

    Later steps thin out the files, so an earlier checkpoint may allow only the longer averages.

    Args:
        state: The callback's state in a checkpoint.
        checkpoint_path: That checkpoint. The files are looked for in its run folder.
        files: The files, if they are known.
    """

    def __init__(
        self, state: dict[str, Any], checkpoint_path: PathLike | None, files: SumFiles | None = None
    ) -> None:
        self.state = state
        self.steps: int = state["count"]
        self.files = files
        if self.steps and files is None and checkpoint_path is not None:
            self.files = find_files(state, folders_around(checkpoint_path))
        earlier = sorted({mark for mark in state.get("marks", ()) if mark < self.steps})
        self.marks = [mark for mark in earlier if self.files and self.files.path(mark).is_file()]

    def ema(self, decay: float) -> StoredAverage:
        """Return what `EMA(decay, warmup=False)` would hold."""
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be in [0, 1], not {decay}")
        self._require_steps()
        return self._rebuild(ema_shares(decay, self.steps), "EMA", _ema_label(decay))

    def swa(self, start: Start) -> StoredAverage:
        """Return the mean of all steps from an epoch (int) or a fraction of them (float) on."""
        self._require_steps()
        return self._rebuild(self._swa_shares(start), "SWA", _swa_label(start))

    def choices(self) -> dict[str, tuple[str, float]]:
        """Return the method and argument that rebuild each average of `sweep`."""
        if self.steps < 2 or self.files is None:
            return {}
        choices = {}
        for decay in SWEPT_DECAYS:
            # A longer average would be largely the first step's weights.
            if decay**self.steps < 0.05 and self._is_accurate(ema_shares(decay, self.steps)):
                choices[_ema_label(decay)] = "ema", decay
        for start in SWEPT_STARTS:
            if (1 - start) * self.steps > 1 and self._is_accurate(self._swa_shares(start)):
                choices[_swa_label(start)] = "swa", start
        return choices

    def sweep(self) -> dict[str, StoredAverage]:
        """Return the usual averages that suit the run's length and can be rebuilt accurately.

        Each is a copy of the weights. `choices` allows one at a time.
        """
        return {label: getattr(self, way)(value) for label, (way, value) in self.choices().items()}

    def _require_steps(self) -> None:
        if self.steps == 0:
            raise RuntimeError("AverageHistory has recorded nothing yet.")
        if self.files is None:
            raise FileNotFoundError(
                f"The folder {self.state['folder']} of this run is not in the checkpoint's run "
                "folder. Put it beside the checkpoint."
            )

    def _swa_shares(self, start: Start) -> np.ndarray:
        if isinstance(check_start(start), float):
            return mean_shares(steps_before(start, self.steps), self.steps)
        later = [steps for epoch, steps in self.state["epochs"] if epoch >= start]
        if not later:
            raise ValueError(f"The run took no step in or after epoch {start}.")
        return mean_shares(later[0], self.steps)

    @cached_property
    def _speeds(self) -> np.ndarray:
        assert self.files is not None

        def sampled(sums: Weights) -> Tensor:
            flat = (sums[name].flatten() for name in self.state["sum"])
            return torch.cat([values[:: len(values) // SAMPLED_VALUES + 1] for values in flat])

        rows = [sampled(self.files.read(mark)) for mark in self.marks]
        rows.append(sampled(self.state["sum"]))
        return local_speeds(torch.stack(rows).numpy(), [*self.marks, self.steps])

    def _fit(self, shares: np.ndarray) -> tuple[list[float], float]:
        return fit_sums(shares, [*self.marks, self.steps], self._speeds)

    def _is_accurate(self, shares: np.ndarray) -> bool:
        return self._fit(shares)[1] <= TOLERANCE

    def _rebuild(self, shares: np.ndarray, kind: str, label: str) -> StoredAverage:
        assert self.files is not None
        factors, error = self._fit(shares)
        if error > TOLERANCE:
            warnings.warn(
                f"The history is too coarse for {label}, which may be off by {error:.0%} of its "
                "distance from the raw weights. Choose a longer average, or train with a lower "
                "`every` or more `snapshots`.",
                stacklevel=3,
            )
        total = {name: values * factors[-1] for name, values in self.state["sum"].items()}
        for mark, factor in zip(self.marks, factors, strict=False):
            sums = self.files.read(mark)
            for name, values in total.items():
                values.add_(sums[name], alpha=factor)
        if not self.state["double"]:
            total = {name: _single(values) for name, values in total.items()}
        average = {self.state["renamed"].get(name, name): values for name, values in total.items()}
        inherited = {key: self.state[key] for key in ("version", "part", "frozen", "bn_batches")}
        own = {"kind": kind, "count": self.steps, "stale": True, "recompute": True}
        return StoredAverage(inherited | own | {"average": average})


def _single(values: Tensor) -> Tensor:
    return values.to(torch.complex64 if values.is_complex() else torch.float32)


def _ema_label(decay: float) -> str:
    return f"EMA(decay={decay}, warmup=False)"


def _swa_label(start: Start) -> str:
    return f"SWA(start={start}, every=1)"
