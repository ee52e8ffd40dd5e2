"""What a unit responds to: its best patches and its empirical receptive field (arXiv 1412.6856)."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.core.names import select_modules
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.core.progress import progress

BATCH = 64
# Each place of the occluder costs a forward pass, so aim for this many along an axis.
PLACES = 20


class _ReachedError(BaseException):
    """Leaves a forward pass once the layer has run."""


def layer_output(network: nn.Module, layer: nn.Module, images: Tensor) -> Tensor:
    outputs = []

    def keep(module: nn.Module, args: Any, output: Tensor) -> None:
        outputs.append(output)
        raise _ReachedError

    with layer.register_forward_hook(keep), suppress(_ReachedError):
        network(images)
    if not outputs or not isinstance(outputs[0], Tensor) or outputs[0].ndim != 4:
        raise ValueError("Units need a layer that runs and gives NCHW maps. Name an earlier one.")
    return outputs[0]


@dataclass
class Unit:
    """One channel of a layer.

    Attributes:
        index: Its number.
        activations: Its peaks in its best images, highest first.
        patches: Those images around the peaks, as large as the theoretical receptive field.
        drops: For each patch, how far the peak falls when a place is covered.
    """

    index: int
    activations: Tensor
    patches: Tensor
    drops: Tensor

    @property
    def field(self) -> Tensor:
        """The empirical receptive field: the mean of the drops, each relative to its largest."""
        return (self.drops / self.drops.amax((1, 2), keepdim=True).clamp_min(1e-12)).mean(0)


def inspect_units(
    network: nn.Module,
    layer: str,
    batches: Iterable[Tensor],
    units: Sequence[int],
    count: int = 5,
    occluder: int = 11,
    stride: int | None = None,
) -> list[Unit]:
    """Find each unit's `count` best images, and slide a square of noise over them.

    Args:
        network: Any module that takes the batches. It is run in evaluation mode.
        layer: The name of a submodule with an NCHW output.
        batches: Images of one size.
        units: Channels of that output.
        count: Images for each unit.
        occluder: Side of the square.
        stride: Pixels between two places of it; by default 3, or more in a large field.
    """
    module, device = select_modules(network, layer)[0], next(network.parameters()).device
    best: list[list[tuple[float, int, Tensor]]] = [[] for _ in units]
    with preserved_buffers_and_modes(network), torch.no_grad():
        network.eval()
        for images in batches:
            maps = layer_output(network, module, images := images.to(device))
            if not all(0 <= unit < maps.shape[1] for unit in units):
                raise ValueError(
                    f"{layer} has the units 0 to {maps.shape[1] - 1}, not {list(units)}."
                )
            peaks, places = maps[:, units].flatten(2).max(2)
            for kept, values, spots in zip(best, peaks.T.tolist(), places.T.tolist(), strict=True):
                kept += zip(values, spots, images, strict=True)
                kept[:] = sorted(kept, key=lambda item: -item[0])[:count]
        reach, results = _reach(network, module, images), []
        span = min(2 * reach + 1, max(images.shape[2:]))
        stride = stride or min(occluder, max(3, span // PLACES))
        for unit, kept in progress(list(zip(units, best, strict=True)), "Occluding"):
            probe = _Occlusion(network, module, unit, maps.shape[2:], reach, occluder, stride)
            patches, drops = zip(*(probe(image, place) for _, place, image in kept), strict=True)
            activations = torch.tensor([value for value, _, _ in kept])
            results.append(
                Unit(unit, activations, torch.stack(patches).cpu(), torch.stack(drops).cpu())
            )
    return results


def _reach(network: nn.Module, layer: nn.Module, images: Tensor) -> int:
    """Return how far from a central unit's place any pixel still has a gradient."""
    with torch.enable_grad():
        noise = torch.randn(8, *images.shape[1:], generator=torch.Generator().manual_seed(0))
        maps = layer_output(network, layer, inputs := noise.to(images).requires_grad_())
        row, column = (side // 2 for side in maps.shape[2:])
        (gradient,) = torch.autograd.grad(maps[:, :, row, column].sum(), inputs)
    touched = gradient.abs().sum((0, 1)).nonzero()
    centre = _pixel(row, column, maps.shape[2:], images.shape[2:])
    return int((touched.cpu() - torch.tensor(centre)).abs().max()) if len(touched) else 1


def _pixel(row: int, column: int, cells: Sequence[int], size: Sequence[int]) -> tuple[int, int]:
    return row * size[0] // cells[0], column * size[1] // cells[1]


@dataclass
class _Occlusion:
    network: nn.Module
    layer: nn.Module
    unit: int
    cells: Sequence[int]
    reach: int
    side: int
    stride: int

    def __call__(self, image: Tensor, place: int) -> tuple[Tensor, Tensor]:
        """Return the patch around a peak, and the mean drop for each of its pixels."""
        row, column = divmod(place, self.cells[1])
        y, x = _pixel(row, column, self.cells, image.shape[1:])
        rows, columns = (
            self._bands(*pair).to(image) for pair in zip((y, x), image.shape[1:], strict=True)
        )
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
        cover, drops = image.mean() + image.std() * noise, []
        peak = layer_output(self.network, self.layer, image[None])[0, self.unit, row, column]
        places = torch.cartesian_prod(torch.arange(len(rows)), torch.arange(len(columns)))
        for pairs in places.split(BATCH):
            masks = rows[pairs[:, 0], None, :, None] * columns[pairs[:, 1], None, None, :]
            maps = layer_output(self.network, self.layer, image.lerp(cover, masks))
            drops.append((peak - maps[:, self.unit, row, column]).clamp_min(0).to(image))
        total = rows.T @ torch.cat(drops).view(len(rows), -1) @ columns
        mean = total / torch.outer(rows.sum(0), columns.sum(0)).clamp_min(1)
        window = ..., slice(y, y + 2 * self.reach + 1), slice(x, x + 2 * self.reach + 1)
        return F.pad(image, [self.reach] * 4)[window], F.pad(mean, [self.reach] * 4)[window]

    def _bands(self, centre: int, length: int) -> Tensor:
        """Return a row for each place of the occluder along an axis, with 1 where it lies."""
        first, last = max(0, centre - self.reach), min(length - 1, centre + self.reach)
        middles = torch.arange(first, last + 1, self.stride)
        return (torch.arange(length) - middles[:, None]).abs() <= self.side // 2
