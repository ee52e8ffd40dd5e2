"""Scoring a generator against a loader of real images, each counted once, also under DDP."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_tricks.analysis.extractors import StandardInception, metric_name, texture
from lightning_tricks.analysis.sample_quality import class_variety, quality_scores
from lightning_tricks.analysis.sampling import BATCH, Sampler, seeded_noise
from lightning_tricks.analysis.score_limits import IMAGES_NEEDED
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.ranks import rows_in_dataset_order
from lightning_tricks.core.tf32 import without_tf32

# A class has collapsed when its samples spread less than this share of its real images.
COLLAPSE = 0.25


class Measured(NamedTuple):
    """What scoring keeps of a batch of images."""

    features: Tensor
    logits: Tensor | None
    texture: Tensor
    labels: Tensor


@dataclass
class Scores:
    """`by_name` lacks the scores for which there were too few `samples`."""

    by_name: dict[str, float]
    variety: dict[int, float]
    samples: int

    @property
    def collapsed(self) -> list[int]:
        return [label for label, ratio in self.variety.items() if ratio < COLLAPSE]

    def named(self, extractor: str) -> dict[str, float]:
        """Return all figures under the names with which they are logged."""
        figures = {metric_name(name, extractor): value for name, value in self.by_name.items()}
        if self.variety and self.samples >= IMAGES_NEEDED["variety"]:
            figures["variety"] = fmean(self.variety.values())
        if self.variety:
            figures["collapsed_classes"] = len(self.collapsed)
        return figures | {"samples": self.samples}


class GeneratorScores:
    """Compares real images with as many generated ones of the same classes.

    The real features of the first pass serve all later ones. The i-th image has the seed i.

    Args:
        extractor: From `load_extractor`.
        length: How many of this rank's images count; None for all.
        rank: This process, which has every `world_size`-th image.
        world_size: The number of processes.
    """

    def __init__(
        self, extractor: nn.Module, length: int | None = None, rank: int = 0, world_size: int = 1
    ) -> None:
        self.extractor = extractor
        self.length = length
        self.rank = rank
        self.world_size = world_size
        self.real: list[Measured] = []
        self.fake: list[Measured] = []

    @torch.no_grad()
    def _extract(self, images: Tensor, labels: Tensor) -> Measured:
        # Full precision, so that figures compare across machines.
        with torch.autocast(images.device.type, enabled=False), without_tf32():
            pixels = to_bytes(images, black=-1).expand(-1, 3, -1, -1)
            features, logits = zip(*map(self.extractor, pixels.split(BATCH)), strict=True)
            textures = texture(pixels)
        all_logits = None if logits[0] is None else torch.cat(logits)
        return Measured(torch.cat(features), all_logits, textures, labels)

    def update(
        self, images: Tensor, labels: Tensor, sampler: Sampler, truncation: float | None
    ) -> None:
        """Add a batch. The sampler's standing statistics must be in place."""
        index = len(self.fake)
        if index == len(self.real):
            self.real.append(self._extract(images, labels)._replace(logits=None))
        # A shuffled loader brings other labels than those of the kept features.
        labels = self.real[index].labels
        first = sum(len(batch.labels) for batch in self.fake)
        seeds = (self.rank + self.world_size * i for i in range(first, first + len(labels)))
        noise = seeded_noise(seeds, sampler.noise_size, truncation)
        self.fake.append(self._extract(sampler.generate(noise, labels), labels))

    def _gathered(self, parts: list[Tensor]) -> Tensor:
        """Join all ranks' parts in the order of the dataset."""
        return rows_in_dataset_order(torch.cat(parts)[: self.length], self.world_size)

    def _joined(self, batches: list[Measured]) -> Measured:
        logits = [batch.logits for batch in batches if batch.logits is not None]
        return Measured(
            self._gathered([batch.features for batch in batches]),
            self._gathered(logits) if logits else None,
            self._gathered([batch.texture for batch in batches]),
            self._gathered([batch.labels for batch in batches]),
        )

    def compute(self) -> Scores:
        """Return the scores of this pass over all ranks, each of which must call this."""
        real = self._joined(self.real[: len(self.fake)])
        fake = self._joined(self.fake)
        self.fake = []
        count = len(real.labels)
        by_name = {}
        if count >= min(IMAGES_NEEDED.values()):
            # The standard Inception keeps the published formula, so that its figures compare.
            is_standard = isinstance(self.extractor, StandardInception)
            textures = None if is_standard else (real.texture, fake.texture)
            with torch.autocast(real.features.device.type, enabled=False), without_tf32():
                scores = quality_scores(real.features, fake.features, fake.logits, textures)
            by_name = {name: scores[name] for name in scores if count >= IMAGES_NEEDED[name]}
        return Scores(by_name, class_variety(real.features, fake.features, real.labels), count)
