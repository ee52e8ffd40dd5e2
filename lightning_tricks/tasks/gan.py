"""Adversarial training of any class-conditional generator and discriminator."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_tricks.analysis.extractors import RANDOM, load_extractor, metric_name
from lightning_tricks.analysis.generator_scores import GeneratorScores
from lightning_tricks.analysis.sampling import Sampler, check_truncation, seeded_noise
from lightning_tricks.callbacks import EMA, SampleGrid
from lightning_tricks.callbacks.averaging.serving import averagers
from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.data import ImageData
from lightning_tricks.data.batches import Batch
from lightning_tricks.data.differentiable_augmentation import AUGMENTATIONS, Augmentation, augment
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.fine_tuning import start_gan_from
from lightning_tricks.layers import BorrowedEmbedding
from lightning_tricks.losses import discriminator_hinge_loss, generator_hinge_loss
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.tasks.exports import generator_export
from lightning_tricks.tasks.manual_steps import backward, updating
from lightning_tricks.tasks.step_parts import step_part
from lightning_tricks.tasks.task import Interval, Task
from lightning_tricks.tasks.withheld_scores import Withholding, validation_images

ADAM = partial(torch.optim.Adam, betas=(0.0, 0.999), eps=1e-6)


def synchronize_norms(network: nn.Module) -> dict[nn.Module, type]:
    """Turn BatchNorm layers into `SyncBatchNorm`, and return the class that each had.

    Unlike torch's conversion this keeps the layers, which averagers still hold after `fit`.
    """
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    classes: dict[nn.Module, type] = {
        layer: type(layer) for layer in network.modules() if isinstance(layer, plain)
    }
    for layer in classes:
        layer.__class__ = nn.SyncBatchNorm
        vars(layer)["process_group"] = None
    return classes


class GAN(Task):
    """Train a generator against a discriminator with the hinge loss.

    One batch from the loader makes one step, which is the unit of `max_steps`, EMA, checkpoints
    and logs. It is cut into `discriminator_steps * accumulate` parts, so that each update of the
    discriminator sees fresh images. One update of the generator follows.

    A batch is images with pixels in [-1, 1] and labels, or images alone. Those of `ImageData` may
    have any normalisation. The generator is averaged by `EMA` unless the Trainer has an averager.

    Args:
        generator: Called as `(noise, labels)`, with the attributes `noise_size` and `num_classes`.
        discriminator: Called as `(images, labels)`; returns a score for each image.
        generator_optimizer: By default Adam with a rate of 1e-4 and no momentum.
        discriminator_optimizer: By default the same with a rate of 4e-4.
        scheduler: Makes a learning-rate scheduler for each of the two.
        scheduler_interval: When the schedulers are stepped, as in `Classifier`.
        discriminator_steps: Updates of the discriminator for each of the generator.
        accumulate: Parts whose gradients make one update.
        augment: Differentiable augmentation of all that the discriminator sees, for small sets.
        extractor: The features for validation: `random_conv`, `inception` or a timm model's name.
        truncation: Limit of the noise in validation and prediction. Training is never truncated.
        compile: Compile the training step, as in `Classifier`.
        weights: One of our GAN's checkpoints, or an exported generator, to start from. It may have
            other classes.
    """

    monitor_mode = "min"
    class_counts: Tensor
    generator: Any
    #: The two losses answer each other, so neither falls.
    loss_falls = False
    #: The mean of several generators' images is a blur.
    ensemble_part = None
    refuses_prediction = "A GAN takes no images. Draw some with `lightning-tricks sample`."

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        generator_optimizer: OptimizerCallable | None = None,
        discriminator_optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Interval | None = None,
        discriminator_steps: int = 1,
        accumulate: int = 1,
        augment: Sequence[Augmentation] = (),
        extractor: str = RANDOM,
        truncation: float | None = None,
        compile: bool = False,
        weights: str | Path | None = None,
    ) -> None:
        super().__init__(compile)
        if min(discriminator_steps, accumulate) < 1:
            raise ValueError("discriminator_steps and accumulate must be positive")
        if isinstance(augment, str) or set(augment) - AUGMENTATIONS.keys():
            raise ValueError(f"augment must be a list from {list(AUGMENTATIONS)}, not {augment!r}")
        if not (hasattr(generator, "noise_size") and hasattr(generator, "num_classes")):
            raise ValueError("The generator needs the attributes noise_size and num_classes.")
        check_truncation(truncation)
        self.automatic_optimization = False
        self.generator = generator
        self.discriminator = discriminator
        for part in list(discriminator.modules()):
            if isinstance(part, BorrowedEmbedding):
                part.borrow(generator.get_submodule("embedding"))
        if weights is not None:
            rank_zero_info(start_gan_from(generator, discriminator, Path(weights).expanduser()))
        self.make_optimizers = (
            generator_optimizer or partial(ADAM, lr=1e-4),
            discriminator_optimizer or partial(ADAM, lr=4e-4),
        )
        self.make_scheduler, self.scheduler_interval = scheduler, scheduler_interval
        self.discriminator_steps, self.accumulate = discriminator_steps, accumulate
        self.augment, self.extractor, self.truncation = augment, extractor, truncation
        self.monitor = f"val/{metric_name('frechet', extractor)}"
        self.register_buffer("class_counts", torch.zeros(cast(int, generator.num_classes)).long())
        self._schedulers: list[dict[str, Any]] = []
        self._scores: dict[int, GeneratorScores] = {}
        self._standing: ExitStack | None = None
        self._collapsed: list[str] = []
        self._checked = False
        self._withholding = Withholding()
        self._plain_norms: dict[nn.Module, type] = {}

    @property
    def sampler(self) -> Sampler:
        return Sampler(self.generator, self.generator.noise_size, self.class_counts)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.generator(noise, labels)

    def sample(
        self, labels: Sequence[int] | Tensor, truncation: float | None = None, seed: int = 0
    ) -> Tensor:
        """Return an image for each label, in [-1, 1]. The i-th has the seed `seed + i`."""
        return self.sampler.sample(
            torch.as_tensor(labels), range(seed, seed + len(labels)), truncation
        )

    def default_callbacks(self) -> list[Callback]:
        average: list[Callback] = [] if averagers(self.trainer) else [EMA(part="generator")]
        return [*average, SampleGrid(), *super().default_callbacks()]

    def setup(self, stage: str) -> None:
        self._scores, self._checked = {}, False
        self._withholding.undo()
        on_gpus = self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cuda"
        if stage == "fit" and on_gpus:
            self._plain_norms |= synchronize_norms(self.generator)

    def on_train_start(self) -> None:
        """Say now what the first validation will withhold, since that may come after hours."""
        is_scored = self.trainer.enable_validation and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_scored and (count := validation_images(self.trainer)) is not None:
            self._withholding.apply(self.trainer, count, self.extractor)

    def teardown(self, stage: str) -> None:
        self._scores = {}
        self._withholding.undo()
        # SyncBatchNorm needs a GPU and all the ranks, and after `fit` the module has neither.
        while self._plain_norms:
            layer, plain = self._plain_norms.popitem()
            layer.__class__ = plain

    def configure_optimizers(self) -> Any:
        networks = self.generator, self.discriminator
        configs: list[Any] = [
            self.scheduled(
                make(decay_groups(network)), self.make_scheduler, self.scheduler_interval
            )
            for make, network in zip(self.make_optimizers, networks, strict=True)
        ]
        if self.make_scheduler is None:
            return configs
        self._schedulers = [config["lr_scheduler"] for config in configs]
        if isinstance(self._schedulers[0]["scheduler"], ReduceLROnPlateau):
            raise ValueError("A GAN has no loss that levels off. Choose another scheduler.")
        return [c["optimizer"] for c in configs], [c["scheduler"] for c in self._schedulers]

    def _step_schedulers(self, interval: Interval) -> None:
        for config in self._schedulers:
            if config["interval"] == interval:
                self.lr_scheduler_step(config["scheduler"], None)

    def unpack(self, batch: Batch | Tensor, data: Any = None) -> Batch:
        """Return a batch's images with pixels in [-1, 1], and its labels."""
        images, *rest = (batch,) if isinstance(batch, Tensor) else batch
        labels = rest[0] if rest else images.new_zeros(len(images), dtype=torch.long)
        if isinstance(data := data or self.datamodule, ImageData):
            images = data.format.to_pixels(images).mul_(2).sub_(1)
        if not self._checked:
            self._check(images, labels, labelled=bool(rest))
            self._checked = True
        return images, labels

    def _check(self, images: Tensor, labels: Tensor, labelled: bool) -> None:
        low, high = (float(end) for end in images.aminmax())
        if not -1.05 <= low <= high <= 1.05:
            raise ValueError(
                f"Pixels must be in [-1, 1], but they reach from {low:.3g} to {high:.3g}."
            )
        if low >= 0 and not isinstance(self.datamodule, ImageData):
            rank_zero_warn("No pixel of the first batch is negative. Are they in [-1, 1]?")
        classes = len(self.class_counts)
        if not (0 <= labels.min() <= labels.max() < classes and (labelled or classes == 1)):
            found = f"labels up to {labels.max()}" if labelled else "no labels"
            raise ValueError(f"The generator has {classes} class(es), but the data has {found}.")
        side, channels = (
            getattr(self.generator, name, None) for name in ("resolution", "channels")
        )
        if side and channels and images.shape[1:] != (channels, side, side):
            raise ValueError(
                f"The generator makes images of {(channels, side, side)}, but the real ones are "
                f"{tuple(images.shape[1:])}. Set the data's image_size and channels."
            )

    def training_step(self, batch: Batch | Tensor, batch_idx: int) -> None:
        images, labels = self.unpack(batch)
        count = self.discriminator_steps * self.accumulate
        if len(images) >= count:
            self._update(images, labels, count)
            self._step_schedulers("step")
        elif batch_idx == 0:
            raise ValueError(
                f"A batch of {len(images)} cannot be cut into discriminator_steps * accumulate = "
                f"{count} parts. Raise the batch size."
            )
        # A run that resumes from this batch's checkpoint never calls `on_train_epoch_end`.
        if self.trainer.is_last_batch:
            self._step_schedulers("epoch")

    def _update(self, images: Tensor, labels: Tensor, count: int) -> None:
        # The global generator may be seeded alike on all ranks, and their noise must differ.
        seed = int(torch.randint(2**31, ())) * self.trainer.world_size + self.global_rank
        rng = torch.Generator(self.device).manual_seed(seed)
        parts = list(zip(images.tensor_split(count), labels.tensor_split(count), strict=True))

        # Generated images get the labels of real ones, or a rare class would give them away.
        measured = []
        for step in range(self.discriminator_steps):
            with updating(self, 1, counted=False):
                for real, classes in parts[step :: self.discriminator_steps]:
                    with torch.no_grad():
                        both = torch.cat([real, self._generate(classes, rng)])
                    loss, means = self._discriminator_loss(
                        augment(both, self.augment, rng), classes
                    )
                    backward(self, loss / self.accumulate)
                    measured.append(torch.cat([loss[None], means]).detach())
        generator_loss = images.new_zeros((), dtype=torch.float32)
        with updating(self, 0, counted=True):
            for _, classes in parts[: self.accumulate]:
                fake = augment(self._generate(classes, rng), self.augment, rng)
                loss = self._generator_loss(fake, classes) / self.accumulate
                backward(self, loss)
                generator_loss += loss.detach()

        shown = torch.zeros_like(self.class_counts).index_add_(0, labels, torch.ones_like(labels))
        self.class_counts += self.trainer.strategy.reduce(shown, reduce_op="sum")
        names = "discriminator_loss", "real_score", "fake_score"
        values = dict(zip(names, torch.stack(measured).mean(0), strict=True))
        values["generator_loss"] = generator_loss
        self.log_epoch_means(
            {f"train/{name}": value for name, value in values.items()}, len(images)
        )
        self.log_progress({"d_loss": values[names[0]], "g_loss": generator_loss})

    def _generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        shape = len(labels), self.generator.noise_size
        dtype = cast(torch.dtype, self.dtype)
        return self(torch.randn(shape, generator=rng, device=self.device, dtype=dtype), labels)

    @step_part
    def _discriminator_loss(self, both: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Take real and then generated images. Return the loss, and each half's mean score."""
        scores = self.discriminator(both, labels.repeat(2)).float().view(2, -1)
        return discriminator_hinge_loss(scores[0], scores[1]), scores.detach().mean(1)

    @step_part
    def _generator_loss(self, fake: Tensor, labels: Tensor) -> Tensor:
        return generator_hinge_loss(self.discriminator(fake, labels).float())

    def on_validation_epoch_start(self) -> None:
        self._standing = ExitStack()
        with self.trainer.precision_plugin.forward_context():
            self._standing.enter_context(self.sampler.standing(self.truncation))

    def _end_standing(self) -> None:
        standing, self._standing = self._standing, None
        if standing:
            standing.close()

    on_test_epoch_start = on_predict_start = on_validation_epoch_start
    on_predict_end = _end_standing

    def new_collector(self, length: int | None, dataloader_idx: int) -> GeneratorScores:
        # It keeps the features of the real images from one pass to the next.
        if dataloader_idx not in self._scores:
            with preserved_rng(self.device):
                extractor = load_extractor(self.extractor).to(self.device)
            ranks = self.global_rank, self.trainer.world_size
            self._scores[dataloader_idx] = GeneratorScores(extractor, length, *ranks)
        return self._scores[dataloader_idx]

    def collect(self, collector: GeneratorScores, batch: Batch | Tensor) -> None:
        collector.update(*self.unpack(batch), self.sampler, self.truncation)

    def scores_of(self, collector: GeneratorScores, split: str, is_main: bool) -> dict[str, float]:
        self._end_standing()
        if self.trainer.sanity_checking or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            collector.real.clear()
            collector.fake.clear()
            return {}
        scores = collector.compute()
        if is_main:
            self._withholding.apply(self.trainer, scores.samples, self.extractor)
        self._warn_of_collapse(scores.collapsed)
        return {f"{split}/{name}": value for name, value in scores.named(self.extractor).items()}

    def predict_step(
        self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        """Return an image for each label of a batch, which may be labels alone."""
        labels = batch if isinstance(batch, Tensor) else batch[1]
        seeds = torch.randint(2**31, (len(labels),)) + self.global_rank
        noise = seeded_noise(seeds.tolist(), self.generator.noise_size, self.truncation)
        return self.sampler.generate(noise, labels)

    def exported(self, data: Any, truncation: float | None = None) -> Exported:
        return generator_export(self, data, truncation)

    def _warn_of_collapse(self, labels: list[int]) -> None:
        names = self.class_names(len(self.class_counts))
        collapsed = [names[label] for label in labels]
        if set(collapsed) - set(self._collapsed):
            more = f" and {len(collapsed) - 20} more" if len(collapsed) > 20 else ""
            rank_zero_warn(
                f"Collapse at step {self.global_step}: the samples of {', '.join(collapsed[:20])}"
                f"{more} vary less than a quarter as much as their real images. Early in a run "
                "that may pass; later, go back to the best checkpoint."
            )
        self._collapsed = collapsed
