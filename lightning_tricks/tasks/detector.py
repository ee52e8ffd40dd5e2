"""Object detection with a YOLO network."""

import random
import time
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.analysis import anchors
from lightning_tricks.analysis.average_precision import AveragePrecision
from lightning_tricks.answers.boxes import BoxAnswers
from lightning_tricks.answers.calibration import FOR_BOXES
from lightning_tricks.callbacks.monitors.learning_curves import REDRAW_SECONDS
from lightning_tricks.callbacks.progress import steps_in_time
from lightning_tricks.core.ranks import in_dataset_order
from lightning_tricks.core.transfers import filled
from lightning_tricks.data.detection.batches import BoxBatch, BoxBatches
from lightning_tricks.deploy.exported import Exported
from lightning_tricks.deploy.fine_tuning import start_from
from lightning_tricks.layers import BoxCoding
from lightning_tricks.layers.boxes import clip_boxes
from lightning_tricks.layers.detections import Boxes, Selection, on_original
from lightning_tricks.layers.yolo_head import Predictions
from lightning_tricks.losses import WeightedSum, YOLOLoss
from lightning_tricks.losses.truths import Truths
from lightning_tricks.networks import Darknet
from lightning_tricks.optim.groups import decay_groups, marked
from lightning_tricks.optim.pretrained_rates import pretrained_lr_factor
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.box_plots import plot_precision_recall
from lightning_tricks.reporting.page import Section
from lightning_tricks.reporting.panels import publish_boxes
from lightning_tricks.reporting.publish import is_publishing
from lightning_tricks.tasks.calibrated_task import CalibratedTask
from lightning_tricks.tasks.detection_evaluation import DetectionScores
from lightning_tricks.tasks.detection_report import detection_sections
from lightning_tricks.tasks.exports import detector_export
from lightning_tricks.tasks.prediction_writers import Freezing, PredictionWriter
from lightning_tricks.tasks.scored_images import ScoredImages
from lightning_tricks.tasks.step_parts import step_part
from lightning_tricks.tasks.task import Interval

# Darknet keeps a size for ten steps, and ends on the largest.
STEPS_PER_SCALE, FINAL_STEPS = 10, 200


class Detector(CalibratedTask):
    """Train a YOLO network on images in [0, 1] and lists of `boxes` and `labels`.

    Calling it returns each image's `boxes`, `scores` and `labels`, best first. Validation and test
    log COCO's `map`, `map_50`, `map_75` and those by size, and each class's AP under `val_ap/`.
    Each validation of a fit also finds the threshold with the best F1, for `predict` and export.

    Args:
        network: `YOLOv3`, or what `load_darknet` returns.
        optimizer: Makes an optimizer from parameter groups; by default AdamW.
        scheduler: Makes a learning-rate scheduler, such as `BurnIn`.
        scheduler_interval: When the scheduler is stepped, as in `Classifier`.
        weights: Darknet weights or one of our checkpoints to start from, with any class count.
        backbone_only: Accept Darknet weights that hold only the first layers.
        fit_anchors: Fit the anchors to the datamodule's `box_sizes()` before the first step.
        multi_scale: Smallest and largest long side between which training images are resized.
        box_coding: Turns logits into boxes; by default the network's.
        assigner: Pairs predictions with true boxes; by default `BestAnchor`.
        objectness_loss: By default `BinaryObjectness`.
        box_loss: A loss on decoded boxes, in place of Darknet's on their logits.
        loss_sum: Adds up the `box`, `objectness` and `class` terms; by default with weights of 1.
        score_threshold: Lowest score that is kept. The default suits AP.
        nms_threshold: IoU above which the weaker of two boxes of a class is suppressed.
        max_detections: Most boxes for an image.
        box_voting: IoU from which suppressed boxes are averaged into the one that stays.
        compile: Compile the training step, as in `Classifier`.
        backbone_lr_factor: A timm backbone's learning rate as a multiple of the optimizer's. `auto`
            suits pretrained weights, by their family and size.
    """

    monitor = "val/map"
    monitor_mode = "max"
    #: An ensemble averages the logits of each cell and anchor, before boxes are chosen.
    ensemble_part = "network"
    default_calibration = FOR_BOXES

    def __init__(
        self,
        network: Darknet,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Interval | None = None,
        weights: str | Path | None = None,
        backbone_only: bool = False,
        fit_anchors: bool = False,
        multi_scale: tuple[int, int] | None = None,
        box_coding: BoxCoding | None = None,
        assigner: nn.Module | None = None,
        objectness_loss: nn.Module | None = None,
        box_loss: nn.Module | None = None,
        loss_sum: WeightedSum | None = None,
        score_threshold: float = 0.005,
        nms_threshold: float = 0.45,
        max_detections: int = 300,
        box_voting: float | None = None,
        compile: bool = False,
        backbone_lr_factor: float | Literal["auto"] = 1.0,
    ) -> None:
        super().__init__(compile)
        if backbone_lr_factor != "auto" and backbone_lr_factor < 0:
            raise ValueError(f"backbone_lr_factor cannot be negative, as {backbone_lr_factor} is")
        self.backbone_lr_factor = backbone_lr_factor
        if not (0 <= score_threshold < 1 and 0 < nms_threshold <= 1 and max_detections > 0):
            raise ValueError(
                "score_threshold and nms_threshold must be from 0 to 1 and max_detections positive"
            )
        if multi_scale and not network.stride <= multi_scale[0] <= multi_scale[1]:
            raise ValueError(f"multi_scale must be two rising sides in pixels, not {multi_scale}")
        self.network, self.fit_anchors, self.multi_scale = network, fit_anchors, multi_scale
        self.make_optimizer, self.make_scheduler = optimizer or torch.optim.AdamW, scheduler
        self.scheduler_interval = scheduler_interval
        self.loss = YOLOLoss(box_coding or network.box_coding, assigner, objectness_loss, box_loss)
        self.loss_sum = loss_sum or WeightedSum()
        self.selection = Selection(score_threshold, nms_threshold, max_detections, box_voting)
        if weights is not None:
            rank_zero_info(start_from(network, Path(weights).expanduser(), backbone_only))
        self._latest: tuple[DetectionScores, AveragePrecision] | None = None
        self._drawn_at = time.monotonic()
        self._checks_on_host = False

    def predictions(self, images: Tensor) -> Predictions:
        return Predictions.of(self.network(images), self.network.heads, images.shape[2:])

    def forward(self, images: Tensor) -> list[Boxes]:
        candidates = self.selection.candidates(self.predictions(images), self.loss.box_coding)
        return list(map(self.selection.suppress, candidates))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.scheduled(self.build_optimizer(), self.make_scheduler, self.scheduler_interval)

    def build_optimizer(self) -> Optimizer:
        backbone = getattr(self.network, "backbone", None)
        factor = self.backbone_lr_factor
        if backbone is None or factor == 1:
            return self.make_optimizer(decay_groups(self))
        optimizer = self.make_optimizer(marked(decay_groups(self), backbone, "backbone"))
        if factor == "auto":
            factor = pretrained_lr_factor(backbone, backbone.parameters(), optimizer)
            # A resumed run is about to get its weights and its rates from the checkpoint.
            if not (self._trainer and self.trainer.ckpt_path):
                rank_zero_info(f"The backbone learns at {factor:g} of the rate, for its weights.")
        for group in optimizer.param_groups:
            if group["backbone"]:
                group["lr"] = group["lr"] * factor
        return optimizer

    def setup(self, stage: str) -> None:
        self._checks_on_host = False
        names = getattr(self.datamodule, "class_names", None)
        if names and len(names) > self.network.num_classes:
            raise ValueError(
                f"The data has {len(names)} classes, but the network {self.network.num_classes}. "
                "Set its num_classes."
            )

    def on_train_start(self) -> None:
        if self.global_step > 0:
            return
        if not hasattr(self.datamodule, "box_sizes"):
            if self.fit_anchors:
                raise ValueError("fit_anchors needs a datamodule with box_sizes(): DetectionData.")
            return
        if len(sizes := self.datamodule.box_sizes()):
            rank_zero_info("Anchors: " + self._anchor_quality(sizes))
            if self.fit_anchors:
                anchors.fit_anchors(self.network.heads, sizes)
                rank_zero_info("Fitted anchors: " + self._anchor_quality(sizes))

    def _anchor_quality(self, sizes: Tensor) -> str:
        recall, overlap = anchors.anchor_quality(self.network.heads, sizes)
        return f"best possible recall {recall:.3f}, mean IoU of a box with its best {overlap:.2f}."

    def _rescaled(self, images: Tensor, truths: Truths) -> tuple[Tensor, Truths]:
        """Resize a batch to this step's size, which is the same on all ranks and after a resume."""
        assert self.multi_scale
        stride, old = self.network.stride, images.shape[2:]
        sides = range(self.multi_scale[0], self.multi_scale[1] + 1, stride)
        side = random.Random(self.global_step // STEPS_PER_SCALE).choice(sides)
        planned = self.trainer.max_steps if self.trainer.max_steps > 0 else None
        steps = steps_in_time(self.trainer, self.global_step, planned)
        if steps > 10 * FINAL_STEPS and self.global_step >= steps - FINAL_STEPS:
            side = sides[-1]
        new = [max(1, round(length * side / max(old) / stride)) * stride for length in old]
        scale = filled([new[1] / old[1], new[0] / old[0]] * 2, torch.float32, images.device)
        moved = truths._replace(boxes=truths.boxes * scale)
        return F.interpolate(images, new, mode="bilinear"), moved

    @property
    def _labels_fit(self) -> bool:
        """Whether they come from `DetectionData`, whose classes `setup` has counted."""
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        return isinstance(dataset, BoxBatches) and self.datamodule is not None

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # On the device, the check would make the host wait. A datamodule may replace this hook.
        trains_on_device = self._trainer and self.trainer.training and self.device.type != "cpu"
        if trains_on_device:
            if not self._labels_fit:
                Truths.of(batch[1]).check(self.network.num_classes)
            self._checks_on_host = True
        return batch

    @step_part
    def losses(self, images: Tensor, truths: Truths) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and its terms."""
        terms = self.loss(self.predictions(images), truths)
        return self.loss_sum(terms), terms

    def training_step(self, batch: BoxBatch, batch_idx: int) -> Tensor:
        images, targets = batch
        truths = Truths.of(targets)
        if not self._checks_on_host:
            truths.check(self.network.num_classes)
        if self.multi_scale:
            images, truths = self._rescaled(images, truths)
        loss, terms = self.losses(images, truths)
        values = {f"train/{name}_loss": term for name, term in terms.items()}
        self.log_epoch_means(values | {"train/loss": loss}, len(images))
        self.log_step(loss)
        return loss

    def _within_frames(self, detections: list[Boxes], batch: BoxBatch) -> list[Boxes]:
        images, targets = batch
        whole = filled([0, 0, images.shape[3], images.shape[2]], torch.float32, images.device)
        return [
            found | {"boxes": clip_boxes(found["boxes"], target.get("frame", whole).float())}
            for found, target in zip(detections, targets, strict=True)
        ]

    def new_collector(self, length: int | None, dataloader_idx: int) -> DetectionScores:
        return DetectionScores(length, self.trainer.world_size)

    def collect(self, collector: DetectionScores, batch: BoxBatch) -> None:
        images, targets = batch
        collector.update(images, self._within_frames(self(images), batch), targets)

    def scores_of(self, collector: DetectionScores, split: str, is_main: bool) -> dict[str, float]:
        names = self.class_names(self.network.num_classes)
        result = collector.compute()
        scores = {f"{split}/{name}": value for name, value in result.scores.items()}
        for label, value in result.by_class.items():
            scores[f"{split}_ap/{names[label] if label < len(names) else label}"] = value
        if is_main and not self.trainer.sanity_checking:
            self._latest = collector, result
        is_fitted_on = is_main and self.is_calibrating
        if is_fitted_on and (calibration := collector.calibration(self.selection.min_score)):
            self.keep_calibration(calibration)
        return scores

    def report_sections(self, collector: DetectionScores, split: str) -> list[Section]:
        assert self._latest
        pairs = in_dataset_order(collector.pairs[: collector.length], collector.ranks)
        images = ScoredImages.of(self.trainer, split, len(pairs))
        by_class = self._latest[1].by_class
        names = self.class_names(max([self.network.num_classes, *(c + 1 for c in by_class)]))
        calibration = self.scored_calibration()
        return detection_sections(pairs, by_class, names, images, calibration, split == "val")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[Boxes]:
        """Return detections, in the original pixels where the batch knows them."""
        images, *rest = (batch,) if isinstance(batch, Tensor) else batch
        targets = rest[0] if rest else [{}] * len(images)
        detections = self._within_frames(self(images), (images, targets))
        return [
            on_original(found, target) if "original" in target else found
            for found, target in zip(detections, targets, strict=True)
        ]

    def prediction_callbacks(
        self, data: Any, files: list[str], output: Path | None, pictures: Path | None
    ) -> list[Callback]:
        return [Freezing(), PredictionWriter(BoxAnswers(files, output, data, pictures))]

    def restored_arguments(self, training: bool) -> list[str]:
        own = ["fit_anchors", "backbone_only"]
        if training:
            own.append("backbone_lr_factor")
        return [*super().restored_arguments(training), *own]

    def exported(self, data: Any, suppress: float | Literal[True] | None = None) -> Exported:
        return detector_export(self, data, suppress)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.trainer.state.fn != "fit":
            self._draw("")
        elif self._latest and time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            self._draw_detections("", self._latest[0])

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._draw("test_")

    def on_train_end(self) -> None:
        self._draw("")

    def _draw_detections(self, prefix: str, collected: DetectionScores) -> None:
        if self.trainer.is_global_zero:
            names, key = self.class_names(self.network.num_classes), f"{prefix}detections"
            publish_figure(self.trainer, key, collected.figure(names))
            publish_boxes(self.trainer, key, collected.images, collected.pairs, names)

    def _draw(self, prefix: str) -> None:
        latest, self._latest = self._latest, None
        if latest and self.trainer.is_global_zero and is_publishing():
            self._draw_detections(prefix, latest[0])
            names = self.class_names(max([0, *latest[1].curves]) + 1)
            if curves := {names[label]: curve for label, curve in latest[1].curves.items()}:
                figure = plot_precision_recall(curves)
                publish_figure(self.trainer, f"{prefix}precision_recall", figure)
