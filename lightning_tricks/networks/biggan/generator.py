"""The generators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.layers.attention import SelfAttention
from lightning_tricks.layers.conditional_norm import ClassTable, ConditionalNorm
from lightning_tricks.layers.gan_blocks import BlockParts, DeepGeneratorBlock, GeneratorBlock
from lightning_tricks.layers.parts import Conv, Linear, Norm, Resample
from lightning_tricks.layers.recorded import RecordedModule
from lightning_tricks.layers.spectral_norm import SpectralConv2d, SpectralLinear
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
    64: (16, 16, 8, 4, 2),
    128: (16, 16, 8, 4, 2, 1),
    256: (16, 16, 8, 8, 4, 2, 1),
    512: (16, 16, 8, 8, 4, 2, 1, 1),
}
BOTTOM, NOISE, NOISE_CHUNK, EMBEDDING = 4, 128, 20, 128


class BigGANGenerator(RecordedModule):
    """Maps noise and labels to images in [-1, 1].

    From 64 px on, the defaults are the paper's: a shared class embedding, and a chunk of the
    noise for each stage. Below, they are those of the authors' CIFAR-10 network: unsplit noise,
    and tables with each class's gains and biases.

    Args:
        resolution: Side of the images, a power of two from 8 to 512.
        num_classes: 1 for unlabelled images.
        width: The paper's channel multiplier, ch.
        channels: Channels of the images.
        noise_size: Length of the noise; by default 20 for each chunk, or 128 if it is not split.
        split_noise: Cut the noise into a chunk for the first layer and one for each stage.
        embedding_size: Length of the shared class embedding, or 0 for tables.
        multipliers: Widths at 4 px and after each stage, in units of `width`. `doubling` suits
            any resolution: it ends in 8, 4, 2, 1.
        depth: Blocks in each stage.
        attention: Sizes at which self-attention follows a stage.
        kernel_size: Side of the filters.
        conv: Makes the convolutions; by default with spectral norm.
        projection: Makes the maps from the condition to gains and biases.
        norm: Makes the normalisation that these follow; by default BatchNorm.
        eps: That BatchNorm's ε.
        upsample: Makes the upsampling by two; by default nearest, which is fused.
        init_std: Draw the weights from a normal distribution, in place of orthogonal ones.
    """

    block: type[GeneratorBlock | DeepGeneratorBlock] = GeneratorBlock

    def __init__(
        self,
        resolution: int = 128,
        num_classes: int = 1000,
        width: int = 96,
        channels: int = 3,
        noise_size: int | None = None,
        split_noise: bool | None = None,
        embedding_size: int | None = None,
        multipliers: Widths = None,
        depth: int = 1,
        attention: Sequence[int] | None = None,
        kernel_size: int = 3,
        conv: Conv | None = None,
        projection: Linear | None = None,
        norm: Norm | None = None,
        eps: float = 1e-5,
        upsample: Resample | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        check_sizes(num_classes, channels, depth, kernel_size)
        widths = stage_widths(MULTIPLIERS, resolution, width, multipliers, step=-1)
        if attention is None:
            attention = [] if resolution < 64 else [self._attention_size(resolution)]
        plan = stages(widths, [2**k for k in range(3, resolution.bit_length())], attention)
        if embedding_size is None:
            embedding_size = EMBEDDING if resolution >= 64 or split_noise else 0
        self.split_noise = embedding_size > 0 if split_noise is None else split_noise
        self.noise_size = noise_size or (NOISE_CHUNK * len(widths) if self.split_noise else NOISE)
        self.resolution, self.num_classes, self.channels = resolution, num_classes, channels
        first_size, condition_size = self._input_sizes(embedding_size, len(widths))

        def conditional_norm(width: int) -> nn.Module:
            maps = [
                (projection or SpectralLinear)(condition_size, width, bias=False)
                if embedding_size
                else ClassTable(num_classes, width)
                for _ in range(2)
            ]
            return ConditionalNorm(
                norm(width) if norm else nn.BatchNorm2d(width, eps, affine=False), *maps
            )

        parts = BlockParts(conv or SpectralConv2d, kernel_size, conditional_norm)
        upsample = upsample or partial(nn.Upsample, scale_factor=2)
        self.embedding = (
            ClassTable(num_classes, embedding_size) if embedding_size else nn.Identity()
        )
        self.linear = SpectralLinear(first_size, widths[0] * BOTTOM**2)
        self.stages = nn.ModuleList()
        for before, after, size in plan:
            blocks: list[nn.Module] = [
                self.block(before, before, None, parts) for _ in range(depth - 1)
            ]
            blocks.append(self.block(before, after, upsample(), parts))
            if size in attention:
                blocks.append(SelfAttention(after, parts.conv))
            self.stages.append(nn.ModuleList(blocks))
        self.norm = norm(widths[-1]) if norm else nn.BatchNorm2d(widths[-1], eps)
        self.output = parts.spatial(widths[-1], channels)
        initialise(self, init_std)

    def _attention_size(self, resolution: int) -> int:
        return 128 if resolution == 256 else 64

    def _input_sizes(self, embedding_size: int, chunks: int) -> tuple[int, int]:
        """Return the lengths of the first layer's input and of a condition."""
        if not self.split_noise:
            return self.noise_size, embedding_size
        if not embedding_size or self.noise_size < chunks:
            raise ValueError(f"split_noise needs an embedding and a noise_size of {chunks} or more")
        chunk = self.noise_size // chunks
        self.noise_size = chunk * chunks
        return chunk, embedding_size + chunk

    def _inputs(self, noise: Tensor, classes: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the first layer's input and each stage's condition."""
        if not self.split_noise:
            return noise, [classes] * len(self.stages)
        first, *chunks = noise.chunk(len(self.stages) + 1, dim=1)
        return first, [torch.cat([classes, chunk], 1) for chunk in chunks]

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        """Labels are class indices, or rows of weights that mix the classes."""
        if noise.shape[1] != self.noise_size:
            raise ValueError(f"The noise must be {self.noise_size} long, not {noise.shape[1]}")
        first, conditions = self._inputs(noise, self.embedding(labels))
        features = self.linear(first).unflatten(1, (-1, BOTTOM, BOTTOM))
        features = features.contiguous(memory_format=torch.channels_last)
        for stage, condition in zip(self.stages, conditions, strict=True):
            for block in stage.children():
                features = block(features, condition)
        # bf16 has too few levels for pixels.
        return self.output(self.norm(features).relu_()).to(noise.dtype).tanh()


class BigGANDeepGenerator(BigGANGenerator):
    """The deep variant: bottleneck blocks, each conditioned on the embedding and all the noise.

    It takes the other arguments of `BigGANGenerator`.
    """

    block = DeepGeneratorBlock

    def __init__(
        self,
        resolution: int = 128,
        num_classes: int = 1000,
        width: int = 128,
        *,
        embedding_size: int = EMBEDDING,
        depth: int = 2,
        **kwargs: Any,
    ) -> None:
        if embedding_size < 1:
            raise ValueError("A deep generator needs a positive embedding_size")
        super().__init__(
            resolution,
            num_classes,
            width,
            split_noise=False,
            embedding_size=embedding_size,
            depth=depth,
            **kwargs,
        )

    def _attention_size(self, resolution: int) -> int:
        return 64

    def _input_sizes(self, embedding_size: int, chunks: int) -> tuple[int, int]:
        return embedding_size + self.noise_size, embedding_size + self.noise_size

    def _inputs(self, noise: Tensor, classes: Tensor) -> tuple[Tensor, list[Tensor]]:
        condition = torch.cat([classes, noise], 1)
        return condition, [condition] * len(self.stages)
