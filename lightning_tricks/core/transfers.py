"""Getting values onto a device without making the host wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor. Only CUDA may do so in the background, if the source is then freed."""
    return values.to(device, non_blocking=device.type == "cuda")


def filled(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a few numbers as a vector. Unlike `torch.tensor`, this copies nothing."""
    return torch.stack([torch.full((), number, dtype=dtype, device=device) for number in numbers])
