"""Scoring a generator against a loader of real images, each counted once, also under DDP."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from lightning_tricks.analysis.extractors import Extracted, metric_name
from lightning_tricks.analysis.sample_quality import class_variety, quality_scores
from lightning_tricks.analysis.sampling import BATCH, Sampler, seeded_noise
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.ranks import rows_in_dataset_order
from lightning_tricks.core.tf32 import without_tf32

# A class has collapsed when its samples spread less than this share of its real images.
COLLAPSE = 0.25


@dataclass
class Scores:
    by_name: dict[str, float]
    variety: dict[int, float]
    samples: int

    @property
    def collapsed(self) -> list[int]:
        return [label for label, ratio in self.variety.items() if ratio < COLLAPSE]

    def named(self, extractor: str) -> dict[str, float]:
        """Return all figures under the names with which they are logged."""
        figures = {metric_name(name, extractor): value for name, value in self.by_name.items()}
        if self.variety:
            figures["variety"] = fmean(self.variety.values())
        return figures | {"collapsed_classes": len(self.collapsed), "samples": self.samples}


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
        self.real: list[tuple[Tensor, Tensor]] = []
        self.fake: list[Extracted] = []

    @torch.no_grad()
    def _extract(self, images: Tensor) -> Extracted:
        # Full precision, so that figures compare across machines.
        with torch.autocast(images.device.type, enabled=False), without_tf32():
            pixels = to_bytes(images, black=-1).expand(-1, 3, -1, -1)
            features, logits = zip(*map(self.extractor, pixels.split(BATCH)), strict=True)
        return torch.cat(features), None if logits[0] is None else torch.cat(logits)

    def update(
        self, images: Tensor, labels: Tensor, sampler: Sampler, truncation: float | None
    ) -> None:
        """Add a batch. The sampler's standing statistics must be in place."""
        index = len(self.fake)
        if index == len(self.real):
            self.real.append((self._extract(images)[0], labels))
        # A shuffled loader brings other labels than those of the kept features.
        labels = self.real[index][1]
        first = sum(len(features) for features, _ in self.fake)
        seeds = (self.rank + self.world_size * i for i in range(first, first + len(labels)))
        noise = seeded_noise(seeds, sampler.noise_size, truncation)
        self.fake.append(self._extract(sampler.generate(noise, labels)))

    def _gathered(self, parts: list[Tensor]) -> Tensor:
        """Join all ranks' parts in the order of the dataset."""
        return rows_in_dataset_order(torch.cat(parts)[: self.length], self.world_size)

    def compute(self) -> Scores:
        """Return the scores of this pass over all ranks, each of which must call this."""
        generated, self.fake = self.fake, []
        real, labels = (
            self._gathered(list(part)) for part in zip(*self.real[: len(generated)], strict=True)
        )
        fake = self._gathered([features for features, _ in generated])
        logits = [part for _, part in generated if part is not None]
        with torch.autocast(real.device.type, enabled=False), without_tf32():
            by_name = quality_scores(real, fake, self._gathered(logits) if logits else None)
        return Scores(by_name, class_variety(real, fake, labels), len(real))
