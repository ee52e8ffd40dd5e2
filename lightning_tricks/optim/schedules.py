"""Learning-rate schedules."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupDecay(LRScheduler):
    """Rise linearly to the optimizer's rate, then fall towards zero. It is stepped every batch.

    Args:
        optimizer: The optimizer whose rates are the peak.
        warmup: Share of the run spent rising.
        decay: Shape of the fall. The last two do not reach zero.
        total_steps: Length of the run. The tasks fill it in from the Trainer, and under
            `max_time` keep it at the steps that will fit.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup: float = 0.05,
        decay: Literal["cosine", "linear", "inverse_sqrt", "constant"] = "cosine",
        total_steps: int | None = None,
    ) -> None:
        if not 0 <= warmup < 1:
            raise ValueError(f"warmup is a share of the run, in [0, 1), not {warmup}")
        self.warmup, self.decay, self.total_steps = warmup, decay, total_steps
        super().__init__(optimizer)

    def fit_to(self, total_steps: int) -> None:
        """Set the length of the run, and with it the current rates."""
        self.total_steps = total_steps
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[float | Tensor]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]

    def _factor(self, step: int) -> float:
        if self.total_steps is None:
            if step > 0:
                raise ValueError("WarmupDecay needs total_steps when it is used outside a task.")
            return 1.0
        rising = int(self.warmup * self.total_steps)
        if step < rising:
            return (step + 1) / rising
        if self.decay in ("inverse_sqrt", "constant"):
            return 1.0 if self.decay == "constant" else math.sqrt(max(1, rising) / (step + 1))
        fallen = min(1.0, (step - rising) / (self.total_steps - rising))
        return 1 - fallen if self.decay == "linear" else (1 + math.cos(math.pi * fallen)) / 2

    def state_dict(self) -> dict[str, Any]:
        # A run that is resumed with more epochs must not keep its old end, and a rate of zero.
        return {key: value for key, value in super().state_dict().items() if key != "total_steps"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The optimizer of a finished run comes back with that rate too.
        has_ended = all(group["lr"] == 0 for group in self.optimizer.param_groups)
        if has_ended and self.total_steps:
            self.fit_to(self.total_steps)


class BurnIn(LRScheduler):
    """Darknet's schedule: (step / burn_in)⁴, then a tenth at each milestone. Stepped every batch.

    Args:
        optimizer: The optimizer whose rates are the peak.
        burn_in: Steps of rising.
        milestones: Steps at which the rate falls.
        power: Exponent of the rise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        burn_in: int = 1000,
        milestones: Sequence[int] = (),
        power: float = 4.0,
    ) -> None:
        self.burn_in, self.milestones, self.power = burn_in, sorted(milestones), power
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        # Darknet counts the batch that is about to be learned.
        step = self.last_epoch + 1
        rise = min(1.0, step / max(1, self.burn_in)) ** self.power
        return [rate * rise * 0.1 ** bisect_right(self.milestones, step) for rate in self.base_lrs]


def swa_rate(progress: float, initial: float, final: float) -> float:
    """Return the SWA paper's rate, where `progress` reaches 1 when averaging starts.

    The rate is `initial` up to ½, falls linearly to `final` at 0.9, and stays there.

    >>> round(swa_rate(100 / 161, 0.05, 0.01), 6)
    0.037888
    """
    return initial + (final - initial) * min(1.0, max(0.0, (progress - 0.5) / 0.4))


def cycle_bounds(total_steps: int, cycles: int) -> list[int]:
    """Return the step at which each cycle starts, and the end of the last (arXiv 1704.00109).

    Cycles last ⌈T/M⌉ steps and the last takes what is left. If nothing is, all share evenly.

    >>> cycle_bounds(14, 3), cycle_bounds(6, 4)
    ([0, 5, 10, 14], [0, 1, 3, 4, 6])
    """
    length = math.ceil(total_steps / cycles)
    if length * (cycles - 1) < total_steps:
        return [*range(0, total_steps, length), total_steps]
    return [total_steps * cycle // cycles for cycle in range(cycles + 1)]


def snapshot_factor(step: int, total_steps: int, cycles: int) -> float:
    """Return ½ (1 + cos(π · t / P)) at step t of a cycle of P steps (arXiv 1704.00109, eq. 2)."""
    bounds = cycle_bounds(total_steps, cycles)
    cycle = min(bisect_right(bounds, step), cycles)
    length = bounds[cycle] - bounds[cycle - 1]
    return (1 + math.cos(math.pi * (step - bounds[cycle - 1]) / length)) / 2


def triangle_turns(steps: int, minima: int) -> list[int]:
    """Return the steps of the alternating peaks and minima of a wave that ends on a minimum.

    >>> triangle_turns(7, 2)
    [0, 2, 4, 6]
    """
    slopes = 2 * minima - 1
    return [(steps - 1) * turn // slopes for turn in range(slopes + 1)]


def triangle_rate(step: int, turns: Sequence[int], high: float, low: float) -> float:
    """Return the rate of fast geometric ensembling, linear between turns (arXiv 1802.10026)."""
    return float(np.interp(step, turns, [high, low] * (len(turns) // 2)))
