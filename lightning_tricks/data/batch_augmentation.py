"""Augmentation of a whole NCHW batch at once, on its own device."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Padding = Literal["constant", "reflect"]
MAX_STRETCH = 1.1


def random_shift(images: Tensor, pixels: int, padding: Padding = "constant") -> Tensor:
    """Move each image by up to `pixels` along both axes, as `RandomCrop(padding=pixels)` does."""
    count, channels, height, width = images.shape
    padded = F.pad(images, [pixels] * 4, padding).contiguous()
    plane, row = padded.stride(1), padded.stride(2)
    top, left = torch.randint(2 * pixels + 1, (2, count, 1), device=images.device)
    corners = torch.arange(count * channels, device=images.device).view(count, -1) * plane
    # A crop is one run of memory, apart from the padding between its rows, so copy whole runs.
    runs = padded.view(-1).unfold(0, (height - 1) * row + width, 1)
    crops = runs.index_select(0, (corners + top * row + left).view(-1))
    return crops.unfold(1, width, row).view(images.shape)


def random_crop(images: Tensor, min_area: float) -> Tensor:
    """Enlarge a random part of each float image, as `RandomResizedCrop` does, to the full size."""
    count = len(images)
    area, aspect, *place = torch.rand(4, count, device=images.device)
    side = (min_area + (1 - min_area) * area).sqrt()
    stretch = MAX_STRETCH ** (2 * aspect - 1)
    extent = torch.stack([side * stretch, side / stretch], 1).clamp_max(1)
    centre = (1 - extent) * (2 * torch.stack(place, 1) - 1)
    affine = torch.cat([extent.diag_embed(), centre[..., None]], 2)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def random_flip(images: Tensor) -> Tensor:
    """Mirror each image from left to right with probability ½."""
    return _mirror(images, torch.randint(2, (len(images),), device=images.device))


def alternating_flip(images: Tensor, epoch: int) -> Tensor:
    """Mirror half of the images, and in the next epoch the other half (arXiv 2404.00498).

    The sum of an image's bytes stands for its identity, so no index is needed.
    """
    sums = images.sum((1, 2, 3), dtype=torch.int64)
    return _mirror(images, (sums + epoch) % 2)


def _mirror(images: Tensor, mirrored: Tensor) -> Tensor:
    count = len(images)
    choices = torch.cat([images, images.flip(-1)])
    return choices.index_select(0, torch.arange(count, device=images.device) + count * mirrored)


def mixup(images: Tensor, alpha: float) -> tuple[Tensor, float]:
    """Blend each image with the one before it (arXiv 1710.09412).

    Returns the blend and the share of it, drawn from Beta(α, α), that is the original.
    """
    share = draw_share(alpha)
    return images.roll(1, 0).lerp_(images, share), share


def cutmix(images: Tensor, alpha: float) -> tuple[Tensor, float]:
    """Paste a box from the image before it into each image (arXiv 1905.04899).

    Returns the result and the exact share of its area that is the original.
    """
    side = (1 - draw_share(alpha)) ** 0.5
    box = []
    for length in images.shape[-2:]:
        centre, reach = float(torch.rand(())) * length, side * length / 2
        box.append(slice(max(0, round(centre - reach)), round(centre + reach)))
    patch = images[..., box[0], box[1]]
    mixed = images.clone()
    mixed[..., box[0], box[1]] = patch.roll(1, 0)
    return mixed, 1 - patch.numel() / images.numel()


def draw_share(alpha: float) -> float:
    return float(torch.distributions.Beta(alpha, alpha).sample())
