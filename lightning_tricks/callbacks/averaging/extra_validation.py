"""One more pass through a module's validation hooks, inside a running fit."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_tricks.callbacks.disarming import prepared, undisturbed, without_traces
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.core.signature import signature, takes_batch_index

_LOG = signature(LightningModule.log)


def log_arguments(*args: Any, **kwargs: Any) -> dict[str, Any] | None:
    """Return all arguments of a call of `log` by name, or None if it makes no score of an epoch."""
    bound = _LOG.bind(None, *args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    del arguments["self"]
    # Lightning takes `step` for the x axis.
    return None if arguments["on_epoch"] is False or arguments["name"] == "step" else arguments


def logged_name(arguments: dict[str, Any], loader: int | None) -> str:
    """Return the name under which Lightning shows a value from one of several loaders."""
    if loader is None or not arguments["add_dataloader_idx"]:
        return arguments["name"]
    return f"{arguments['name']}/dataloader_idx_{loader}"


@dataclass
class Score:
    """The values that were logged under one name, and how to reduce them."""

    arguments: dict[str, Any]
    is_from_epoch_end: bool
    values: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    @property
    def reduction(self) -> str:
        given = self.arguments["reduce_fx"]
        return getattr(given, "__name__", given).lower().replace("avg", "mean")

    @property
    def is_synchronised(self) -> bool:
        wanted = self.arguments["sync_dist"] or isinstance(self.arguments["value"], Metric)
        return wanted and not self.arguments["rank_zero_only"]

    def add(self, arguments: dict[str, Any], batch: Any) -> None:
        value = arguments["value"]
        if isinstance(value, Metric):
            return
        self.values.append(torch.as_tensor(value).detach().float().reshape(()).clone())
        size = arguments["batch_size"]
        if size is None and batch is not None and self.reduction == "mean":
            size = extract_batch_size(batch)
        self.sizes.append(size or 1)

    def result(self, trainer: Trainer) -> Tensor:
        if isinstance(metric := self.arguments["value"], Metric):
            return metric.compute().clone()
        device = trainer.strategy.root_device
        values = torch.stack([value.to(device) for value in self.values])

        def across_ranks(own: Tensor, reduction: str) -> Tensor:
            group = self.arguments["sync_dist_group"]
            return trainer.strategy.reduce(own, group, reduction) if self.is_synchronised else own

        if self.reduction != "mean":
            return across_ranks(getattr(torch, self.reduction)(values), self.reduction)
        sizes = values.new_tensor(self.sizes)
        return across_ranks((values * sizes).sum(), "sum") / across_ranks(sizes.sum(), "sum")


class ExtraValidation:
    """Scores the weights that a module holds, and leaves no trace on it or on the run.

    Lightning's loop cannot be entered twice, so this calls the module's hooks in its order. No
    callback sees the pass. Every rank must run it.
    """

    def __init__(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trainer = trainer
        self.pl_module = pl_module
        self.scores: dict[str, Score] = {}
        self._batch: Any = None
        self._loader: int | None = None
        self._is_ending = False

    def run(self) -> dict[str, Tensor]:
        trainer = self.trainer
        pl_module = self.pl_module
        # Lightning has no public way to the mode of a user's CombinedLoader.
        mode = getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, "_mode", "sequential")
        loaders = CombinedLoader(trainer.val_dataloaders, mode)  # type: ignore[arg-type]
        loaders.limits = trainer.num_val_batches
        numbered = mode == "sequential" and len(loaders.flattened) > 1
        shown = trainer.callback_metrics
        with ExitStack() as undo:
            undo.enter_context(preserved_buffers_and_modes(pl_module))
            undo.enter_context(without_traces(trainer, pl_module, lambda: None))
            undo.enter_context(undisturbed(loaders.flattened))
            undo.callback(shown.update, dict(shown))
            undo.callback(shown.clear)
            vars(pl_module)["log"] = self._log
            # Lightning has made its iterator already, so its pass draws the numbers that follow.
            with preserved_rng(pl_module.device):
                batches = iter(loaders)
            pl_module.on_validation_start()
            pl_module.on_validation_epoch_start()
            self._share_buffers()
            self._steps(batches, numbered)
            # The hook may read what the steps have logged.
            shown.update(self._results())
            self._is_ending = True
            pl_module.on_validation_epoch_end()
            results = self._results()
            pl_module.on_validation_end()
        return results

    def _share_buffers(self) -> None:
        """Give all ranks the first one's buffers, as DDP's wrapper does in Lightning's pass."""
        wrapper = self.trainer.strategy.model
        if isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers:
            for name, buffer in self.pl_module.named_buffers():
                if name not in wrapper.parameters_to_ignore:
                    dist.broadcast(buffer, 0)

    def _steps(self, batches: Iterator[Any], numbered: bool) -> None:
        pl_module = self.pl_module
        takes_index = takes_batch_index(pl_module.validation_step)
        # A `for` loop would call `iter` again, which starts a CombinedLoader anew.
        while item := next(batches, None):
            batch, index, loader = item
            self._batch = prepared(self.trainer, pl_module, batch, loader)
            self._loader = loader if numbered else None
            position = (index, loader) if numbered else (index,)
            pl_module.on_validation_batch_start(self._batch, *position)
            with self.trainer.precision_plugin.val_step_context():
                output = pl_module.validation_step(self._batch, *(position if takes_index else ()))
            pl_module.on_validation_batch_end(output, self._batch, *position)
        self._batch = None
        self._loader = None

    def _log(self, *args: Any, **kwargs: Any) -> None:
        if arguments := log_arguments(*args, **kwargs):
            name = logged_name(arguments, self._loader)
            score = self.scores.setdefault(name, Score(arguments, self._is_ending))
            score.add(arguments, self._batch)

    def _results(self) -> dict[str, Tensor]:
        return {name: score.result(self.trainer) for name, score in self.scores.items()}
