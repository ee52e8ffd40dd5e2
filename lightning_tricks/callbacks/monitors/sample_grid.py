"""Pictures of a generator's samples during a run."""

from contextlib import ExitStack

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.analysis.sampling import Sampler, check_truncation
from lightning_tricks.callbacks.averaging.serving import averagers
from lightning_tricks.callbacks.steps import Periodic
from lightning_tricks.core import shards
from lightning_tricks.core.names import select_modules
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.image_plots import plot_image_rows


class SampleGrid(Periodic):
    """Draw the same noise again and again: a row for each class and a column for each seed.

    The figures are `samples_step_<n>` and, at the end, `samples`. They show the averaged weights,
    if there are any, with standing statistics. Training is not affected.

    Args:
        every_n_steps: Steps between figures.
        rows: Most classes to show, evenly spaced.
        columns: Seeds to show.
        truncation: Limit of the noise; by default there is none.
        generator: Name of the submodule that makes images in [-1, 1]. It is called as
            `(noise, labels)`, or as `(noise)` if it has no classes.
        noise_size: Length of its noise, unless it has an attribute of this name.
        num_classes: Its classes, unless it has an attribute of this name.
    """

    def __init__(
        self,
        every_n_steps: int = 1000,
        rows: int = 10,
        columns: int = 10,
        truncation: float | None = None,
        generator: str = "generator",
        noise_size: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(every_n_steps)
        if min(rows, columns) < 1:
            raise ValueError(f"rows and columns must be positive, but are {rows} and {columns}")
        self.rows, self.columns, self.truncation = rows, columns, check_truncation(truncation)
        self.generator, self.noise_size, self.num_classes = generator, noise_size, num_classes

    def _sampler(self, pl_module: LightningModule) -> Sampler:
        generator = select_modules(pl_module, self.generator)[0]
        own = getattr(pl_module, "sampler", None)
        if isinstance(own, Sampler) and own.generator is generator:
            return own
        return Sampler.of(generator, self.noise_size, self.num_classes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sampler(pl_module)

    def act(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, f"samples_step_{self.steps:07d}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, "samples")

    def _draw(self, trainer: Trainer, pl_module: LightningModule, name: str) -> None:
        sampler = self._sampler(pl_module)
        classes = sampler.num_classes
        rows = min(self.rows, classes) if classes > 1 else self.rows
        labels = torch.linspace(0, classes - 1, rows).round().long()
        seeds = list(range(self.columns)) * rows if classes > 1 else range(self.columns * rows)
        # Every rank takes part, because synchronised BatchNorm and sharding wait for all.
        with ExitStack() as undo:
            undo.enter_context(preserved_rng(pl_module.device))
            for averager in averagers(trainer):
                if averager.serves and averager.count:
                    undo.enter_context(averager.applied())
            with trainer.precision_plugin.forward_context():
                images = sampler.sample(
                    labels.repeat_interleave(self.columns), seeds, self.truncation
                )
            shards.reshard(pl_module)
        if trainer.is_global_zero:
            names = getattr(getattr(trainer, "datamodule", None), "class_names", None)
            names = names if names and len(names) == classes else list(map(str, range(classes)))
            titles = [names[label] for label in labels] if classes > 1 else []
            pixels = to_bytes(images, black=-1).unflatten(0, (rows, self.columns)).cpu().numpy()
            publish_figure(trainer, name, plot_image_rows(pixels, titles), key="samples")
