"""What both networks need to lay out and initialise their stages."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import nn

Multipliers = Mapping[int, Sequence[int]]
Widths = Literal["doubling"] | Sequence[int] | None
MOST_DOUBLED = 8


class Stage(NamedTuple):
    in_channels: int
    out_channels: int
    size: int  # of its output


def stage_widths(
    table: Multipliers, resolution: int, width: int, multipliers: Widths, step: int = 1
) -> list[int]:
    """Return the widths of all stages. `step` is -1 where the largest maps come last."""
    if resolution not in table:
        raise ValueError(f"resolution must be one of {list(table)}, not {resolution}")
    if isinstance(multipliers, str):
        if multipliers != "doubling":
            raise ValueError(f"multipliers must be numbers or 'doubling', not {multipliers!r}")
        count = len(table[resolution])
        multipliers = [min(2**stage, MOST_DOUBLED) for stage in range(count)][::step]
    widths = [width * factor for factor in multipliers or table[resolution]]
    if min(widths) < 1:
        raise ValueError(f"width and multipliers must be positive, but give {widths}")
    return widths


def stages(widths: Sequence[int], sizes: Sequence[int], attention: Sequence[int]) -> list[Stage]:
    """Pair each width with the next, and check that attention asks for sizes that occur."""
    if len(widths) != len(sizes) + 1:
        raise ValueError(
            f"multipliers must describe {len(sizes)} stages at this resolution, and describe "
            f"{len(widths) - 1}. Give {len(sizes) + 1 - len(widths):+d} numbers, or 'doubling'."
        )
    if missing := sorted(set(attention) - set(sizes)):
        raise ValueError(f"attention must be at some of {sorted(set(sizes))} px, not {missing}")
    return [Stage(*pair, size) for pair, size in zip(pairwise(widths), sizes, strict=True)]


def check_sizes(num_classes: int, channels: int, depth: int, kernel_size: int) -> None:
    if min(num_classes, channels, depth, kernel_size) < 1 or kernel_size % 2 == 0:
        raise ValueError(
            "num_classes, channels and depth must be positive and kernel_size odd, but they are "
            f"{num_classes}, {channels}, {depth} and {kernel_size}"
        )


def initialise(network: nn.Module, std: float | None) -> None:
    """Make weights orthogonal, or normal with `std`, and put filters in channels-last layout."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.Embedding):
            values = torch.empty(layer.weight.shape)
            values = nn.init.orthogonal_(values) if std is None else values.normal_(std=std)
            layer.weight.detach().copy_(values)
    network.to(memory_format=torch.channels_last)
