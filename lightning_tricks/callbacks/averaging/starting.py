"""When an average begins: at an epoch, at a fraction of the run, or on a plateau."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_tricks.callbacks.progress import (
    Start,
    check_start,
    is_past,
    most_epochs,
    require_length,
)
from lightning_tricks.core.namespaces import has_class


@dataclass(frozen=True)
class Plateau:
    """A start that comes once a metric has stopped improving. `start="plateau"` is `Plateau()`.

    Args:
        monitor: A logged metric; by default that of EarlyStopping, or else of ModelCheckpoint.
        mode: Whether lower (`min`) or higher (`max`) is better; by default as they say.
        patience: Validations without a new best. By default a third of EarlyStopping's, which
            leaves the rest for averaging, or else 3.
    """

    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if self.patience is not None and self.patience < 1:
            raise ValueError(f"patience must be positive, not {self.patience}")

    def __str__(self) -> str:
        given = ", ".join(str(value) for value in vars(self).values() if value is not None)
        return f"plateau({given})" if given else "plateau"


AverageStart = Start | Literal["plateau"] | Plateau


class StartWatch:
    """Tells whether a start has come, and whether it can."""

    def __init__(self, start: AverageStart) -> None:
        self.start: Start | Plateau
        if isinstance(start, Plateau):
            self.start = start
        elif start == "plateau":
            self.start = Plateau()
        else:
            self.start = check_start(start)
        self._lowest = math.inf
        self._waited = 0
        self.on_plateau = False

    def require_possible(self, trainer: Trainer, who: str) -> None:
        if isinstance(self.start, Plateau):
            _Rule.of(self.start, trainer, who)
        elif isinstance(self.start, float) and self.start > 0:
            require_length(trainer, who)

    def doubt(self, trainer: Trainer) -> str | None:
        """Say why the run may end before the start."""
        stoppers = _watchers(trainer, "EarlyStopping")
        if isinstance(self.start, Plateau):
            rule = _Rule.of(self.start, trainer, "")
            if any(s.monitor == rule.monitor and s.patience <= rule.patience for s in stoppers):
                return "cannot begin before EarlyStopping ends the run. Give that more patience."
        elif isinstance(self.start, int) and self.start >= most_epochs(trainer):
            last = math.ceil(most_epochs(trainer)) - 1
            return f"cannot begin, since the last epoch is number {last}. Start earlier."
        elif self.start > 0 and stoppers:
            return "may not begin before EarlyStopping ends the run. Consider start='plateau'."
        return None

    def is_past(self, trainer: Trainer, epochs_done: float) -> bool:
        if isinstance(self.start, Plateau):
            return self.on_plateau
        return is_past(self.start, trainer, epochs_done)

    def observe(self, trainer: Trainer, who: str) -> None:
        """Read the metric of a plateau. Every rank must call this."""
        if not isinstance(self.start, Plateau) or self.on_plateau:
            return
        rule = _Rule.of(self.start, trainer, who)
        logged = trainer.callback_metrics
        if rule.monitor not in logged:
            raise ValueError(f"{who} waits for {rule.monitor!r}, but only {[*logged]} are logged.")
        # A metric that is not synchronised would start the ranks at different times.
        value = rule.sign * trainer.strategy.broadcast(float(logged[rule.monitor]))
        if value < self._lowest - rule.min_delta:
            self._lowest = value
            self._waited = 0
        else:
            self._waited += 1
        if self._waited >= rule.patience:
            self.on_plateau = True
            rank_zero_info(f"{rule.monitor} has stopped improving, so {who} begins.")

    def state(self) -> dict[str, Any]:
        if not isinstance(self.start, Plateau):
            return {}
        seen = {"lowest": self._lowest, "waited": self._waited, "reached": self.on_plateau}
        return {"plateau": seen}

    def restore(self, state: dict[str, Any]) -> None:
        if seen := state.get("plateau"):
            self._lowest = seen["lowest"]
            self._waited = seen["waited"]
            self.on_plateau = seen["reached"]


@dataclass(frozen=True)
class _Rule:
    """A `Plateau` whose gaps were filled from the Trainer's callbacks."""

    monitor: str
    sign: int
    patience: int
    min_delta: float

    @classmethod
    def of(cls, plateau: Plateau, trainer: Trainer, who: str) -> "_Rule":
        watchers = _watchers(trainer, "EarlyStopping") + _watchers(trainer, "ModelCheckpoint")
        model = next((w for w in watchers if plateau.monitor in (None, w.monitor)), None)
        monitor = plateau.monitor or getattr(model, "monitor", None)
        mode = plateau.mode or getattr(model, "mode", None)
        if monitor is None or mode is None:
            raise ValueError(
                f"{who} needs a metric and its direction. Add EarlyStopping, or give "
                "start=Plateau('val_loss', 'min')."
            )
        usual_patience = max(1, getattr(model, "patience", 9) // 3)
        sign = 1 if mode == "min" else -1
        min_delta = abs(getattr(model, "min_delta", 0.0))
        return cls(monitor, sign, plateau.patience or usual_patience, min_delta)


def _watchers(trainer: Trainer, kind: str) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if has_class(callback, kind) and callback.monitor]
