"""Figures of which gated blocks run, for which classes, and since when."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.layers.gating import find_gates, recorded_decisions
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.gate_plots import (
    plot_blocks_used,
    plot_rates_by_class,
    plot_rates_by_epoch,
)
from lightning_tricks.reporting.panels import publish_table


class ExecutionRates(Stateful):
    """Draw the figures of arXiv 1711.11503 from the validation or test batches.

    They are `execution_by_class`, `execution_by_epoch` and `blocks_used`, drawn at the end of a
    run. A batch must be a pair of inputs and class indices.

    Attributes:
        history: Each gate's validation rate, by the number of epochs trained.
    """

    def __init__(self) -> None:
        self.history: dict[int, list[float]] = {}
        self._hooks = ExitStack()
        self._rows: list[Tensor] = []
        self._latest: Tensor | None = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gates, self._rows = len(find_gates(pl_module)), []
        self._decisions = self._hooks.enter_context(recorded_decisions(pl_module))
        if not self._gates:
            rank_zero_warn(
                f"ExecutionRates draws nothing: {type(pl_module).__name__} has no gates."
            )

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._decisions and dataloader_idx == 0:
            # The module may have made other passes before the one that it scored.
            columns = [batch[1], *self._decisions[-self._gates :]]
            self._rows.append(torch.column_stack([column.int() for column in columns]).cpu())
        self._decisions.clear()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hooks.close()
        if not self._rows or trainer.sanity_checking:
            return
        shards = from_all_ranks(torch.cat(self._rows), trainer.world_size)
        self._latest, self._rows = torch.cat(shards), []
        if trainer.state.fn == "fit":
            self.history[trainer.current_epoch + 1] = self._latest[:, 1:].float().mean(0).tolist()
        else:
            self._draw(trainer)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer)
        if self.history and trainer.is_global_zero:
            publish_figure(trainer, "execution_by_epoch", plot_rates_by_epoch(self.history))

    def on_exception(self, *_: Any) -> None:
        self._hooks.close()

    def _draw(self, trainer: Trainer) -> None:
        if self._latest is None or not trainer.is_global_zero:
            return
        labels, decisions = self._latest[:, 0].numpy(), self._latest[:, 1:].numpy()
        names = getattr(getattr(trainer, "datamodule", None), "class_names", None)
        rates = {
            names[label] if names else str(label): decisions[labels == label].mean(0)
            for label in sorted(set(labels.tolist()))
        }
        prefix = "test_" if trainer.testing else ""
        publish_figure(trainer, f"{prefix}execution_by_class", plot_rates_by_class(rates))
        columns = ["class", *(f"block {number + 1}" for number in range(decisions.shape[1]))]
        rows = [[name, *values.tolist()] for name, values in rates.items()]
        publish_table(trainer, f"{prefix}execution_rates", columns, rows)
        publish_figure(trainer, f"{prefix}blocks_used", plot_blocks_used(decisions))

    def saved_state(self) -> dict[str, Any]:
        return {"history": self.history}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
