"""An exponential moving average of the weights."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.callbacks.averaging.starting import AverageStart
from lightning_tricks.callbacks.progress import most_steps
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.averaging import warm_up_length, warmed_up_decay


class EMA(WeightAverage):
    """Keep average = decay · average + (1 − decay) · weights, and use it in place of the weights.

    The first step from `start` on copies the weights, and every `every`-th step after it updates
    the average. A step is a training batch on which at least one optimizer stepped.

    Args:
        decay: Share of the average that an update keeps. It remembers about 1 / (1 − decay)
            updates; 1% to 10% of the run is a good first choice. `AverageHistory` finds the best.
        warmup: Cap the decay at (1 + n) / (10 + n) in the n-th update, so that a short run is not
            dominated by its first weights.
        start: An epoch index (int), a fraction of the run (float), `"plateau"` or a `Plateau`.
        every: Steps between updates. Raise it to save time, above all with `device="cpu"`.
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
        start: AverageStart = 0,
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
        self.decay = decay
        self.warmup = warmup
        self.every = every

    def settings(self) -> dict[str, Any]:
        given = super().settings() | {"warmup": self.warmup, "every": self.every}
        defaults = {"start": 0, "warmup": True, "every": 1}
        return {"decay": self.decay} | {k: v for k, v in given.items() if v != defaults.get(k)}

    def on_step(self, trainer: Trainer, batch_idx: int) -> None:
        if self.steps % self.every == 0:
            decay = warmed_up_decay(self.decay, self.count) if self.warmup else self.decay
            self.add(1 - decay)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._has_warned = False
        self._warn_if_too_few(trainer, most_steps(trainer) / self.every)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.count and not self._has_warned:
            self._warn_if_too_few(trainer, self.count)

    def _warn_if_too_few(self, trainer: Trainer, updates: float) -> None:
        if self.warmup and updates < warm_up_length(self.decay):
            effect = "its warm-up never ends and any higher decay gives the same average"
        elif not self.warmup and self.decay**updates > 0.5:
            effect = "it stays mostly the weights of its first step"
        else:
            return
        self._has_warned = True
        fitting = 1 - 10 / (updates + 10)
        self._warn(
            trainer,
            f"gets at most {updates:.0f} updates, so {effect}. A decay below {fitting:.5g} fits "
            "this run.",
        )
