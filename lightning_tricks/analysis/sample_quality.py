"""How well generated features match real ones."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core.preserve import preserved_rng

NEIGHBOURS = 3
KERNEL_SUBSET, KERNEL_SUBSETS, SCORE_SPLITS = 1000, 10, 10
ROWS_AT_ONCE = 1024
# Radii in texture are capped at this quantile, or one odd real image would vouch for all noise.
TEXTURE_RADIUS = 0.9


def quality_scores(
    real: Tensor,
    fake: Tensor,
    logits: Tensor | None = None,
    textures: tuple[Tensor, Tensor] | None = None,
) -> dict[str, float]:
    """Return the `frechet` and `kernel` distances, `precision` and `recall`.

    These are the bare formulas. `score_limits` says how many images each needs.

    Args:
        real: Features of the real images.
        fake: Those of the generated ones.
        logits: Of the generated images, for the Inception-style `score`.
        textures: Of the real and the generated images. Precision then asks for both to be near.
    """
    from torchmetrics.image.fid import FrechetInceptionDistance
    from torchmetrics.image.inception import InceptionScore
    from torchmetrics.image.kid import KernelInceptionDistance

    if (count := min(len(real), len(fake))) <= NEIGHBOURS:
        raise ValueError(f"Scoring needs more than {NEIGHBOURS} images, but there are {count}.")
    given: Any = nn.Identity()
    given.num_features = real.shape[1]
    # torchmetrics warns that it keeps features, and draws subsets from the global generator.
    with warnings.catch_warnings(), preserved_rng(real.device):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        frechet = FrechetInceptionDistance(given, sync_on_compute=False)
        subsets = 1 if max(len(real), len(fake)) <= KERNEL_SUBSET else KERNEL_SUBSETS
        kernel = KernelInceptionDistance(
            given, subsets, min(count, KERNEL_SUBSET), sync_on_compute=False
        )
        # On the host, because MPS has no float64.
        for metric in frechet, kernel:
            metric.update(real.cpu().double(), real=True)
            metric.update(fake.cpu().double(), real=False)
        scores = {"frechet": frechet.compute(), "kernel": kernel.compute()[0]}
        if logits is not None:
            # A split of a few images could not score more than their number.
            splits = max(1, min(SCORE_SPLITS, len(logits) // KERNEL_SUBSET))
            score = InceptionScore(given, splits, sync_on_compute=False)
            score.update(logits.cpu().double())
            scores["score"] = score.compute()[0]
    is_realistic = covered(fake, real)
    if textures is not None:
        is_realistic &= covered(textures[1], textures[0], TEXTURE_RADIUS)
    scores["precision"] = is_realistic.float().mean()
    scores["recall"] = covered(real, fake).float().mean()
    return {name: float(value) for name, value in scores.items()}


def covered(points: Tensor, support: Tensor, quantile: float = 1.0) -> Tensor:
    """Tell which points are as near to one of `support` as its third neighbour is.

    Their share is precision for generated points, and recall for real ones (arXiv 1904.06991).
    No radius counts as larger than the `quantile` of them all.
    """
    radii = torch.cat(
        [
            torch.cdist(rows, support).topk(NEIGHBOURS + 1, largest=False).values[:, -1]
            for rows in support.split(ROWS_AT_ONCE)
        ]
    )
    radii = radii.clamp(max=radii.sort().values[round(quantile * (len(radii) - 1))])
    inside = [(torch.cdist(rows, support) <= radii).any(1) for rows in points.split(ROWS_AT_ONCE)]
    return torch.cat(inside)


def class_variety(real: Tensor, fake: Tensor, labels: Tensor) -> dict[int, float]:
    """Return each class's spread of generated features over that of real ones, so 1 is right.

    Both sets have these labels. A class with fewer than three images, or no spread, is left out.
    """
    variety = {}
    for label in labels.unique().tolist():
        if (members := labels == label).sum() >= NEIGHBOURS:
            real_spread, fake_spread = (part[members].var(0).sum().sqrt() for part in (real, fake))
            if real_spread > 0:
                variety[label] = float(fake_spread / real_spread)
    return variety
