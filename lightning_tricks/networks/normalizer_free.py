"""NF-ResNet and NF-RegNet (Brock, De and Smith, arXiv 2101.08692)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tricks.layers import (
    Gain,
    NFBlock,
    SqueezeExcite,
    StandardizedConv2d,
    activation_gain,
)
from lightning_tricks.layers.branches import (
    ConvShape,
    Downsample,
    bottleneck_branch,
    in_branch,
    in_shortcut,
    projection,
    rounded_width,
)
from lightning_tricks.layers.gains import with_input_gain
from lightning_tricks.layers.joint_standardization import standardized_jointly
from lightning_tricks.layers.parts import Activation, Conv, Resample
from lightning_tricks.networks.skeleton import (
    BlockPlan,
    Branch,
    HeadPool,
    ResidualNetwork,
    Stem,
    lookup,
    plan_blocks,
    plan_resnet,
    stem_layers,
    stem_pool,
)
from lightning_tricks.networks.timm_weights import load_normalizer_free, pretrained_weights


def nf_blocks(
    plans: Sequence[BlockPlan],
    conv: Conv,
    activation: Activation,
    alpha: float,
    skip_init: float,
    se_ratio: float,
    se_after: int,
    downsample: Downsample,
    block: type[NFBlock] = NFBlock,
    multiple: int | None = None,
) -> Iterator[NFBlock]:
    """Build blocks that divide their input by β, its expected standard deviation.

    Each block adds α² to the variance, and one with a shortcut convolution resets it to 1 + α².
    Squeeze-excite follows convolution number `se_after` of the branch.
    """
    gamma = activation_gain(activation)
    variance = 1.0
    for plan in plans:
        beta = variance**0.5
        entry_gain = gamma / beta
        branch: list[nn.Module] = []
        for index, shape in enumerate(plan.convs):
            if index > 0:
                branch.append(activation())
            learned, pooling = in_branch(shape, downsample)
            branch.append(with_input_gain(learned.build(conv), gamma if index else entry_gain))
            branch += pooling
            if se_ratio > 0 and shape is plan.convs[se_after]:
                branch.append(SqueezeExcite(shape.out_channels, se_ratio, multiple))

        shortcut: nn.Module | None = None
        if skip := projection(plan.convs):
            pooling, learned = in_shortcut(skip, downsample)
            shortcut = with_input_gain(learned.build(conv), entry_gain)
            if pooling:
                shortcut = nn.Sequential(*pooling, shortcut)

        built = block(
            nn.Sequential(*branch),
            shortcut,
            activation(),
            alpha,
            beta,
            skip_init,
            plan.drop_rate,
        )
        variance = ((1.0 if skip else variance) + alpha**2) * built.output_gain**2
        yield built


class NormalizerFreeNetwork(ResidualNetwork):
    """A residual network whose standardised convolutions work together off the CPU."""

    def forward(self, images: Tensor) -> Tensor:
        # A CPU is faster with each layer's filters in its cache, and a compiler fuses by itself.
        if images.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return super().forward(images)
        with standardized_jointly(self, images.device):
            return super().forward(images)

    def _start_from(self, pretrained: str | None, activation: type[nn.Module]) -> None:
        if pretrained is not None:
            load_normalizer_free(self, pretrained_weights(pretrained), activation)
            # A checkpoint brings its own weights.
            self.init_args["pretrained"] = None


class NFResNet(NormalizerFreeNetwork):
    """A pre-activation ResNet that needs no normalisation layers.

    >>> sum(p.numel() for p in NFResNet(depth=50).parameters())
    25557048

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
        downsample: How a block shrinks the image. `average` pools in the shortcut, which keeps
            more of it, but lowers the variance below what β assumes. `max` also replaces the
            branch's stride by max pooling, which costs more and learns in fewer steps.
        alpha: Scale of the residual branches.
        skip_init: Initial value of each branch's learned scalar.
        se_ratio: Hidden width of squeeze-excite as a share of the channels; 0 leaves it out.
        stochastic_depth: Rate that the dropping of branches approaches in the last block.
        dropout: Dropout rate before the classifier.
        activation: Makes an activation, whose gain is worked out from it.
        conv: Makes a convolution from the arguments of `nn.Conv2d`.
        block: The class of the blocks; by default `NFBlock`.
        pool: Makes the pooling that ends the stem, in place of the stem's own.
        pretrained: Start from timm's `nf_resnet50.ra2_in1k`, or from a file with such a state dict.
            timm's variant has `downsample="average"`.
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
        downsample: Downsample = "stride",
        alpha: float = 0.2,
        skip_init: float = 0.0,
        se_ratio: float = 0.0,
        stochastic_depth: float = 0.1,
        dropout: float = 0.0,
        activation: Activation = nn.ReLU,
        conv: Conv = StandardizedConv2d,
        block: type[NFBlock] | None = None,
        pool: Resample | None = None,
        pretrained: str | None = None,
        head_pool: HeadPool = "mean",
        head_gain: float = 1.0,
    ) -> None:
        has_own_pooling = pool or head_pool != "mean" or downsample == "max"
        has_own_strides = strides and list(strides) != [1, 2, 2, 2]
        if pretrained and (has_own_pooling or has_own_strides or head_gain != 1):
            raise ValueError(
                "timm's weights are for the default strides and pooling, and head_gain."
            )
        plans = plan_resnet(stem_width, depth, widths, strides, branch, stochastic_depth)
        fixed, first = stem_layers(stem, in_channels, stem_width, activation)
        first_gain = activation_gain(activation) if fixed else 1.0
        super().__init__(
            stem=[*fixed, with_input_gain(first.build(conv), first_gain), *stem_pool(stem, pool)],
            blocks=nf_blocks(
                plans,
                conv,
                activation,
                alpha,
                skip_init,
                se_ratio,
                se_after=-1,
                downsample=downsample,
                block=block or NFBlock,
            ),
            neck=[activation(), Gain(head_gain * activation_gain(activation))],
            features=plans[-1].convs[-1].out_channels,
            num_classes=num_classes,
            dropout=dropout,
            head_pool=head_pool,
        )
        self._start_from(pretrained, nn.ReLU)


class RegNetSize(NamedTuple):
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    dropout: float


REGNET_SIZES = {
    "b0": RegNetSize((48, 104, 208, 440), (1, 3, 6, 6), 0.2),
    "b1": RegNetSize((48, 104, 208, 440), (2, 4, 7, 7), 0.2),
    "b2": RegNetSize((56, 112, 232, 488), (2, 4, 8, 8), 0.3),
    "b3": RegNetSize((56, 128, 248, 528), (2, 5, 9, 9), 0.3),
    "b4": RegNetSize((64, 144, 288, 616), (2, 6, 11, 11), 0.4),
    "b5": RegNetSize((80, 168, 336, 704), (3, 7, 14, 14), 0.4),
}
GROUP_WIDTH = 8


def inverted_branch(
    expansion: float, multiple: int | None = None
) -> Callable[[int, int, int], list[ConvShape]]:
    """Return a bottleneck that widens its input, in groups of eight channels."""

    def branch(in_channels: int, out_channels: int, stride: int) -> list[ConvShape]:
        groups = max(1, rounded_width(in_channels * expansion, multiple) // GROUP_WIDTH)
        return bottleneck_branch(in_channels, out_channels, stride, groups * GROUP_WIDTH, groups)

    return branch


class NFRegNet(NormalizerFreeNetwork):
    """The paper's FLOP-efficient family: inverted, grouped bottlenecks with squeeze-excite.

    Args:
        variant: Size of the network.
        num_classes: Number of logits.
        in_channels: Channels of the images.
        width: Factor on the variant's widths.
        stem_stride: 2, or 1 for small images.
        alpha: Scale of the residual branches.
        skip_init: Initial value of each branch's learned scalar.
        se_ratio: Hidden width of squeeze-excite as a share of the channels; 0 leaves it out.
        stochastic_depth: Rate that the dropping of branches approaches in the last block.
        dropout: Dropout rate before the classifier; by default the variant's.
        activation: Makes an activation, whose gain is worked out from it.
        conv: Makes a convolution from the arguments of `nn.Conv2d`.
        multiple: Round widths to the nearest multiple of this, where the authors round them down.
        pretrained: Start from timm's `nf_regnet_b1.ra2_in1k`, or from a file with such a state
            dict. timm's variant has `multiple=8`.
    """

    def __init__(
        self,
        variant: Literal["b0", "b1", "b2", "b3", "b4", "b5"] = "b0",
        num_classes: int = 1000,
        in_channels: int = 3,
        width: float = 0.75,
        stem_stride: int = 2,
        alpha: float = 0.2,
        skip_init: float = 0.0,
        se_ratio: float = 0.5,
        stochastic_depth: float = 0.1,
        dropout: float | None = None,
        activation: Activation = nn.SiLU,
        conv: Conv = StandardizedConv2d,
        multiple: int | None = None,
        pretrained: str | None = None,
    ) -> None:
        if pretrained and (multiple, stem_stride) != (8, 2):
            raise ValueError("timm's weights are for multiple=8 and stem_stride=2.")
        size = lookup("variant", variant, REGNET_SIZES)
        widths = [rounded_width(channels * width, multiple) for channels in size.widths]
        branch = inverted_branch(2.25, multiple)
        plans = plan_blocks(widths[0], size.depths, widths, [2] * 4, branch, stochastic_depth)
        plans[0] = plans[0]._replace(convs=inverted_branch(1)(widths[0], widths[0], 2))
        features = 1280 * widths[-1] // 440
        if multiple:
            features = rounded_width(width * (1280 * size.widths[-1] // 440), multiple)
        super().__init__(
            stem=[ConvShape(in_channels, widths[0], 3, stem_stride).build(conv)],
            blocks=nf_blocks(
                plans,
                conv,
                activation,
                alpha,
                skip_init,
                se_ratio,
                se_after=1,
                downsample="average",
                multiple=multiple,
            ),
            neck=[
                ConvShape(widths[-1], features, 1).build(conv),
                activation(),
                Gain(activation_gain(activation)),
            ],
            features=features,
            num_classes=num_classes,
            dropout=size.dropout if dropout is None else dropout,
            head_std=0.0,
        )
        self._start_from(pretrained, nn.SiLU)
