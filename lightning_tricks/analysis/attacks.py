"""Accuracy under the fast gradient sign attack (Goodfellow et al., arXiv 1412.6572)."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.layers.gating import recorded_decisions

STRENGTHS = (0, 1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Robustness:
    """One entry for each strength of the attack.

    Attributes:
        strengths: Change of each pixel, in grey levels out of 255.
        accuracy: On the attacked images.
        defended_accuracy: On the attacked images after JPEG compression.
        execution_rates: Of each gate on the attacked images; empty for a network without gates.
    """

    strengths: list[float]
    accuracy: list[float]
    defended_accuracy: list[float]
    execution_rates: list[list[float]]


def robustness(
    network: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    mean: Sequence[float],
    std: Sequence[float],
    strengths: Sequence[float] = STRENGTHS,
    jpeg_quality: int = 75,
) -> Robustness:
    """Move each pixel by each strength in the direction that raises the loss, and score that.

    The attack does not know of the defence, and sees a gate's decision as a constant.

    Args:
        network: Maps normalised images to logits. It is left as it was.
        batches: Normalised images and their labels.
        mean: What was subtracted from each channel of pixels in [0, 1].
        std: What each channel was then divided by.
        strengths: In grey levels out of 255.
        jpeg_quality: Of the defence, from 1 to 100.
    """
    if not strengths or min(strengths) < 0 or not 1 <= jpeg_quality <= 100:
        raise ValueError("strengths cannot be negative, and jpeg_quality must be 1 to 100")
    device = next(network.parameters()).device
    shift, scale = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std))
    rows = []
    with preserved_buffers_and_modes(network):
        network.eval()
        for images, labels in batches:
            images, labels = images.to(device), labels.to(device)
            pixels, direction = images * scale + shift, gradient_sign(network, images, labels)
            if pixels.min() < -0.01 or pixels.max() > 1.01:
                raise ValueError("mean and std do not take the images back to pixels in [0, 1].")
            columns = []
            for strength in strengths:
                attacked = (pixels + strength / 255 * direction).clamp(0, 1)
                with torch.no_grad():
                    with recorded_decisions(network) as decisions:
                        right = network((attacked - shift) / scale).argmax(1) == labels
                    defended = network((jpeg(attacked, jpeg_quality) - shift) / scale).argmax(1)
                columns.append(torch.column_stack([right, defended == labels, *decisions]).float())
            rows.append(torch.stack(columns, 1).cpu())
    means = torch.cat(rows).mean(0)
    return Robustness(list(strengths), *means[:, :2].T.tolist(), means[:, 2:].tolist())  # type: ignore[call-arg]


@torch.enable_grad()
def gradient_sign(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    loss = F.cross_entropy(network(images).float(), labels, reduction="sum")
    return torch.autograd.grad(loss, images)[0].sign()


def jpeg(pixels: Tensor, quality: int) -> Tensor:
    """Compress and decode a batch of grey or RGB images in [0, 1]."""
    decoded = []
    for image in to_bytes(pixels).permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=quality)
        decoded.append(np.atleast_3d(np.asarray(Image.open(file))))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous().to(pixels) / 255
