"""The values of logged metrics over a run, in a size that does not grow with its steps."""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_tricks.reporting.plots import Curve

#: A run of at most so many epochs is drawn by step.
SHORT_RUN = 2
MAX_WINDOWS = 200


@dataclass
class MetricHistory:
    """Keeps each metric by epoch, and while the run is short also by step.

    Attributes:
        step: Steps so far.
        by_epoch: Each metric's value for an epoch, counted from 1.
        batch_counts: For a metric of batches, the latest epoch and the batches in its mean.
        has_steps: Whether the following cover the whole run.
        summaries: The values of validations and whole epochs, by step.
        windows: For each window of steps, the sums of steps and of values, and their count.
        window_size: Steps in a window. It doubles when there are too many.
    """

    step: int = 0
    by_epoch: dict[str, dict[int, float]] = field(default_factory=dict)
    batch_counts: dict[str, list[int]] = field(default_factory=dict)
    has_steps: bool = True
    summaries: dict[str, dict[int, float]] = field(default_factory=dict)
    windows: dict[str, dict[int, list[float]]] = field(default_factory=dict)
    window_size: int = 1

    def add_summary(self, name: str, epoch: int, value: float) -> None:
        """Add the value of a validation or of a whole epoch, at the current step."""
        self.by_epoch.setdefault(name, {})[epoch] = value
        if self._keeps_steps(epoch):
            self.summaries.setdefault(name, {})[self.step] = value

    def add_batch(self, name: str, epoch: int, step: int, value: float) -> None:
        latest, count = self.batch_counts.get(name, (epoch, 0))
        if latest != epoch:
            count = 0
        means = self.by_epoch.setdefault(name, {})
        means[epoch] = (means.get(epoch, 0.0) * count + value) / (count + 1)
        self.batch_counts[name] = [epoch, count + 1]
        if not self._keeps_steps(epoch):
            return
        while step >= MAX_WINDOWS * self.window_size:
            self._widen_windows()
        _add(self.windows.setdefault(name, {}), step // self.window_size, [step, value, 1])

    def _keeps_steps(self, epoch: int) -> bool:
        if epoch > SHORT_RUN and self.has_steps:
            self.has_steps = False
            self.summaries = {}
            self.windows = {}
        return self.has_steps

    def _widen_windows(self) -> None:
        self.window_size *= 2
        for name, narrow in self.windows.items():
            wide: dict[int, list[float]] = {}
            for index, sums in narrow.items():
                _add(wide, index // 2, sums)
            self.windows[name] = wide

    def curves(self) -> tuple[str, dict[str, Curve]]:
        """Return the unit of the horizontal axis, and each metric's curve."""
        series = self.summaries if self.has_steps else self.by_epoch
        curves: dict[str, Curve] = {name: (list(y), list(y.values())) for name, y in series.items()}
        for name, windows in self.windows.items():
            steps = [step_sum / count for step_sum, _, count in windows.values()]
            means = [value_sum / count for _, value_sum, count in windows.values()]
            curves[name] = steps, means
        return "step" if self.has_steps else "epoch", curves

    def state(self) -> dict[str, Any]:
        state = asdict(self)
        state["history"] = state.pop("by_epoch")
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "MetricHistory":
        """Take over a state. One with a `history` alone is drawn by epoch."""
        fields = copy.deepcopy(state)
        fields.pop("version", None)
        fields.setdefault("has_steps", not fields["history"])
        return cls(by_epoch=fields.pop("history"), **fields)


def _add(windows: dict[int, list[float]], index: int, sums: list[float]) -> None:
    earlier = windows.get(index, [0.0, 0.0, 0.0])
    windows[index] = [old + new for old, new in zip(earlier, sums, strict=True)]
