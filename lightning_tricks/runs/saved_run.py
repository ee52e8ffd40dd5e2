"""A finished classification run, opened for measuring the sets of weights that it recorded."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_tricks.callbacks.averaging.snapshots import find_member
from lightning_tricks.core.hardware import AUTOCAST, autocast, best_device
from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.data import ImageData
from lightning_tricks.data.batches import Batch
from lightning_tricks.optim.averaging import Weights, sample_swag
from lightning_tricks.optim.statistics import (
    recomputed_statistics,
    refit_spectral_norms,
    tracks_statistics,
)
from lightning_tricks.optim.weight_store import WeightStore
from lightning_tricks.runs.building import rebuild
from lightning_tricks.runs.checkpoints import read_checkpoint
from lightning_tricks.storage.weight_files import load_weights, read_weights
from lightning_tricks.tasks import AdaNetClassifier, Classifier


@dataclass
class Predictions:
    """Log-probabilities by split, and the time that a network took for one image."""

    log_probabilities: dict[str, Tensor]
    seconds_per_image: float


class SavedRun:
    """A run folder, or one checkpoint, with its model and data rebuilt.

    Args:
        path: A run folder, whose `last.ckpt` is used because no split has chosen it.
        precision: A Lightning precision; the mixed ones are honoured.
        root: Where the data is now, if it has moved.
    """

    def __init__(self, path: Path, precision: str = "32-true", root: str | None = None) -> None:
        self.checkpoint_path = path / "checkpoints" / "last.ckpt" if path.is_dir() else path
        in_run = self.checkpoint_path.parent.name == "checkpoints"
        self.folder = self.checkpoint_path.parents[1 if in_run else 0]
        self.checkpoint = read_checkpoint(self.checkpoint_path)
        model, data = rebuild(self.checkpoint, path, root)
        if not (isinstance(model, Classifier) and isinstance(data, ImageData)):
            raise ValueError(f"{path} is not a run of a Classifier on ImageData.")
        self.model, self.data = model, data
        self.device = best_device()
        self.model.to(self.device).eval()
        self.dtype = AUTOCAST.get(precision, torch.float32)

        states = self.checkpoint.get("callbacks", {})
        self.states: dict[str, Any] = {
            key: state for key, state in states.items() if "kind" in state
        }
        self._store = WeightStore(self.model)

    def load_served(self) -> None:
        """Load the weights that the checkpoint offers to everybody."""
        load_weights(self.model, self.checkpoint["state_dict"], str(self.checkpoint_path))

    def load_raw(self) -> None:
        self.load_served()
        for state in self.states.values():
            self._store.write(state.get("raw", {}))
        if any("raw" in state for state in self.states.values()):
            self._calibrate()

    def load_average(self, state: dict[str, Any], sample: Weights | None = None) -> None:
        """Load an average, or a sample around it, with buffers that fit."""
        self.load_served()
        self._store.write({**state["average"], **(sample or {})})
        if sample or state["stale"]:
            self._refit(state)
        if sample or "raw" not in state:
            self._calibrate()

    def _calibrate(self) -> None:
        """Fit gates to the loaded weights. The saved thresholds are those of the served ones."""
        if isinstance(self.model, AdaNetClassifier):
            with preserved_rng(self.device), self.autocast():
                torch.manual_seed(0)
                self.model.calibrate(images for images, _ in self.loader("train"))

    def _refit(self, state: dict[str, Any]) -> None:
        refit_spectral_norms(self.model.modules())
        layers = [
            layer
            for name, layer in self.model.named_modules()
            if tracks_statistics(layer)
            and f"{name}.running_mean" in state["average"]
            and name not in state.get("frozen", ())
        ]
        if layers and state["recompute"]:
            self.model.train()
            for layer in filter(tracks_statistics, self.model.modules()):
                layer.train(layer in layers)
            with preserved_rng(self.device), recomputed_statistics(layers):
                torch.manual_seed(0)
                for images, _ in self.loader("train"):
                    self._forward(images)
            self.model.eval()

    def each_sample(self, state: dict[str, Any], count: int) -> Iterator[None]:
        """Load one sample of a SWAG posterior after another."""
        generator = torch.Generator().manual_seed(0)
        moments = state["average"], state["variance"], state["deviations"], state["scale"]
        for _ in range(count):
            self.load_average(state, sample_swag(*moments, generator=generator))
            yield

    def each_member(self, state: dict[str, Any]) -> Iterator[None]:
        """Load one snapshot after another."""
        for saved in map(Path, state["members"]):
            path = find_member(saved, self.checkpoint_path)
            load_weights(self.model, read_weights(path), str(path))
            self._calibrate()
            yield

    @property
    def scored_split(self) -> str:
        return "test" if "test" in self.data.splits or self.data.test_root else "val"

    def loader(self, split: str) -> DataLoader[Batch]:
        return getattr(self.data, f"{split}_dataloader")()

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    @torch.no_grad()
    def _forward(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self.model(images.to(self.device)).float().log_softmax(1).cpu()

    def predict(self, splits: list[str]) -> Predictions:
        """Run the loaded weights on whole splits."""
        outputs: dict[str, list[Tensor]] = {}
        seconds = []
        for split in splits:
            for images, _ in self.loader(split):
                start = time.perf_counter()
                outputs.setdefault(split, []).append(self._forward(images))
                seconds.append((time.perf_counter() - start) / len(images))
        # The median leaves out the first batches, which set up kernels.
        typical = float(torch.tensor(seconds).median())
        return Predictions({split: torch.cat(parts) for split, parts in outputs.items()}, typical)


def run_names(runs: Sequence[SavedRun]) -> list[str]:
    """Name runs by the parts of their paths that differ."""
    paths = [run.checkpoint_path.resolve() for run in runs]
    if len(set(paths)) < len(paths):
        raise ValueError("The same run is given twice.")
    shared = os.path.commonpath([run.folder.resolve().parent for run in runs])
    names = [path.relative_to(shared).as_posix() for path in paths]
    return [name.removesuffix("/checkpoints/last.ckpt") for name in names]
