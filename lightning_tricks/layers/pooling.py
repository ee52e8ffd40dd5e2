"""Pooling that drops an odd last row, but never the only one."""

import torch.nn.functional as F
from torch import Tensor, nn


class FlooredPool(nn.Module):
    """Shrink a map by `size`, to each window's maximum or its mean."""

    def __init__(self, size: int, takes_max: bool) -> None:
        super().__init__()
        self.size = size
        self.takes_max = takes_max

    def forward(self, x: Tensor) -> Tensor:
        pool = F.max_pool2d if self.takes_max else F.avg_pool2d
        return pool(x, self.size, ceil_mode=bool(min(x.shape[2:]) < self.size))

    def extra_repr(self) -> str:
        return f"{self.size}, {'max' if self.takes_max else 'mean'}"
