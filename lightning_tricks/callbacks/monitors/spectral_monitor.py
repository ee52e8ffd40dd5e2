"""Watching the spectra of the weights, whose growth announces a GAN's collapse."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_tricks.analysis.spectra import layer_weights, top_singular_values
from lightning_tricks.callbacks.steps import Periodic
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns, plain_name, select_modules
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.spectrum_plots import plot_spectra

MAX_RECORDS = 256


class SpectralMonitor(Periodic):
    """Log each layer's three largest singular values, and the norms of embedding vectors.

    The keys are `sigma0/<layer>` to `sigma2/<layer>`, and `embedding_norm/<layer>/min`, `mean`
    and `max`. The values are those of the raw weights, before any spectral norm. The figure
    `singular_values` is drawn at the end of the run.

    Args:
        every_n_steps: Steps between measurements.
        part: Patterns for the submodules to watch; by default all.

    Attributes:
        history: For each measured step, each layer's values. A long run's is thinned out.
    """

    def __init__(self, every_n_steps: int = 250, part: Patterns | None = None) -> None:
        super().__init__(every_n_steps)
        self.part = part
        self.history: dict[int, dict[str, list[float]]] = {}

    @property
    def state_key(self) -> str:
        return f"SpectralMonitor(part={self.part})"

    def _weights(self, pl_module: LightningModule) -> dict[str, Tensor]:
        shards.reshard(pl_module)
        parts = [pl_module] if self.part is None else select_modules(pl_module, self.part)
        return {
            name: shards.whole(w.detach()) for name, w in layer_weights(pl_module, parts).items()
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.steps == 0:
            self.history = {}
            self.act(trainer, pl_module)

    def act(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights = self._weights(pl_module)
        spectra = {name: top_singular_values(weight).tolist() for name, weight in weights.items()}
        logged = {
            f"sigma{rank}/{name}": value
            for name, values in spectra.items()
            for rank, value in enumerate(values)
        }
        for name, layer in pl_module.named_modules():
            if isinstance(layer, nn.Embedding) and (name := plain_name(name)) in weights:
                norms = weights[name].float().norm(dim=1)
                for summary in torch.min, torch.mean, torch.max:
                    logged[f"embedding_norm/{name}/{summary.__name__}"] = float(summary(norms))
        # `log` would keep only the steps that are also multiples of log_every_n_steps.
        for logger in trainer.loggers:
            logger.log_metrics(logged, step=max(0, self.steps - 1))
        if len(self.history) >= MAX_RECORDS:
            steps = list(self.history)
            densest = min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])
            del self.history[steps[densest]]
        self.history[self.steps] = spectra

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.steps not in self.history:
            self.act(trainer, pl_module)
        if trainer.is_global_zero and self.history[self.steps]:
            publish_figure(trainer, "singular_values", plot_spectra(self.history))

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"history": self.history}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.history = dict(state["history"])
