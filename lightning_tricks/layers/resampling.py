"""Resampling by two next to a convolution, fused into it where the two parts allow that."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.core.pooling import poolable
from lightning_tricks.layers.spectral_norm import SpectralConv2d


def is_plain(conv: nn.Module) -> bool:
    """Tell whether a module is a dense convolution that keeps the size of its input."""
    if not isinstance(conv, nn.Conv2d) or type(conv) not in (nn.Conv2d, SpectralConv2d):
        return False
    same = tuple((side - 1) / 2 for side in conv.kernel_size)
    geometry = conv.stride, conv.dilation, conv.groups, conv.padding, conv.padding_mode
    return geometry == ((1, 1), (1, 1), 1, same, "zeros")


def repeats_pixels(part: nn.Module) -> bool:
    return type(part) is nn.Upsample and (part.mode, part.scale_factor) == ("nearest", 2)


def averages_pixels(part: nn.Module) -> bool:
    if type(part) is not nn.AvgPool2d:
        return False
    return (part.kernel_size, part.stride, part.padding, part.divisor_override) == (2, 2, 0, None)


def _filters(conv: nn.Conv2d, images: Tensor) -> Tensor:
    weight = conv.effective_weight() if isinstance(conv, SpectralConv2d) else conv.weight
    # Autocast would round them anyway, and what follows is bound by memory.
    return weight.to(images.dtype)


def _smeared(weight: Tensor, divisor: int) -> Tensor:
    """Return the sum of a filter's four one-pixel shifts, which is one pixel larger."""
    # With the pool's own padding, CUDA's channels-last backward is wrong before torch 2.14.
    padded = F.pad(weight, [1, 1, 1, 1])
    return F.avg_pool2d(poolable(padded), 2, stride=1, divisor_override=divisor)


def _transposed(weight: Tensor) -> Tensor:
    return _smeared(
        weight.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last), 1
    )


class UpsamplingConv2d(nn.ConvTranspose2d):
    """Nearest upsampling and a plain convolution, with their joint filters worked out once."""

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = _transposed(conv.weight.detach())
        inputs, outputs, height, width = weight.shape
        padding = int(conv.padding[0]), int(conv.padding[1])
        super().__init__(inputs, outputs, (height, width), 2, padding, device="meta")
        self.weight, self.bias = nn.Parameter(weight), conv.bias


def upsample_then_convolve(upsample: nn.Module, conv: nn.Module, images: Tensor) -> Tensor:
    """Return `conv(upsample(images))`, with 2.25 times fewer operations for a 3x3 filter."""
    if isinstance(conv, UpsamplingConv2d):
        return conv(images)
    if not (isinstance(conv, nn.Conv2d) and is_plain(conv) and repeats_pixels(upsample)):
        return conv(upsample(images))
    if conv.kernel_size == (1, 1):
        return upsample(conv(images))
    weight = _transposed(_filters(conv, images))
    return F.conv_transpose2d(images, weight, conv.bias, 2, tuple(map(int, conv.padding)))


def convolve_then_pool(conv: nn.Module, pool: nn.Module, images: Tensor) -> Tensor:
    """Return `pool(conv(images))`, with 2.25 times fewer operations for a 3x3 filter."""
    if not (isinstance(conv, nn.Conv2d) and is_plain(conv) and averages_pixels(pool)):
        return pool(poolable(conv(images)))
    if conv.kernel_size == (1, 1):
        return conv(pool(poolable(images)))
    return F.conv2d(images, _smeared(_filters(conv, images), 4), conv.bias, 2, conv.padding)
