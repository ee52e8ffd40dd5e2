"""Fitting BatchNorm statistics and spectral-norm vectors to weights that were swapped in."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_tricks.callbacks.replay import check_replayable, replay_training
from lightning_tricks.core import shards
from lightning_tricks.core.names import plain_name
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.optim.statistics import (
    RUNNING_STATISTICS,
    recomputed_statistics,
    refit_spectral_norms,
    tracks_statistics,
)


class Refitter:
    """Redoes the derived buffers of some submodules, and changes nothing else.

    Args:
        pl_module: The module whose `training_step` and Trainer supply the data.
        modules: Its submodules whose buffers are redone.
        recompute: Recompute running statistics, or else only make them equal on all ranks.
        max_batches: Most batches that a rank uses for this.
    """

    def __init__(
        self,
        pl_module: LightningModule,
        modules: list[nn.Module],
        recompute: bool,
        max_batches: int | None,
    ) -> None:
        self.pl_module = pl_module
        self.modules = modules
        self.recompute = recompute
        self.max_batches = max_batches
        self.trainer = pl_module.trainer
        self.layers = list(filter(tracks_statistics, modules))
        self._everything = list(pl_module.modules()) if recompute and self.layers else []
        self._modes = [True] * len(self._everything)

    def replace_modules(self, heirs: Mapping[nn.Module, nn.Module]) -> None:
        self.modules = [heirs.get(old, old) for old in self.modules]
        self.layers = [heirs.get(old, old) for old in self.layers]
        self._everything = [heirs.get(old, old) for old in self._everything]

    def check(self, who: str) -> None:
        if self.recompute and any(layer.training for layer in self.layers):
            check_replayable(self.trainer, self.pl_module, who)

    def note_training_modes(self) -> None:
        """Remember which modules train. Validation hides that, and frozen layers must stay so."""
        self._modes = [module.training for module in self._everything]

    def frozen_layers(self) -> list[str]:
        """Name the layers whose statistics training leaves alone."""
        frozen = {
            m for m, training in zip(self._everything, self._modes, strict=True) if not training
        }
        named = self.pl_module.named_modules() if frozen else ()
        return [plain_name(name) for name, m in named if m in frozen and tracks_statistics(m)]

    @contextmanager
    def on_training_device(self) -> Iterator[None]:
        """Move the module back to where it trained. After `fit`, Lightning leaves it on the CPU."""
        with ExitStack() as undo:
            device = self.trainer.strategy.root_device
            if self.pl_module.device != device:
                undo.callback(self.pl_module.to, self.pl_module.device)
                self.pl_module.to(device)
            yield

    def refit(self) -> None:
        """Fit the buffers to the weights that the module holds now. Every rank must call this."""
        with self.on_training_device():
            refit_spectral_norms(self.modules)
            if self.layers and self.recompute:
                self._recompute()
            elif self.trainer.world_size > 1:
                for statistic in _statistics(self.layers):
                    dist.all_reduce(statistic)
                    statistic /= self.trainer.world_size

    def _recompute(self) -> None:
        with preserved_buffers_and_modes(self.pl_module):
            for module, training in zip(self._everything, self._modes, strict=True):
                module.training = training
            if not (layers := [layer for layer in self.layers if layer.training]):
                return
            if self.trainer.train_dataloader is None:
                raise RuntimeError(
                    "Recomputing BatchNorm statistics needs the Trainer that ran fit."
                )
            with recomputed_statistics(layers, self.trainer.world_size > 1) as reached:
                steps = replay_training(
                    self.trainer,
                    self.pl_module,
                    self.max_batches,
                    lambda: len(reached) == len(layers),
                )
                with closing(steps):
                    for _ in steps:
                        reached.clear()
            results = [statistic.clone() for statistic in _statistics(layers)]
        shards.reshard(self.pl_module)
        for statistic, result in zip(_statistics(layers), results, strict=True):
            statistic.copy_(result)


def _statistics(layers: list[nn.Module]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in RUNNING_STATISTICS]
