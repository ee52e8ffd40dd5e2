"""The logits on which a temperature is fitted, in bounded memory."""

import torch
from torch import Tensor

from lightning_tricks.analysis.calibration import fit_temperature
from lightning_tricks.answers.calibration import Calibration
from lightning_tricks.core.ranks import from_all_ranks

MAX_VALUES = 2**22
#: However many classes there are, at least half as many rows stay.
MIN_CAPACITY = 2048


class KeptLogits:
    """Keeps every row of a pass or, once they are too many, every second, fourth and so on.

    The first rows alone would not do, since a split is often sorted by class.
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.logits: list[Tensor] = []
        self.labels: list[Tensor] = []
        self.seen = 0
        self.stride = 1

    def add(self, logits: Tensor, labels: Tensor) -> None:
        rows = slice(-self.seen % self.stride, None, self.stride)
        self.logits.append(logits[rows].detach().clone())
        self.labels.append(labels[rows].clone())
        self.seen += len(labels)
        capacity = max(MIN_CAPACITY, MAX_VALUES // logits.shape[1])
        while self.seen > self.stride * capacity:
            self.logits = [torch.cat(self.logits)[::2]]
            self.labels = [torch.cat(self.labels)[::2]]
            self.stride *= 2

    def calibration(self) -> Calibration | None:
        """Fit on the rows of all ranks, each of which must call this."""
        own = torch.cat(self.logits).cpu(), torch.cat(self.labels).cpu()
        logits, labels = map(torch.cat, zip(*from_all_ranks(own, self.ranks), strict=True))
        temperature = fit_temperature(logits, labels.long())
        return None if temperature is None else Calibration(temperature, images=len(labels))
