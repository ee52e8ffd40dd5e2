"""From images as networks have them to the bytes of a picture."""

import torch
from torch import Tensor


def to_bytes(images: Tensor, black: float = 0.0, white: float = 1.0) -> Tensor:
    """Round pixels to uint8. Values past black and white are clipped, and NaN counts as 0.

    >>> to_bytes(torch.tensor([-2.0, 0.0, 1.0]), black=-1).tolist()
    [0, 128, 255]
    """
    scale = 255 / (white - black)
    levels = images.float().nan_to_num() * scale - black * scale
    return levels.round_().clamp_(0, 255).to(torch.uint8)
