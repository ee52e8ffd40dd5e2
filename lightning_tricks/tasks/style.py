"""Separating an image's class from its style."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tricks.analysis.probing import linear_accuracy
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.core.ranks import EvaluatedRows
from lightning_tricks.data import ImageData
from lightning_tricks.data.batches import Batch
from lightning_tricks.losses import cross_covariance_penalty
from lightning_tricks.networks import StyleAutoencoder
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.image_plots import plot_image_rows
from lightning_tricks.reporting.page import Section
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.step_parts import step_part

SHOWN_STYLES, SHOWN_CLASSES = 8, 10


class StyleSeparation(Classifier):
    """Train an autoencoder whose style code is uncorrelated with the class (arXiv 1412.6583).

    Beside the metrics of `Classifier`, whose other arguments it takes, it logs `reconstruction`
    and `style_accuracy`: how well a linear classifier, fitted on half of the evaluated images,
    reads the class of the others off their style. `style_swap` shows each style in each class.

    Args:
        network: The autoencoder.
        xcov_weight: Weight of the cross-covariance penalty.
        reconstruction_weight: Weight of the mean squared error.
    """

    network: StyleAutoencoder
    #: Its members would not share a style code.
    ensemble_part = None

    def __init__(
        self,
        network: StyleAutoencoder,
        xcov_weight: float = 10.0,
        reconstruction_weight: float = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.refuse_options("mixup", "cutmix", "flip_average", "shift_average", "preprocess")
        self.xcov_weight, self.reconstruction_weight = xcov_weight, reconstruction_weight
        self._shown: list[Tensor] = []

    @step_part
    def _losses(self, images: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, style = self.network.encode(images)
        loss, accuracy = self.score_targets(logits, labels)
        # The decoder gets the true class, so that the predicted one cannot carry style.
        decoded = self.network.decode(F.one_hot(labels, logits.shape[1]).to(style), style)
        penalty = cross_covariance_penalty(logits.softmax(1), style)
        error = F.mse_loss(decoded, images)
        values = {"loss": loss, "accuracy": accuracy, "xcov": penalty, "reconstruction": error}
        return loss + self.xcov_weight * penalty + self.reconstruction_weight * error, values

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        total, values = self._losses(images, labels)
        self.log_epoch_means({f"train/{name}": x for name, x in values.items()}, len(labels))
        return total

    def evaluate(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, self._style = self.network.encode(images)
        errors = (self.network.decode(logits.softmax(1), self._style) - images).square()
        return logits, {"reconstruction": errors.flatten(1).mean(1)}

    def new_collector(self, length: int | None, dataloader_idx: int) -> Any:
        if dataloader_idx == 0:
            self._shown = []
        styles = EvaluatedRows(length, self.trainer.world_size)
        return super().new_collector(length, dataloader_idx), styles

    def collect(self, collector: Any, batch: Batch) -> None:
        scores, styles = collector
        images, labels = batch
        super().collect(scores, batch)
        styles.add(self._style, labels)
        # A split may be sorted by class, so take images from all of its batches.
        self._shown.append(images[:: len(images) // 2 + 1].clone())

    def scores_of(self, collector: Any, split: str, is_main: bool) -> dict[str, Any]:
        scores, rows = collector
        styles, labels = rows.columns()
        accuracy = linear_accuracy((styles[::2], labels[::2]), (styles[1::2], labels[1::2]))
        return super().scores_of(scores, split, is_main) | {f"{split}/style_accuracy": accuracy}

    def report_sections(self, collector: Any, split: str) -> list[Section]:
        return super().report_sections(collector[0], split)

    @torch.no_grad()
    def on_train_end(self) -> None:
        super().on_train_end()
        if not self._shown:
            return
        candidates = torch.cat(self._shown).to(self.device)
        images = candidates[:: math.ceil(len(candidates) / SHOWN_STYLES)]
        logits, styles = self.network.encode(images)
        classes = torch.eye(logits.shape[1], device=self.device)[:SHOWN_CLASSES]
        swapped = [self.network.decode(one.expand(len(styles), -1), styles) for one in classes]
        grid = torch.stack([images, *swapped], 1).float().cpu()
        if isinstance(self.datamodule, ImageData):
            grid = self.datamodule.format.to_pixels(grid)
        pixels = to_bytes(grid).numpy()
        figure = plot_image_rows(
            pixels, [], ["source", *(n[:6] for n in self.class_names(len(classes)))]
        )
        publish_figure(self.trainer, "style_swap", figure)
