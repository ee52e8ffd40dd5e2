"""An exponential moving average of the weights."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.callbacks.progress import Start, epochs_done, is_past
from lightning_tricks.callbacks.steps import StepWatcher
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.averaging import warmed_up_decay


class EMA(StepWatcher, WeightAverage):
    """Keep average = decay · average + (1 − decay) · weights, and use it in place of the weights.

    The first step from `start` on copies the weights, and every `every`-th step after it updates
    the average. A step is a training batch on which at least one optimizer stepped.

    Args:
        decay: Share of the average that an update keeps.
        warmup: Cap the decay at (1 + n) / (10 + n) in the n-th update, so that a short run is not
            dominated by its first weights.
        start: An epoch index (int) or a fraction of the run (float).
        every: Steps between updates.
        part: Patterns for the submodules to average, such as `generator`; by default all.
        device: Where to keep the average, such as `cpu`; by default beside the weights.
        serve: Whether validation, checkpoints and the final module use this average. Among
            several that do not say, the one listed last does.
        buffers: Average BatchNorm's statistics too, or recompute them from the training data.
        bn_batches: Most batches to use for recomputing; by default an epoch.
    """

    def __init__(
        self,
        decay: float = 0.999,
        warmup: bool = True,
        start: Start = 0,
        every: int = 1,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        buffers: Literal["average", "recompute"] = "average",
        bn_batches: int | None = None,
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be in [0, 1], not {decay}")
        if every < 1:
            raise ValueError(f"every must be positive, not {every}")
        if buffers not in ("average", "recompute"):
            raise ValueError(f"buffers must be 'average' or 'recompute', not {buffers!r}")
        super().__init__(start, part, device, serve, buffers == "recompute", bn_batches)
        self.decay, self.warmup, self.every = decay, warmup, every

    def settings(self) -> dict[str, Any]:
        given = super().settings() | {"warmup": self.warmup, "every": self.every}
        defaults = {"start": 0, "warmup": True, "every": 1}
        return {"decay": self.decay} | {k: v for k, v in given.items() if v != defaults.get(k)}

    def reset(self) -> None:
        super().reset()
        self._steps = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        started = self.count or is_past(self.start, trainer, epochs_done(trainer, batch_idx + 1))
        if self.stepped and started:
            if self._steps % self.every == 0:
                self.add(
                    1 - (warmed_up_decay(self.decay, self.count) if self.warmup else self.decay)
                )
            self._steps += 1

    def saved_state(self) -> dict[str, Any]:
        return {"steps": self._steps} | super().saved_state()

    def restore_average(self, state: dict[str, Any]) -> None:
        super().restore_average(state)
        self._steps = state["steps"]
