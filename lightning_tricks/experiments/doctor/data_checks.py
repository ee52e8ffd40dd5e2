"""Checks on the data: counts, balance, unreadable files and leaks between splits."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from lightning_utilities import is_overridden
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from lightning_tricks.callbacks.inputs import main_tensor, tensors_in
from lightning_tricks.data.facts import DataFacts, SplitFacts
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.reporting.image_plots import plot_image_rows

IMBALANCE, THUMBNAIL, MAX_SAMPLES, MAX_BATCHES = 10, 12, 100_000, 500
# Saving an image again moves its thumbnail by less than this share of its contrast.
SAME_IMAGE = 0.05
# Public datasets hold a few twins. From this share on, they flatter the score.
LEAK = 0.005


def check_data(source: Any) -> Iterator[Finding]:
    """Check a DataModule, or a module with loaders of its own, which must be set up.

    One whose `facts()` returns `DataFacts` is checked by those, and any other by its batches.
    """
    describe = getattr(source, "facts", None)
    facts = describe() if callable(describe) else None
    if isinstance(facts, DataFacts):
        yield from _check_facts(facts)
        return
    parent = LightningModule if isinstance(source, LightningModule) else LightningDataModule
    validates = is_overridden("val_dataloader", source, parent)
    val = source.val_dataloader() if validates else None
    yield from _check_loaders(source.train_dataloader(), val)


def _check_facts(facts: DataFacts) -> Iterator[Finding]:
    sizes = ", ".join(f"{len(split.names):,} {name}" for name, split in facts.splits.items())
    yield Finding("ok", "counts", f"{sizes} images; {len(facts.class_names):,} classes.")
    if facts.annotation_notes:
        yield Finding("note", "annotations", facts.annotation_notes)
    yield _balance(facts)
    if "val" not in facts.splits:
        yield Finding("note", "counts", "Nothing is validated. Set --data.val_fraction.")

    train = facts.splits["train"]
    for name, held in facts.splits.items():
        if name != "train":
            twins = [f"{held.names[i]} and {train.names[j]}" for i, j in _twins(held, train)]
            yield _leak(name, len(held.names), twins)


def _balance(facts: DataFacts) -> Finding:
    counts = np.array(facts.class_counts)
    order = counts.argsort()
    rare = order[0]
    common = order[-1]
    text = (
        f"{facts.class_names[rare]!r} has {counts[rare]:,} examples and "
        f"{facts.class_names[common]!r} has {counts[common]:,}."
    )
    if counts[common] >= IMBALANCE * counts[rare]:
        return Finding("note", "balance", f"{text} That is imbalanced. {facts.balance_remedy}")
    return Finding("ok", "balance", text)


def _twins(held: SplitFacts, known: SplitFacts) -> list[tuple[int, int]]:
    """Pair images that look the same or, where they are not decoded, that are the same."""
    if held.decoded is not None and known.decoded is not None:
        return find_twins(_all_thumbnails(held.decoded), _all_thumbnails(known.decoded))
    row_of_key = {key: row for row, key in enumerate(known.keys.tolist())}
    keys = held.keys.tolist()
    return [(row, row_of_key[key]) for row, key in enumerate(keys) if key in row_of_key]


def _all_thumbnails(images: Tensor | list[Tensor]) -> Tensor:
    batches = images.split(1024) if isinstance(images, Tensor) else [x[None] for x in images]
    return torch.cat([_thumbnails(batch) for batch in batches])


def _thumbnails(images: Tensor) -> Tensor:
    small = F.adaptive_avg_pool2d(images.float(), min(THUMBNAIL, *images.shape[2:]))
    # JPEG keeps the brightness much better than the colour.
    return (rgb_to_grayscale(small) if small.shape[1] == 3 else small).flatten(1)


def find_twins(held: Tensor, known: Tensor) -> list[tuple[int, int]]:
    """Pair rows of `held` with the nearest of `known`, where that is almost the same."""
    known, centre, twins = known[:MAX_SAMPLES], known.mean(), []
    for start in range(0, min(len(held), MAX_SAMPLES // 10), 512):
        rows = held[start : start + 512]
        nearest = torch.cdist(rows - centre, known - centre).argmin(1)
        contrast = (rows - rows.mean(1, keepdim=True)).norm(dim=1)
        same = (rows - known[nearest]).norm(dim=1) <= SAME_IMAGE * contrast
        twins += [(start + row, int(nearest[row])) for row in same.nonzero().flatten().tolist()]
    return twins


def _leak(split: str, count: int, twins: list[str]) -> Finding:
    if not twins:
        return Finding("ok", "duplicates", f"No {split} sample is also a training sample.")
    return Finding(
        "fault" if len(twins) > LEAK * count else "note",
        "duplicates",
        f"{len(twins):,} of {count:,} {split} samples leak: they have a duplicate in training. "
        "Remove them from one split.\n" + "\n".join(twins[:5]),
    )


def _check_loaders(train: Iterable[Any], val: Iterable[Any] | None) -> Iterator[Finding]:
    """Check anybody's loaders by the first batches that they give."""

    def samples(loader: Iterable[Any]) -> Tensor:
        parts = [main_tensor(batch).float() for batch in islice(loader, MAX_BATCHES)]
        return torch.cat([_thumbnails(x) if x.ndim == 4 else x.reshape(len(x), -1) for x in parts])

    try:
        known, held = samples(train), None if val is None else samples(val)
    except (RuntimeError, ValueError):
        yield Finding(
            "note", "duplicates", "Not checked: the batches hold no tensors of one shape."
        )
        return
    if known.isfinite().all():
        yield Finding("ok", "counts", f"Read {len(known):,} training samples.")
    else:
        yield Finding("fault", "counts", "Some training inputs are not finite. Clean them.")
    if held is not None and held.shape[1] == known.shape[1]:
        yield _leak("val", len(held), [f"samples {i} and {j}" for i, j in find_twins(held, known)])


def plot_batch(batch: Any, data: Any) -> Figure | None:
    """Draw training images as the network gets them, through the data's `plot_batch` if any."""
    if hasattr(data, "plot_batch"):
        return data.plot_batch(batch)
    images = next(
        (x.float() for x in tensors_in(batch) if x.ndim == 4 and x.shape[1] in (1, 3)), None
    )
    if images is None:
        return None
    columns = min(8, len(images))
    images = images[: min(4, len(images) // columns) * columns]
    pixels = (images - images.min()) / (images.max() - images.min()).clamp_min(1e-9)
    return plot_image_rows(pixels.mul(255).byte().unflatten(0, (-1, columns)).numpy())
