"""BatchNorm ResNets, as baselines for the normaliser-free ones."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from lightning_tricks.layers import Gain, ResidualBlock
from lightning_tricks.layers.branches import (
    ConvShape,
    Downsample,
    in_branch,
    in_shortcut,
    projection,
)
from lightning_tricks.layers.parts import Activation, Conv, Norm
from lightning_tricks.layers.standardized_conv import init_fan_in
from lightning_tricks.networks.skeleton import (
    BlockPlan,
    Branch,
    HeadPool,
    ResidualNetwork,
    Stem,
    lookup,
    plan_resnet,
    stem_layers,
    stem_pool,
)

Ordering = Literal["bn_relu_conv", "relu_bn_conv", "conv_bn_relu"]


class PreActivation:
    """Builds layers in the order BN-ReLU-conv (He et al., arXiv 1603.05027)."""

    def __init__(
        self, conv: Conv, norm: Norm, activation: Activation, downsample: Downsample = "stride"
    ) -> None:
        self.make_conv = conv
        self.norm = norm
        self.activation = activation
        self.downsample = downsample

    def conv(self, shape: ConvShape) -> nn.Module:
        layer = shape.build(self.make_conv, bias=False)
        if type(layer) is nn.Conv2d:
            init_fan_in(layer, gain=self.init_gain)
        return layer

    # He initialisation makes up for the half of the signal that a ReLU removes.
    init_gain = 2**0.5

    def between(self, channels: int) -> list[nn.Module]:
        return [self.norm(channels), self.activation()]

    def branch(self, plan: BlockPlan) -> nn.Sequential:
        layers: list[nn.Module] = []
        for shape in plan.convs:
            if layers:
                layers += self.between(shape.in_channels)
            learned, pooling = in_branch(shape, self.downsample)
            layers += [self.conv(learned), *pooling]
        return nn.Sequential(*layers)

    def shortcut(self, shape: ConvShape) -> nn.Module:
        pooling, learned = in_shortcut(shape, self.downsample)
        return nn.Sequential(*pooling, self.conv(learned)) if pooling else self.conv(learned)

    def stem(self, shape: ConvShape) -> list[nn.Module]:
        return [self.conv(shape)]

    def block(self, plan: BlockPlan) -> ResidualBlock:
        skip = projection(plan.convs)
        pre = nn.Sequential(*self.between(plan.convs[0].in_channels))
        shortcut = self.shortcut(skip) if skip else None
        return ResidualBlock(self.branch(plan), shortcut, pre=pre, drop_rate=plan.drop_rate)

    def neck(self, channels: int) -> list[nn.Module]:
        return self.between(channels)


class NormLast(PreActivation):
    """Builds layers in the order ReLU-BN-conv, so that convolutions see centred inputs."""

    init_gain = 1.0

    def between(self, channels: int) -> list[nn.Module]:
        return [self.activation(), self.norm(channels)]


class PostActivation(PreActivation):
    """Builds layers in the original order, conv-BN-ReLU, with a ReLU after each sum."""

    def stem(self, shape: ConvShape) -> list[nn.Module]:
        return [self.conv(shape), *self.between(shape.out_channels)]

    def block(self, plan: BlockPlan) -> ResidualBlock:
        skip = projection(plan.convs)
        branch = self.branch(plan).append(self.norm(plan.convs[-1].out_channels))
        shortcut = (
            nn.Sequential(self.shortcut(skip), self.norm(skip.out_channels)) if skip else None
        )
        return ResidualBlock(branch, shortcut, post=self.activation(), drop_rate=plan.drop_rate)

    def neck(self, channels: int) -> list[nn.Module]:
        return []


ORDERINGS = {
    "bn_relu_conv": PreActivation,
    "relu_bn_conv": NormLast,
    "conv_bn_relu": PostActivation,
}


class ResNet(ResidualNetwork):
    """A ResNet with BatchNorm, laid out like `NFResNet`.

    Args:
        depth: 50, 101, 152, 200, 288 or 600, or the number of blocks in each stage.
        num_classes: Number of logits.
        in_channels: Channels of the images.
        widths: Output channels of each stage.
        strides: Stride of each stage.
        branch: Three convolutions in each block, or two.
        stem: `imagenet` shrinks the image four times, `patch` twice and `small` not at all.
            `whitened` halves it after a `PatchWhitening`, which speeds up short runs.
        stem_width: Output channels of the stem.
        ordering: One of the two pre-activation orders, or the original `conv_bn_relu`.
        stochastic_depth: Rate that the dropping of branches approaches in the last block.
        dropout: Dropout rate before the classifier.
        activation: Makes an activation.
        conv: Makes a convolution from the arguments of `nn.Conv2d`.
        norm: Makes a normalisation layer from a number of channels; by default BatchNorm.
        downsample: How a block shrinks the image, as in `NFResNet`.
        head_pool: How the last map becomes a vector.
        head_gain: A constant factor on the head's input. Below 1, it slows the head alone.
    """

    def __init__(
        self,
        depth: int | Sequence[int] = 50,
        num_classes: int = 1000,
        in_channels: int = 3,
        widths: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        branch: Branch = "bottleneck",
        stem: Stem = "imagenet",
        stem_width: int = 64,
        ordering: Ordering = "bn_relu_conv",
        stochastic_depth: float = 0.0,
        dropout: float = 0.0,
        activation: Activation = nn.ReLU,
        conv: Conv = nn.Conv2d,
        norm: Norm | None = None,
        downsample: Downsample = "stride",
        head_pool: HeadPool = "mean",
        head_gain: float = 1.0,
    ) -> None:
        # As a default in the signature, LightningCLI would hand BatchNorm's settings to any norm.
        norm = norm or nn.BatchNorm2d
        build = lookup("ordering", ordering, ORDERINGS)(conv, norm, activation, downsample)
        fixed, first = stem_layers(stem, in_channels, stem_width, activation)
        plans = plan_resnet(stem_width, depth, widths, strides, branch, stochastic_depth)
        features = plans[-1].convs[-1].out_channels
        neck = build.neck(features)
        if head_gain != 1:
            neck.append(Gain(head_gain))
        super().__init__(
            stem=fixed + build.stem(first) + stem_pool(stem),
            blocks=map(build.block, plans),
            neck=neck,
            features=features,
            num_classes=num_classes,
            dropout=dropout,
            head_pool=head_pool,
        )
