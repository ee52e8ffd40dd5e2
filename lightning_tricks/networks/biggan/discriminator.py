"""The discriminators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_tricks.layers.attention import SelfAttention
from lightning_tricks.layers.gan_blocks import (
    BlockParts,
    DeepDiscriminatorBlock,
    DiscriminatorBlock,
)
from lightning_tricks.layers.parts import Conv, Resample
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.layers.spectral_norm import SpectralConv2d, SpectralEmbedding, SpectralLinear
from lightning_tricks.networks.biggan.layouts import (
    Widths,
    check_sizes,
    initialise,
    stage_widths,
    stages,
)

MULTIPLIERS = {
    8: (4, 4),
    16: (4, 4, 4),
    32: (4, 4, 4, 4),
    64: (1, 2, 4, 8, 16),
    128: (1, 2, 4, 8, 16, 16),
    256: (1, 2, 4, 8, 8, 16, 16),
    512: (1, 1, 2, 4, 8, 8, 16, 16),
}


class ClassNorm(Protocol):
    """Makes a normalisation that is called with features and labels."""

    def __call__(self, num_classes: int, channels: int) -> nn.Module: ...


class BigGANDiscriminator(RecordedModule):
    """Scores images and labels as linear(h) + embedding(y) · h (Miyato et al., arXiv 1802.05637).

    The result has one number for each image, which is higher for real ones.

    Args:
        resolution: Side of the images, a power of two from 8 to 512.
        num_classes: 1 for unlabelled images.
        width: The paper's channel multiplier, ch.
        channels: Channels of the images.
        multipliers: Width after each stage, in units of `width`. `doubling` suits any
            resolution: it is 1, 2, 4 and then 8.
        final_size: Size at which pooling stops; by default 4, or 8 for 16 and 32 px.
        depth: Blocks in each stage.
        attention: Sizes at which self-attention follows a stage.
        kernel_size: Side of the filters.
        conv: Makes the convolutions; by default with spectral norm.
        norm: Makes a normalisation to precede each ReLU in the blocks; by default there is none.
        pool: Makes the pooling by two; by default an average, which is fused.
        embedding: Makes the class embedding from the classes and the last width.
        init_std: Draw the weights from a normal distribution, in place of orthogonal ones.
    """

    def __init__(
        self,
        resolution: int = 128,
        num_classes: int = 1000,
        width: int = 96,
        channels: int = 3,
        multipliers: Widths = None,
        final_size: int | None = None,
        depth: int = 1,
        attention: Sequence[int] | None = None,
        kernel_size: int = 3,
        conv: Conv | None = None,
        norm: ClassNorm | None = None,
        pool: Resample | None = None,
        embedding: Callable[[int, int], nn.Module] | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_classes, channels, depth, kernel_size)
        self.resolution, self.num_classes, self.channels = resolution, num_classes, channels
        widths = stage_widths(MULTIPLIERS, resolution, width, multipliers)
        make_norm = partial(norm, num_classes) if norm else None
        parts = BlockParts(conv or SpectralConv2d, kernel_size, make_norm)
        self.stem, widths = self._stem(widths, parts)
        final_size = final_size or (8 if resolution in (16, 32) else 4)
        sizes = [max(final_size, resolution >> index) for index in range(1, len(widths))]
        if attention is None:
            attention = [min(64, resolution // 2)] if resolution >= 64 else []

        self.stages = nn.ModuleList()
        for index, (before, after, size) in enumerate(stages(widths, sizes, attention)):
            resample = (pool or partial(nn.AvgPool2d, 2))() if size < resolution >> index else None
            blocks = [self._block(before, after, resample, parts, first=index == 0)]
            blocks += [self._block(after, after, None, parts) for _ in range(depth - 1)]
            if size in attention and size not in sizes[:index]:
                blocks.append(SelfAttention(after, parts.conv))
            self.stages.append(nn.ModuleList(blocks))
        self.embedding = (embedding or SpectralEmbedding)(num_classes, widths[-1])
        self.linear = SpectralLinear(widths[-1], 1)
        initialise(self, init_std)

    def _stem(self, widths: list[int], parts: BlockParts) -> tuple[nn.Module, list[int]]:
        """Return what precedes the stages, and the widths between them."""
        return nn.Identity(), [self.channels, *widths]

    def _block(
        self,
        before: int,
        after: int,
        pool: nn.Module | None,
        parts: BlockParts,
        first: bool = False,
    ) -> nn.Module:
        return DiscriminatorBlock(before, after, pool, parts, sees_pixels=first)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.stem(images)
        for stage in self.stages:
            for block in stage.children():
                features = block(features, labels)
        pooled = features.relu().sum(
            (2, 3), dtype=torch.promote_types(features.dtype, torch.float32)
        )
        # Both terms are products with the same vector. Elementwise, they stay out of autocast.
        weight = self.linear.effective_weight() if hasattr(self.linear, "u") else self.linear.weight
        return (pooled * (self.embedding(labels) + weight)).sum(1) + self.linear.bias


class BigGANDeepDiscriminator(BigGANDiscriminator):
    """The deep variant: a stem, which takes the first of the multipliers, and bottleneck blocks.

    It takes the other arguments of `BigGANDiscriminator`.
    """

    def __init__(
        self,
        resolution: int = 128,
        num_classes: int = 1000,
        width: int = 128,
        *,
        depth: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(resolution, num_classes, width, depth=depth, **kwargs)

    def _stem(self, widths: list[int], parts: BlockParts) -> tuple[nn.Module, list[int]]:
        return parts.spatial(self.channels, widths[0]), widths

    def _block(
        self,
        before: int,
        after: int,
        pool: nn.Module | None,
        parts: BlockParts,
        first: bool = False,
    ) -> nn.Module:
        return DeepDiscriminatorBlock(before, after, pool, parts)
