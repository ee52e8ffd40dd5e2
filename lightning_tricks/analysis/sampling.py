"""Drawing images from a generator so that each depends only on its seed, class and truncation."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core.preserve import preserved_buffers_and_modes, shadowed
from lightning_tricks.optim.statistics import recomputed_statistics, tracks_statistics

BATCH, STANDING_BATCHES = 32, 16
# The CPU's generator ignores the higher bits of a seed.
SEEDS = 2**32


def check_truncation(truncation: float | None) -> float | None:
    if truncation is not None and not truncation > 0:
        raise ValueError(f"truncation must be positive, usually 0.04 to 2, not {truncation}")
    return truncation


def truncate(uniform: Tensor, truncation: float | None) -> Tensor:
    """Turn draws from U(0, 1) into draws from a unit normal that is limited to ±`truncation`.

    That is the distribution of the paper, which redraws entries beyond the limit. Inverting the
    CDF also makes one seed's noise shrink smoothly with the limit.
    """
    mass = math.erf((check_truncation(truncation) or math.inf) / math.sqrt(2))
    return (math.sqrt(2) * torch.erfinv((2 * uniform.double() - 1) * mass)).float()


def seeded_noise(seeds: Iterable[int], size: int, truncation: float | None = None) -> Tensor:
    """Return one row of noise for each seed."""
    rng, rows = torch.Generator(), []
    for seed in seeds:
        if not 0 <= seed < SEEDS:
            raise ValueError(f"A seed must be from 0 to {SEEDS - 1}, not {seed}")
        rows.append(torch.rand(size, generator=rng.manual_seed(seed), dtype=torch.float64))
    return truncate(torch.stack(rows), truncation)


@dataclass
class Sampler:
    """Runs a generator with standing statistics.

    Args:
        generator: Called as `(noise, labels)`, or as `(noise)` if there are no classes.
        noise_size: Length of its noise.
        class_counts: How often training showed each class, or None if there are none.
    """

    generator: nn.Module
    noise_size: int
    class_counts: Tensor | None

    @classmethod
    def of(
        cls, generator: Any, noise_size: int | None = None, classes: int | None = None
    ) -> "Sampler":
        """Take the sizes that are not given from the generator's `noise_size` and `num_classes`."""
        noise_size = noise_size or getattr(generator, "noise_size", None)
        if not noise_size:
            raise ValueError(
                f"{type(generator).__name__} has no noise_size. Give it as an argument."
            )
        classes = classes or getattr(generator, "num_classes", None)
        return cls(generator, noise_size, torch.ones(classes) if classes else None)

    @property
    def num_classes(self) -> int:
        return 1 if self.class_counts is None else len(self.class_counts)

    @torch.no_grad()
    def generate(self, noise: Tensor, labels: Tensor) -> Tensor:
        """Run the generator as it is now, a batch at a time."""
        like = next(self.generator.parameters(), noise)
        # A frozen generator has weights of several precisions, and takes full noise.
        like = (
            like.new_zeros((), dtype=torch.float32)
            if hasattr(self.generator, "compute_dtype")
            else like
        )
        labels = labels.to(like) if labels.is_floating_point() else labels.to(like.device)
        # Kernels round differently at other batch sizes, so fill the last batch up.
        rows = torch.arange(len(noise) + -len(noise) % BATCH) % len(noise)
        inputs = [noise.to(like)[rows].split(BATCH), labels[rows].split(BATCH)]
        batches = zip(*inputs[: 1 if self.class_counts is None else 2], strict=True)
        return torch.cat([self.generator(*batch) for batch in batches])[: len(noise)]

    @contextmanager
    def standing(self, truncation: float | None) -> Iterator[None]:
        """Put the generator in evaluation mode, with BatchNorm statistics for this truncation.

        They are means over fixed batches, in which classes are as common as they were in training.
        """
        count = BATCH * STANDING_BATCHES
        noise = seeded_noise(range(SEEDS - count, SEEDS), self.noise_size, truncation)
        counts = torch.ones(1) if self.class_counts is None else self.class_counts.cpu()
        weights = counts.double() if counts.any() else torch.ones(len(counts))
        labels = weights.multinomial(count, True, generator=torch.Generator().manual_seed(0))
        with preserved_buffers_and_modes(self.generator):
            self.generator.eval()
            if layers := list(filter(tracks_statistics, self.generator.modules())):
                with recomputed_statistics(layers), ExitStack() as undo:
                    for layer in layers:
                        layer.train()
                        # All ranks draw the same noise, and one of them may be sampling alone.
                        if isinstance(layer, nn.SyncBatchNorm):
                            alone = partial(nn.BatchNorm2d.forward, layer)
                            undo.enter_context(shadowed(layer, forward=alone))
                    self.generate(noise, labels)
                self.generator.eval()
            yield

    def sample(self, labels: Tensor, seeds: Iterable[int], truncation: float | None) -> Tensor:
        """Return the image of each label and seed."""
        if wrong := labels[(labels < 0) | (labels >= self.num_classes)].tolist():
            raise ValueError(f"A label must be from 0 to {self.num_classes - 1}, not {wrong[0]}")
        noise = seeded_noise(seeds, self.noise_size, truncation)
        with self.standing(truncation):
            return self.generate(noise, labels)
