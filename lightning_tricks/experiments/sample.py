"""Images from a trained generator: samples, interpolations and truncation sweeps."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from PIL import Image
from torch import Tensor

from lightning_tricks.analysis.extractors import load_extractor
from lightning_tricks.analysis.generator_scores import GeneratorScores, Scores
from lightning_tricks.analysis.sampling import BATCH, Sampler, seeded_noise
from lightning_tricks.analysis.score_limits import why_withheld, withheld_scores
from lightning_tricks.core.hardware import AUTOCAST, autocast, best_device, fastest_dtype
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.progress import progress
from lightning_tricks.deploy import freeze
from lightning_tricks.deploy.biggan_files import is_bare_weights, load_biggan
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.files import file_name, replacing


class SavedGenerator:
    """The generator of a run, or of one of the authors' files.

    Args:
        path: The run folder or the file.
        root: Where the run's data is now, if it has moved.
    """

    def __init__(self, path: Path, root: str | None = None) -> None:
        self.device = best_device()
        self.model: Any = None
        self.data: Any = None
        self.dtype = fastest_dtype(self.device)
        if is_bare_weights(path):
            self.sampler = Sampler.of(load_biggan(path).to(self.device))
        else:
            run = Run.open(path, root=root)
            run.require("sample", model=["sampler"])
            self.model = run.model.to(self.device)
            self.sampler = self.model.sampler
            self.data = run.data
            self.dtype = AUTOCAST.get(run.precision, torch.float32)
        names = getattr(self.data, "class_names", [])
        self.class_names = [*names, *map(str, range(len(names), self.sampler.num_classes))]

    def labels(self, classes: Sequence[str]) -> list[int]:
        """Look classes up by name or, failing that, by number."""
        labels = []
        for wanted in (unicodedata.normalize("NFC", name) for name in classes):
            if wanted in self.class_names:
                labels.append(self.class_names.index(wanted))
            elif wanted.isdecimal() and int(wanted) < len(self.class_names):
                labels.append(int(wanted))
            else:
                similar = ", ".join(get_close_matches(wanted, self.class_names, 5, cutoff=0))
                raise ValueError(
                    f"There is no class {wanted!r}. Give a name, such as {similar}, or a number "
                    f"below {len(self.class_names)}."
                )
        return labels

    @contextmanager
    def frozen(self, truncation: float | None, images: int) -> Iterator[Sampler]:
        """Yield a fast sampler for so many images, with the statistics of one truncation."""
        sampler = self.sampler
        noise = seeded_noise(range(BATCH), sampler.noise_size, truncation).to(self.device)
        labels = torch.arange(BATCH, device=self.device) % sampler.num_classes
        with autocast(self.device, self.dtype), sampler.standing(truncation):
            generator = freeze(
                sampler.generator, noise, labels, dtype=self.dtype, calls=images / BATCH
            )
            yield replace(sampler, generator=generator)

    def grid(self, labels: Sequence[int], seeds: Sequence[int], truncation: float | None) -> Tensor:
        """Return uint8 images with a row for each label and a column for each seed."""
        repeated = torch.tensor(labels).repeat_interleave(len(seeds))
        noise = seeded_noise(list(seeds) * len(labels), self.sampler.noise_size, truncation)
        with self.frozen(truncation, len(noise)) as sampler:
            images = sampler.generate(noise, repeated)
        return to_bytes(images, black=-1).unflatten(0, (len(labels), -1)).cpu()

    def interpolation(
        self, labels: Sequence[int], seeds: Sequence[int], steps: int, truncation: float | None
    ) -> Tensor:
        """Return a row for each seed and pair of neighbouring labels, from one label to the next.

        For a single label, a row leads from its seed to the next seed.
        """
        shares = torch.linspace(0, 1, steps)[:, None]
        classes = torch.eye(self.sampler.num_classes)
        rows = []
        with self.frozen(truncation, 0) as sampler:
            for first, second in list(pairwise(labels)) or [(labels[0], labels[0])]:
                for seed in seeds:
                    pair = seed, seed + (first == second)
                    start, end = seeded_noise(pair, self.sampler.noise_size, truncation)
                    mixed = classes[first].lerp(classes[second], shares)
                    given = torch.tensor([first] * steps) if first == second else mixed
                    rows.append(sampler.generate(start.lerp(end, shares), given))
        return to_bytes(torch.stack(rows), black=-1).cpu()

    def write_files(
        self, labels: Sequence[int], seeds: Sequence[int], truncation: float | None, folder: Path
    ) -> None:
        """Write `<label>_<class>/seed_<seed>.png` for each label and seed."""
        jobs = [
            (label, seeds[i : i + BATCH]) for label in labels for i in range(0, len(seeds), BATCH)
        ]
        suffix = "" if truncation is None else f"_truncation_{truncation:g}"
        with self.frozen(truncation, len(labels) * len(seeds)) as sampler:
            for label, some in progress(jobs, "Sampling"):
                noise = seeded_noise(some, self.sampler.noise_size, truncation)
                images = to_bytes(
                    sampler.generate(noise, torch.tensor([label] * len(some))), black=-1
                )
                place = folder / file_name(f"{label}_{self.class_names[label]}")
                for seed, pixels in zip(some, images.permute(0, 2, 3, 1).cpu(), strict=True):
                    with replacing(place / f"seed_{seed}{suffix}.png") as temporary:
                        Image.fromarray(pixels.squeeze(2).numpy()).save(temporary, "png")

    def truncation_curve(
        self, truncations: Sequence[float], extractor: str | None = None
    ) -> list[dict[str, float]]:
        """Score each truncation against the validation images, as validation does.

        A score for which there are too few of them is NaN.
        """
        if self.model is None or self.data is None:
            raise ValueError("A curve needs a run with its DataModule.")
        extractor = extractor or self.model.extractor
        collected = GeneratorScores(load_extractor(extractor).to(self.device))
        rows: list[dict[str, float]] = []
        for truncation in progress(truncations, "Scoring truncations"):
            with self.sampler.standing(truncation):
                scores = self.score(collected, self.sampler, truncation)
            reason = why_withheld(scores.samples, extractor)
            if reason and not rows:
                rank_zero_warn(reason)
            withheld = dict.fromkeys(withheld_scores(scores.samples, extractor), math.nan)
            rows.append({"truncation": truncation} | scores.named(extractor) | withheld)
        return rows

    def score(
        self, collected: GeneratorScores, sampler: Sampler, truncation: float | None
    ) -> Scores:
        """Compare a sampler, whose statistics are in place, with the validation images."""
        for batch in self.data.val_dataloader():
            on_device = tuple(part.to(self.device) for part in batch)
            images, labels = self.model.unpack(on_device, self.data)
            collected.update(images, labels, sampler, truncation)
        return collected.compute()
