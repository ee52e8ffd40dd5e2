"""An average as a checkpoint holds it, and its way back into a module."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_tricks.callbacks.averaging.refitting import Refitter
from lightning_tricks.core.names import plain_name, select_modules
from lightning_tricks.optim.averaging import Weights, sample_swag
from lightning_tricks.optim.statistics import refit_spectral_norms, tracks_statistics
from lightning_tricks.optim.weight_store import WeightStore


@dataclass(frozen=True)
class StoredAverage:
    """The state of a `WeightAverage` that has begun."""

    state: dict[str, Any]

    @property
    def is_served(self) -> bool:
        """Whether the checkpoint's `state_dict` holds it."""
        return "raw" in self.state

    @property
    def is_posterior(self) -> bool:
        """Whether it has SWAG's spread, so that `sample` works."""
        return "variance" in self.state

    def sample(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        moments = (self.state[key] for key in ("average", "variance", "deviations", "scale"))
        return sample_swag(*moments, generator=generator)  # type: ignore[misc]

    def needs_training_data(self, pl_module: LightningModule, sampled: bool = False) -> bool:
        """Tell whether `load` recomputes BatchNorm, for which the module must be in `rehearse`."""
        outdated = sampled or self.state["stale"]
        tracked = any(map(tracks_statistics, self._refitted(pl_module)))
        return bool(outdated and self.state["recompute"] and tracked)

    def load(self, pl_module: LightningModule, sample: Weights | None = None) -> None:
        """Put the average, or a sample around it, into a module, with buffers that fit."""
        WeightStore(pl_module).write({**self.state["average"], **(sample or {})})
        modules = self._refitted(pl_module)
        if self.needs_training_data(pl_module, sampled=sample is not None):
            frozen = set(self.state.get("frozen", ()))
            for name, module in pl_module.named_modules():
                if plain_name(name) in frozen:
                    module.training = False
            refitter = Refitter(pl_module, modules, True, self.state.get("bn_batches"))
            refitter.note_training_modes()
            refitter.refit()
        elif sample is not None or self.state["stale"]:
            refit_spectral_norms(modules)

    def _refitted(self, pl_module: LightningModule) -> list[nn.Module]:
        """Return the modules of the averaged part, unless they were frozen."""
        part = self.state.get("part")
        parts = [pl_module] if part is None else select_modules(pl_module, part)
        covered = set(nn.ModuleList(parts).modules())
        frozen = set(self.state.get("frozen", ()))
        return [
            module
            for name, module in pl_module.named_modules()
            if module in covered and plain_name(name) not in frozen
        ]
