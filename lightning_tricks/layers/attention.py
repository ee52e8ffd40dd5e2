"""Self-attention over the positions of a feature map (arXiv 1805.08318)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.core.pooling import poolable
from lightning_tricks.layers.parts import Conv, same_size_conv
from lightning_tricks.layers.spectral_norm import SpectralConv2d


class SelfAttention(nn.Module):
    """Return x + γ · attention(x), with keys and values max-pooled by two and γ starting at 0."""

    def __init__(self, channels: int, conv: Conv = SpectralConv2d) -> None:
        super().__init__()
        matched, carried = max(1, channels // 8), max(1, channels // 2)
        self.query = same_size_conv(conv, channels, matched, 1, bias=False)
        self.key = same_size_conv(conv, channels, matched, 1, bias=False)
        self.value = same_size_conv(conv, channels, carried, 1, bias=False)
        self.output = same_size_conv(conv, carried, channels, 1, bias=False)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor, condition: Tensor | None = None) -> Tensor:
        pooled = [F.max_pool2d(poolable(conv(features)), 2) for conv in (self.key, self.value)]
        maps = [self.query(features), *pooled]
        width = maps[-1].shape[1]
        # The fused kernels, which never store the attention matrix, need equally wide inputs.
        query, key, value = (
            F.pad(part.flatten(2).mT[:, None], (0, width - part.shape[1])).contiguous()
            for part in maps
        )
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        attended = attended[:, 0].unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)
        return features + self.output(attended * self.gain)
