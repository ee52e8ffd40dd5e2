"""Image classification with any network."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.data import batch_augmentation
from lightning_tricks.data.batches import Batch
from lightning_tricks.deploy.fine_tuning import start_classifier_from
from lightning_tricks.layers import MeanImage
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.plots import plot_confusion_matrix
from lightning_tricks.storage.specs import describe_arguments
from lightning_tricks.tasks.evaluation import ClassificationScores
from lightning_tricks.tasks.task import Interval, Task

# Other networks may call `view` on a feature map, which fails in channels-last layout.
KNOWN_NETWORKS = ("lightning_tricks.", "timm.", "torchvision.")
PREPROCESSING_IMAGES, MAX_KEPT_VALUES = 4096, 2**25


def kept_count(images: Tensor, count: int) -> int:
    """Return so many or, if these images are large, fewer."""
    return max(1, min(count, MAX_KEPT_VALUES // images[0].numel()))


def first_images(batches: Iterable[Tensor], count: int) -> Tensor:
    kept: list[Tensor] = []
    for images in batches:
        kept.append(images)
        if sum(map(len, kept)) >= kept_count(images, count):
            break
    return torch.cat(kept)


class Classifier(Task):
    """Train a network that maps images to logits, by cross-entropy.

    Validation and test log `loss` (plain negative log-likelihood), `accuracy`, `top5_accuracy`
    and `ece`, under `val/` and `test/`.

    Args:
        network: Any module that returns logits.
        optimizer: Makes an optimizer from parameter groups; by default AdamW. Gains and biases
            get no decay.
        scheduler: Makes a learning-rate scheduler from the optimizer.
        scheduler_interval: When the scheduler is stepped. By default `WarmupDecay`, `OneCycleLR`
            and `CyclicLR` step with each batch and all others with each epoch.
        label_smoothing: Share of each target that is spread evenly over the classes.
        mixup: α of MixUp; 0 turns it off.
        cutmix: α of CutMix; 0 turns it off. With both on, each batch gets one of the two.
        class_weights: Weight of each class in the training loss, or `balanced` for the inverse
            of its frequency in the datamodule's `class_counts`.
        flip_average: In evaluation mode, average the logits of each image and its mirror image.
        shift_average: Likewise with four copies that are moved diagonally by so many pixels.
        preprocess: `MeanImage` or `Whitening`, fitted to training images before the first step.
        weights: A checkpoint or safetensors file to start from, with any class count.
        channels_last: Use the faster memory layout. By default it is on for the networks of this
            library, timm and torchvision.
    """

    monitor = "val/accuracy"
    monitor_mode = "max"

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Interval | None = None,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        class_weights: Sequence[float] | Literal["balanced"] | None = None,
        flip_average: bool = False,
        shift_average: int = 0,
        preprocess: MeanImage | None = None,
        weights: str | Path | None = None,
        channels_last: bool | None = None,
    ) -> None:
        arguments = describe_arguments(Classifier, locals())
        super().__init__()
        # A checkpoint holds what became of those weights, and must load without their file.
        self.record_arguments(arguments | {"weights": None})
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be in [0, 1), not {label_smoothing}")
        if min(mixup, cutmix) < 0:
            raise ValueError(f"mixup and cutmix cannot be negative, but are {mixup} and {cutmix}")
        if weights is not None:
            rank_zero_info(start_classifier_from(network, Path(weights).expanduser()))
        if channels_last is None:
            channels_last = type(network).__module__.startswith(KNOWN_NETWORKS)
        self.network, self.channels_last = network, channels_last
        if channels_last:
            for weight in filter(lambda parameter: parameter.ndim == 4, network.parameters()):
                weight.data = weight.data.to(memory_format=torch.channels_last)
        self.make_optimizer, self.make_scheduler = optimizer or torch.optim.AdamW, scheduler
        self.scheduler_interval, self.flip_average = scheduler_interval, flip_average
        self.shift_average, self.preprocess = shift_average, preprocess
        self.label_smoothing, self.class_weights = label_smoothing, class_weights
        mixers = ((batch_augmentation.mixup, mixup), (batch_augmentation.cutmix, cutmix))
        self._mixers = [partial(mix, alpha=alpha) for mix, alpha in mixers if alpha > 0]
        self._loss_weights: Tensor | None = None
        self._scores: dict[int, ClassificationScores] = {}
        self._confusion: Tensor | None = None

    def prepared(self, images: Tensor) -> Tensor:
        """Return images as the network takes them."""
        images = self.preprocess(images) if self.preprocess else images
        channels_last = self.channels_last and images.ndim == 4
        return images.to(memory_format=torch.channels_last) if channels_last else images

    def forward(self, images: Tensor) -> Tensor:
        views = [images]
        if (reach := self.shift_average) and not self.training:
            padded, (height, width) = F.pad(images, [reach] * 4, "replicate"), images.shape[2:]
            corners = product((0, 2 * reach), repeat=2)
            views += [padded[..., y : y + height, x : x + width] for y, x in corners]
        if self.flip_average and not self.training:
            views += [view.flip(-1) for view in views]
        outputs = [self.network(self.prepared(view)) for view in views]
        return torch.stack(outputs).float().mean(0) if len(outputs) > 1 else outputs[0]

    def refuse_options(self, *names: str) -> None:
        """Raise if any of the arguments is set that a subclass would ignore."""
        if given := [name for name in names if self.hparams.get(name)]:
            raise ValueError(f"{type(self).__name__} cannot be combined with {given[0]}.")

    def _helpers(self) -> nn.Module:
        return nn.ModuleList(child for child in self.children() if child is not self.network)

    def build_optimizer(self) -> Optimizer:
        return self.make_optimizer(decay_groups(self.network) + decay_groups(self._helpers()))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.scheduled(self.build_optimizer(), self.make_scheduler, self.scheduler_interval)

    def _fit_preprocessing(self, preprocess: MeanImage) -> None:
        with preserved_rng(self.device):
            loader: Any = (
                self.datamodule.train_dataloader()
                if self.datamodule
                else self.trainer.train_dataloader
            )
            images = first_images((batch[0] for batch in loader), PREPROCESSING_IMAGES)
            preprocess.fit(images.to(self.device))
        for buffer in preprocess.buffers():
            buffer.copy_(self.trainer.strategy.broadcast(buffer.cpu()))

    def on_train_start(self) -> None:
        if self.preprocess and self.global_step == 0:
            self._fit_preprocessing(self.preprocess)
        weights = self.class_weights
        if isinstance(weights, str):
            if weights != "balanced" or not hasattr(self.datamodule, "class_counts"):
                raise ValueError(
                    "class_weights must be a list of numbers, or 'balanced' together with a "
                    "datamodule that has class_counts, such as ImageData."
                )
            weights = [1 / max(1, count) for count in self.datamodule.class_counts]
        if weights is not None:
            self._loss_weights = torch.as_tensor(weights, dtype=torch.float32, device=self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        share = 1.0
        if self._mixers:
            images, share = self._mixers[int(torch.randint(len(self._mixers), ()))](images)
        logits = self(images).float()
        loss, accuracy = self.score_targets(logits, labels)
        if share < 1:
            other_loss, other_accuracy = self.score_targets(logits, labels.roll(1))
            loss, accuracy = other_loss.lerp(loss, share), other_accuracy.lerp(accuracy, share)
        self.log_epoch_means({"train/loss": loss, "train/accuracy": accuracy}, len(labels))
        self.log_step(loss)
        return loss

    def score_targets(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        weights = self._loss_weights
        if weights is not None and len(weights) != logits.shape[1]:
            raise ValueError(
                f"There are {len(weights)} class_weights for {logits.shape[1]} classes."
            )
        loss = F.cross_entropy(logits, labels, weights, label_smoothing=self.label_smoothing)
        return loss, (logits.argmax(1) == labels).float().mean()

    def evaluate(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits, and any further values for each sample whose means are logged."""
        return self(images), {}

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = batch
        logits, extras = self.evaluate(images)
        if batch_idx == 0 or dataloader_idx not in self._scores:
            self._scores[dataloader_idx] = ClassificationScores(
                logits, self.unpadded_length(dataloader_idx)
            )
        self._scores[dataloader_idx].update(logits, labels, extras)

    test_step = validation_step

    def predict_step(
        self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def on_validation_epoch_end(self) -> None:
        self.log_scores("val")
        if self.trainer.state.fn == "validate":
            self._draw_confusion("confusion_matrix")

    def on_train_end(self) -> None:
        self._draw_confusion("confusion_matrix")

    def on_test_epoch_end(self) -> None:
        self.log_scores("test")
        self._draw_confusion("test_confusion_matrix")

    def log_scores(self, split: str) -> None:
        for index, scores in self._scores.items():
            for name, value in scores.compute().items():
                key = f"{split}/{name}" + (f"/dataloader_idx_{index}" if index else "")
                self.log_agreed(key, value, prog_bar=name == "accuracy")
            if index == 0 and scores.confusion is not None and not self.trainer.sanity_checking:
                self._confusion = scores.confusion.compute()
        self._scores.clear()

    def _draw_confusion(self, name: str) -> None:
        counts, self._confusion = self._confusion, None
        if counts is not None and self.trainer.is_global_zero:
            figure = plot_confusion_matrix(counts.cpu().numpy(), self.class_names(len(counts)))
            publish_figure(self.trainer, name, figure)
