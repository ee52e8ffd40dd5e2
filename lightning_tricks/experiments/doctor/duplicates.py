"""Finding held-out samples that also train: equal ones, and images that look the same."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from lightning_tricks.experiments.doctor.findings import Finding

THUMBNAIL = 12
# Saving an image again moves its thumbnail by less than this share of its contrast.
SAME_IMAGE = 0.05
# Public datasets hold a few twins. From this share on, they flatter the score.
LEAK = 0.005
SHOWN_TWINS = 5

#: For each held-out row that has a twin, the twin's row in training.
Twins = dict[int, int]


def equal_rows(held: Sequence[Hashable], known: Sequence[Hashable]) -> Twins:
    row_of_key = {key: row for row, key in enumerate(known)}
    return {row: row_of_key[key] for row, key in enumerate(held) if key in row_of_key}


def thumbnails(images: Tensor) -> Tensor:
    """Shrink NCHW images to one row of brightness each, which JPEG keeps better than colour."""
    small = F.adaptive_avg_pool2d(images.float(), THUMBNAIL)
    if small.shape[1] == 3:
        small = rgb_to_grayscale(small)
    return small.flatten(1)


def lookalikes(held: Tensor, known: Tensor) -> Twins:
    """Pair thumbnails of `held` with the nearest of `known`, where that is almost the same."""
    # What all images share, such as a fixed camera's background, makes no two of them twins.
    mean_image = known.mean(0)
    known = known - mean_image
    twins = {}
    for start in range(0, len(held), 512):
        rows = held[start : start + 512]
        centred = rows - mean_image
        own_contrast = (rows - rows.mean(1, keepdim=True)).norm(dim=1)
        contrast = torch.minimum(own_contrast, centred.norm(dim=1))
        nearest = torch.cdist(centred, known).argmin(1)
        same = (centred - known[nearest]).norm(dim=1) <= SAME_IMAGE * contrast
        for row in same.nonzero().flatten().tolist():
            twins[start + row] = int(nearest[row])
    return twins


def leak(split: str, twins: Twins, held: Sequence[str], known: Sequence[str]) -> Finding:
    """Report some twins, by the names of the held-out and the training samples."""
    pairs = [f"{held[row]} and {known[twins[row]]}" for row in sorted(twins)[:SHOWN_TWINS]]
    summary = (
        f"{len(twins):,} of {len(held):,} {split} samples leak: they have a duplicate in training. "
        "Remove them from one split."
    )
    is_fault = len(twins) > LEAK * len(held)
    return Finding("fault" if is_fault else "note", "duplicates", "\n".join([summary, *pairs]))
