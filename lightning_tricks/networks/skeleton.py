"""What all residual classifiers share: a stem, a plan of blocks and a pooled head."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn

from lightning_tricks.layers.branches import ConvShape, basic_branch, bottleneck_branch
from lightning_tricks.layers.parts import Activation, Resample
from lightning_tricks.layers.patch_whitening import PatchWhitening
from lightning_tricks.layers.recorded import RecordedModule

Stem = Literal["imagenet", "small", "patch", "whitened"]
Branch = Literal["bottleneck", "basic"]
HeadPool = Literal["mean", "max"]

HEAD_POOLS = {"mean": nn.AdaptiveAvgPool2d, "max": nn.AdaptiveMaxPool2d}
STAGE_DEPTHS = {
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    288: (24, 24, 24, 24),
    600: (50, 50, 50, 50),
}
# The kernel size and stride of each stem's convolution.
STEMS = {"imagenet": (7, 2), "small": (3, 1), "patch": (4, 2)}
# Each branch with the output width of its first stage in the standard networks.
BRANCHES: dict[str, tuple[Callable[[int, int, int], list[ConvShape]], int]] = {
    "bottleneck": (bottleneck_branch, 256),
    "basic": (basic_branch, 64),
}


class BlockPlan(NamedTuple):
    """One block's convolutions, and how often its branch is dropped."""

    convs: list[ConvShape]
    drop_rate: float


def lookup[T](name: str, key: object, table: dict[int, T] | dict[str, T]) -> T:
    """Return `table[key]`, or name the argument and its choices."""
    for choice, value in table.items():
        if choice == key:
            return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, table))}, not {key!r}")


def plan_blocks(
    in_channels: int,
    depths: Sequence[int],
    widths: Sequence[int],
    strides: Sequence[int],
    branch: Callable[[int, int, int], list[ConvShape]],
    stochastic_depth: float,
) -> list[BlockPlan]:
    """Lay out the blocks of all stages. Block i of n is dropped at `stochastic_depth` · i / n."""
    if not len(depths) == len(widths) == len(strides) > 0:
        raise ValueError(
            f"depth, widths and strides need one entry for each stage, but have {len(depths)}, "
            f"{len(widths)} and {len(strides)}"
        )
    if min(in_channels, *depths, *widths, *strides) < 1:
        raise ValueError("depths, widths and strides must be positive")
    if not 0 <= stochastic_depth < 1:
        raise ValueError(f"stochastic_depth must be in [0, 1), not {stochastic_depth}")
    plans: list[BlockPlan] = []
    for depth, width, stride in zip(depths, widths, strides, strict=True):
        for index in range(depth):
            convs = branch(in_channels, width, stride if index == 0 else 1)
            plans.append(BlockPlan(convs, stochastic_depth * len(plans) / sum(depths)))
            in_channels = width
    return plans


def plan_resnet(
    stem_width: int,
    depth: int | Sequence[int],
    widths: Sequence[int] | None,
    strides: Sequence[int] | None,
    branch: Branch,
    stochastic_depth: float,
) -> list[BlockPlan]:
    """Lay out a ResNet. Unless given, each stage after the first is twice as wide at stride 2."""
    depths = lookup("depth", depth, STAGE_DEPTHS) if isinstance(depth, int) else depth
    make_branch, first_width = lookup("branch", branch, BRANCHES)
    widths = widths or [first_width * 2**stage for stage in range(len(depths))]
    strides = strides or [1] + [2] * (len(depths) - 1)
    return plan_blocks(stem_width, depths, widths, strides, make_branch, stochastic_depth)


def stem_shape(stem: Stem, in_channels: int, width: int) -> ConvShape:
    """Return the first convolution."""
    return ConvShape(in_channels, width, *lookup("stem", stem, STEMS))


def stem_layers(
    stem: Stem, in_channels: int, width: int, activation: Activation
) -> tuple[list[nn.Module], ConvShape]:
    """Return what comes before the first learned convolution, and that convolution."""
    if stem != "whitened":
        return [], stem_shape(stem, in_channels, width)
    whitening = PatchWhitening(in_channels)
    return [whitening, activation()], ConvShape(whitening.out_channels, width, 2, 2)


def stem_pool(stem: Stem, pool: Resample | None = None) -> list[nn.Module]:
    """Return the pooling that ends the stem, if it has any."""
    if pool is not None:
        return [pool()]
    return [nn.MaxPool2d(3, stride=2, padding=1)] if stem == "imagenet" else []


class ResidualNetwork(RecordedModule):
    """Compute head(neck(blocks(stem(images)))), with a head that pools and classifies."""

    def __init__(
        self,
        stem: Iterable[nn.Module],
        blocks: Iterable[nn.Module],
        neck: Iterable[nn.Module],
        features: int,
        num_classes: int,
        dropout: float,
        head_std: float = 0.01,
        head_pool: HeadPool = "mean",
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise ValueError(f"num_classes must be positive, not {num_classes}")
        self.stem = nn.Sequential(*stem)
        self.blocks = nn.Sequential(*blocks)
        self.neck = nn.Sequential(*neck)
        classifier = nn.Linear(features, num_classes)
        nn.init.normal_(classifier.weight, std=head_std)
        nn.init.zeros_(classifier.bias)
        self.head = nn.Sequential(
            OrderedDict(
                pool=lookup("head_pool", head_pool, HEAD_POOLS)(1),
                flatten=nn.Flatten(),
                dropout=nn.Dropout(dropout),
                classifier=classifier,
            )
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(self.blocks(self.stem(images))))
