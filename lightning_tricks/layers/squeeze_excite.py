"""Channel attention."""

from torch import Tensor, nn

from lightning_tricks.layers.branches import rounded_width
from lightning_tricks.layers.standardized_conv import init_fan_in


class SqueezeExcite(nn.Module):
    """Scale each channel by 2 · sigmoid(MLP(spatial mean)).

    The sigmoid starts near ½, so the factor of 2 preserves the signal's variance.
    """

    def __init__(self, channels: int, ratio: float, multiple: int | None = None) -> None:
        super().__init__()
        hidden = max(1, rounded_width(channels * ratio, multiple))
        self.squeeze = nn.Linear(channels, hidden)
        self.excite = nn.Linear(hidden, channels)
        init_fan_in(self.squeeze)
        init_fan_in(self.excite)

    def forward(self, x: Tensor) -> Tensor:
        attention = 2 * self.excite(self.squeeze(x.mean((2, 3))).relu()).sigmoid()
        return x * attention[:, :, None, None]
