"""Image classification with any network."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.analysis.mistakes import Answers, is_at_chance
from lightning_tricks.answers.calibration import FOR_ONE_LABEL
from lightning_tricks.answers.classes import class_answers
from lightning_tricks.callbacks.replay import training_batches
from lightning_tricks.core.ranks import EvaluatedRows
from lightning_tricks.data import batch_augmentation
from lightning_tricks.data.batches import Batch
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.fine_tuning import start_classifier_from
from lightning_tricks.layers import MeanImage, PatchWhitening
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.page import Section
from lightning_tricks.reporting.plots import plot_confusion_matrix
from lightning_tricks.reporting.publish import is_publishing
from lightning_tricks.tasks.calibrated_task import CalibratedTask
from lightning_tricks.tasks.classification_evaluation import ClassificationScores, require_one_label
from lightning_tricks.tasks.classification_report import calibration_section, single_label_sections
from lightning_tricks.tasks.exports import classifier_export
from lightning_tricks.tasks.kept_logits import KeptLogits
from lightning_tricks.tasks.prediction_writers import Freezing, PredictionWriter
from lightning_tricks.tasks.scored_images import ScoredImages
from lightning_tricks.tasks.step_parts import step_part
from lightning_tricks.tasks.task import KNOWN_NETWORKS, Interval

PREPROCESSING_IMAGES, MAX_KEPT_VALUES = 4096, 2**25
FEW_IMAGES = 20


def suits_channels_last(network: nn.Module) -> bool:
    # On AVX2, oneDNN's backward pass writes past its buffer for these in channels-last layout.
    has_narrow_shortcut = any(
        1 < layer.in_channels < 8 and layer.kernel_size == (1, 1) and max(layer.stride) > 1
        for layer in network.modules()
        if isinstance(layer, nn.Conv2d)
    )
    return type(network).__module__.startswith(KNOWN_NETWORKS) and not has_narrow_shortcut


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


def _warn_if_at_chance(confusion: Tensor) -> None:
    if not is_at_chance(confusion):
        return
    total = int(confusion.sum())
    right = f"{int(confusion.trace()):,} of {total:,} validation images are right"
    if total < FEW_IMAGES:
        rank_zero_warn(
            f"The run may have ended at chance: {right}, and so few cannot tell it from guessing. "
            "Add images, or raise the data's val_fraction."
        )
    else:
        rank_zero_warn(
            f"The run ended at chance: {right}, which guessing could do. Try a lower learning "
            "rate, above all for pretrained weights, or a longer run, and check the labels."
        )


class Classifier(CalibratedTask):
    """Train a network that maps images to logits, by cross-entropy.

    Validation and test log `loss` (negative log-likelihood), `accuracy`, `top5_accuracy` and `ece`,
    under `val/` and `test/`. Each validation of a fit also fits a temperature. `test/loss` and
    `test/ece` are at that temperature, beside `test/uncalibrated_loss` and `test/uncalibrated_ece`.
    `forward` and `predict_step` return the plain logits.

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
            library, timm and torchvision, unless a strided 1x1 convolution has under 8 inputs.
        compile: Run the training step through `torch.compile`. It pays in long runs on a GPU.
    """

    monitor = "val/accuracy"
    monitor_mode = "max"
    #: Only evaluation reads these, so `ablate` scores them within the base's run.
    evaluation_arguments = "flip_average", "shift_average"
    #: Whether an image may have any number of labels.
    multi_label = False
    default_calibration = FOR_ONE_LABEL
    #: Each image's loss in the last training step, for `HardSamples`.
    sample_losses: Tensor | None = None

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
        compile: bool = False,
    ) -> None:
        super().__init__(compile)
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be in [0, 1), not {label_smoothing}")
        if min(mixup, cutmix) < 0:
            raise ValueError(f"mixup and cutmix cannot be negative, but are {mixup} and {cutmix}")
        if weights is not None:
            rank_zero_info(start_classifier_from(network, Path(weights).expanduser()))
        if channels_last is None:
            channels_last = suits_channels_last(network)
        self.network, self.channels_last = network, channels_last
        if channels_last:
            for weight in filter(lambda parameter: parameter.ndim == 4, network.parameters()):
                weight.data = weight.data.to(memory_format=torch.channels_last)
        self.make_optimizer, self.make_scheduler = optimizer or torch.optim.AdamW, scheduler
        self.scheduler_interval, self.flip_average = scheduler_interval, flip_average
        self.shift_average, self.preprocess = shift_average, preprocess
        self.label_smoothing, self.class_weights = label_smoothing, class_weights
        self.mixup = mixup
        self.cutmix = cutmix
        mixers = ((batch_augmentation.mixup, mixup), (batch_augmentation.cutmix, cutmix))
        self._mixers = [partial(mix, alpha=alpha) for mix, alpha in mixers if alpha > 0]
        self._loss_weights: Tensor | None = None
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

    def logits_of(self, images: Tensor) -> Tensor:
        """Return the logits of unmixed images, for `LinearProbeFineTuning`."""
        return self(images)

    @property
    def network_suffices(self) -> bool:
        """Whether a plain `Classifier` would answer alike with this network."""
        return type(self).forward is Classifier.forward

    def refuse_options(self, *names: str) -> None:
        """Raise if any of the arguments is set that a subclass would ignore."""
        if given := [name for name in names if getattr(self, name)]:
            raise ValueError(f"{type(self).__name__} cannot be combined with {given[0]}.")

    def _helpers(self) -> nn.Module:
        return nn.ModuleList(child for child in self.children() if child is not self.network)

    def build_optimizer(self) -> Optimizer:
        return self.make_optimizer(decay_groups(self.network) + decay_groups(self._helpers()))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.scheduled(self.build_optimizer(), self.make_scheduler, self.scheduler_interval)

    def _fit_to_images(
        self, layer: MeanImage | PatchWhitening, before: Callable[[Tensor], Tensor]
    ) -> None:
        with training_batches(self.trainer, self) as batches:
            layer.fit(before(first_images((batch[0] for batch in batches), PREPROCESSING_IMAGES)))
        for buffer in layer.buffers():
            buffer.copy_(self.trainer.strategy.broadcast(buffer.cpu()))

    def on_train_start(self) -> None:
        if self.preprocess and self.global_step == 0:
            self._fit_to_images(self.preprocess, before=nn.Identity())
        for layer in self.network.modules():
            # The weights after it were trained on its filters, if it has any.
            if isinstance(layer, PatchWhitening) and not layer.is_fitted:
                self._fit_to_images(layer, before=self.prepared)
        weights = self.class_weights
        if isinstance(weights, str):
            if weights != "balanced" or not hasattr(self.datamodule, "class_counts"):
                raise ValueError(
                    "class_weights must be a list of numbers, or 'balanced' together with a "
                    "datamodule that has class_counts, such as ImageData."
                )
            weights = self.balancing_weights(self.datamodule.class_counts)
        if weights is not None:
            self._loss_weights = torch.as_tensor(weights, dtype=torch.float32, device=self.device)

    def balancing_weights(self, counts: Sequence[int]) -> list[float]:
        return [1 / max(1, count) for count in counts]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        share = 1.0
        if self._mixers:
            images, share = self._mixers[int(torch.randint(len(self._mixers), ()))](images)
        logits = self(images).float()
        loss, accuracy = self.score_targets(logits, labels)
        self.sample_losses = self.loss_of_each(logits.detach(), labels)
        if share < 1:
            other_loss, other_accuracy = self.score_targets(logits, labels.roll(1, 0))
            others = self.loss_of_each(logits.detach(), labels.roll(1, 0))
            self.sample_losses = others.lerp(self.sample_losses, share)
            loss, accuracy = other_loss.lerp(loss, share), other_accuracy.lerp(accuracy, share)
        self.log_epoch_means({"train/loss": loss, "train/accuracy": accuracy}, len(labels))
        self.log_step(loss)
        return loss

    def loss_of_each(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def loss_weights(self, logits: Tensor) -> Tensor | None:
        weights = self._loss_weights
        if weights is not None and len(weights) != logits.shape[1]:
            raise ValueError(
                f"There are {len(weights)} class_weights for {logits.shape[1]} classes."
            )
        return weights

    @step_part
    def score_targets(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        require_one_label(labels)
        weights = self.loss_weights(logits)
        loss = F.cross_entropy(logits, labels, weights, label_smoothing=self.label_smoothing)
        return loss, (logits.argmax(1) == labels).float().mean()

    def evaluate(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits, and any further values for each sample whose means are logged."""
        return self(images), {}

    def new_collector(self, length: int | None, dataloader_idx: int) -> Any:
        answers = EvaluatedRows(length, self.trainer.world_size) if self.writes_report else None
        is_fitted_on = self.is_calibrating and dataloader_idx == 0
        kept = KeptLogits(self.trainer.world_size) if is_fitted_on else None
        return ClassificationScores(length, answers, kept, self.scored_calibration())

    def collect(self, collector: ClassificationScores, batch: Batch) -> None:
        images, labels = batch
        logits, extras = self.evaluate(images)
        collector.update(logits, labels, extras)

    def scores_of(self, collector: Any, split: str, is_main: bool) -> dict[str, Any]:
        if is_main and collector.confusion is not None and not self.trainer.sanity_checking:
            self._confusion = collector.confusion.compute()
        if collector.kept and (calibration := collector.kept.calibration()):
            self.keep_calibration(calibration)
        scores = collector.compute()
        if split == "test" and collector.calibrated:
            for name, (before, after) in collector.before_and_after().items():
                scores[name] = after
                scores[f"uncalibrated_{name}"] = before
        return {f"{split}/{name}": value for name, value in scores.items()}

    def report_sections(self, collector: Any, split: str) -> list[Section]:
        answers = Answers(*collector.answers.columns())
        images = ScoredImages.of(self.trainer, split, len(answers.labels))
        return [
            calibration_section(collector.calibration, collector.before_and_after(), split),
            *single_label_sections(answers, self.class_names(collector.classes), images),
        ]

    def predict_step(
        self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.trainer.state.fn == "validate":
            self._draw_confusion("confusion_matrix")

    def on_train_end(self) -> None:
        if self._confusion is not None and is_publishing():
            _warn_if_at_chance(self._confusion.cpu())
        self._draw_confusion("confusion_matrix")

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._draw_confusion("test_confusion_matrix")

    def _draw_confusion(self, name: str) -> None:
        counts, self._confusion = self._confusion, None
        if counts is not None and self.trainer.is_global_zero and is_publishing():
            figure = plot_confusion_matrix(counts.cpu().numpy(), self.class_names(len(counts)))
            publish_figure(self.trainer, name, figure)

    def log_probabilities(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each class for each image, and the true labels."""
        images, labels = batch
        return self(images).float().log_softmax(1), labels

    def expected_initial_loss(self, data: Any) -> float | None:
        """Return the training loss of even guesses."""
        names = getattr(data, "class_names", None)
        return math.log(len(names)) if names else None

    def prediction_callbacks(
        self, data: Any, files: list[str], output: Path | None, pictures: Path | None
    ) -> list[Callback]:
        answers = class_answers(self.multi_label, data, files, output, pictures)
        return [Freezing(), PredictionWriter(answers)]

    def exported(self, data: Any) -> Exported:
        return classifier_export(self, data)
