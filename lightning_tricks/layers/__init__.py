"""Building blocks of the networks."""

from lightning_tricks.layers.attention import SelfAttention
from lightning_tricks.layers.blocks import ConstantVarianceBlock, NFBlock, ResidualBlock
from lightning_tricks.layers.box_coding import (
    AnchorOffsetCoding,
    BoundedBoxCoding,
    BoxCoding,
    LinearCentreCoding,
)
from lightning_tricks.layers.conditional_norm import ConditionalNorm
from lightning_tricks.layers.conditioning import (
    BiasedMLPProjection,
    BorrowedEmbedding,
    ClassBatchNorm,
    MLPProjection,
    SharedBatchNorm,
    SpectralMLPProjection,
)
from lightning_tricks.layers.conv_variants import (
    DilatedConv2d,
    DropConnectConv2d,
    MaxoutConv2d,
    ScalarAffine,
    WeightNormConv2d,
)
from lightning_tricks.layers.factored_conv import CPConv2d, FlattenedConv2d
from lightning_tricks.layers.gains import Gain, activation_gain
from lightning_tricks.layers.gating import Gate, GatedBlock
from lightning_tricks.layers.hashed_linear import HashedLinear
from lightning_tricks.layers.patch_whitening import PatchWhitening
from lightning_tricks.layers.preprocessing import MeanImage, Whitening
from lightning_tricks.layers.spectral_norm import SpectralConv2d, SpectralEmbedding, SpectralLinear
from lightning_tricks.layers.squeeze_excite import SqueezeExcite
from lightning_tricks.layers.standardized_conv import StandardizedConv2d, standardize_weight

__all__ = [
    "AnchorOffsetCoding",
    "BiasedMLPProjection",
    "BorrowedEmbedding",
    "BoundedBoxCoding",
    "BoxCoding",
    "CPConv2d",
    "ClassBatchNorm",
    "ConditionalNorm",
    "ConstantVarianceBlock",
    "DilatedConv2d",
    "DropConnectConv2d",
    "FlattenedConv2d",
    "Gain",
    "Gate",
    "GatedBlock",
    "HashedLinear",
    "LinearCentreCoding",
    "MLPProjection",
    "MaxoutConv2d",
    "MeanImage",
    "NFBlock",
    "PatchWhitening",
    "ResidualBlock",
    "ScalarAffine",
    "SelfAttention",
    "SharedBatchNorm",
    "SpectralConv2d",
    "SpectralEmbedding",
    "SpectralLinear",
    "SpectralMLPProjection",
    "SqueezeExcite",
    "StandardizedConv2d",
    "WeightNormConv2d",
    "Whitening",
    "activation_gain",
    "standardize_weight",
]
