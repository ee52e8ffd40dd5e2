"""Residual blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    """Compute post(shortcut + branch(h)) with h = pre(x).

    The shortcut is x, or `projection(h)` where the shape changes. In training, the branch is
    dropped for each sample with probability `drop_rate`, and scaled up where it is kept.
    """

    def __init__(
        self,
        branch: nn.Module,
        projection: nn.Module | None = None,
        pre: nn.Module | None = None,
        post: nn.Module | None = None,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.pre = pre or nn.Identity()
        self.branch = branch
        self.projection = projection
        self.post = post or nn.Identity()
        self.drop_rate = drop_rate

    def forward(self, x: Tensor) -> Tensor:
        h = self.pre(x)
        shortcut = x if self.projection is None else self.projection(h)
        return self.post(self.join(shortcut, self.branch(h)))

    def join(self, shortcut: Tensor, residual: Tensor) -> Tensor:
        if self.training and self.drop_rate > 0:
            # Dropout of one value for each sample.
            kept = residual.new_ones(len(residual), *[1] * (residual.ndim - 1))
            residual = residual * F.dropout(kept, self.drop_rate)
        return shortcut + residual


class NFBlock(ResidualBlock):
    """Compute shortcut + α · s · branch(h), where the SkipInit scalar s is learned.

    As in the authors' code, stochastic depth does not scale up the branches that it keeps.
    `beta` records the expected standard deviation of x, by which the branch and the projection
    divide their input.
    """

    #: The constant factor on the sum.
    output_gain = 1.0

    def __init__(
        self,
        branch: nn.Module,
        projection: nn.Module | None,
        pre: nn.Module,
        alpha: float,
        beta: float,
        skip_init: float = 0.0,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__(branch, projection, pre, drop_rate=drop_rate)
        self.alpha = alpha
        self.beta = beta
        self.skip_gain = nn.Parameter(torch.tensor(float(skip_init)))

    def join(self, shortcut: Tensor, residual: Tensor) -> Tensor:
        # All factors meet in one small tensor, so that the large ones are read only once.
        factor: Tensor | float = self.alpha
        if self.training and self.drop_rate > 0:
            draws = torch.rand(len(residual), 1, 1, 1, device=residual.device)
            factor = (draws >= self.drop_rate) * self.alpha
        scale = self.skip_gain * factor
        return (residual * scale.to(residual.dtype)).add_(shortcut)


class ConstantVarianceBlock(NFBlock):
    """Divide the sum by sqrt(1 + α²), so that the variance never grows and β stays 1."""

    @property
    def output_gain(self) -> float:  # type: ignore[override]
        return (1 + self.alpha**2) ** -0.5

    def join(self, shortcut: Tensor, residual: Tensor) -> Tensor:
        return super().join(shortcut, residual).mul_(self.output_gain)
