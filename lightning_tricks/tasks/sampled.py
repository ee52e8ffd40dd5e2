"""Classification that spends each step on a sample: of the batch, or of the classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.data.batches import Batch
from lightning_tricks.layers import HashedLinear
from lightning_tricks.networks import MLP
from lightning_tricks.optim import importance
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.step_parts import step_part


class ImportanceClassifier(Classifier):
    """Score a whole batch without gradients, and learn from a weighted draw of it.

    It takes the other arguments of `Classifier`. `train/variance_ratio` is the second moment of
    the gradient at the logits, as a share of what a uniform draw would have.

    Args:
        network: Any module that returns logits.
        drawn: Share of each batch that is drawn.
        uniform_share: Share of the probability that is spread evenly. At 1 the draw is uniform.
    """

    def __init__(
        self, network: nn.Module, drawn: float = 0.25, uniform_share: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        self.refuse_options("mixup", "cutmix", "class_weights")
        if not (0 < drawn <= 1 and 0 < uniform_share <= 1):
            raise ValueError(f"drawn and uniform_share must be in (0, 1]: {drawn}, {uniform_share}")
        self.drawn, self.uniform_share = drawn, uniform_share

    @step_part
    def _drawn_loss(
        self, images: Tensor, labels: Tensor, magnitudes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted loss of a draw, and its variance ratio."""
        odds = importance.sampling_probabilities(magnitudes, self.uniform_share)
        chosen, weights = importance.draw(odds, max(2, round(self.drawn * len(labels))))
        logits = self(images[chosen]).float()
        losses = F.cross_entropy(
            logits, labels[chosen], reduction="none", label_smoothing=self.label_smoothing
        )
        squares = magnitudes.square() + 1e-20
        return (weights * losses).mean(), (squares / odds / len(odds)).sum() / squares.sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        magnitudes = torch.ones(len(labels), device=self.device)
        if self.uniform_share < 1:
            with torch.no_grad(), preserved_buffers_and_modes(self):
                magnitudes = importance.gradient_magnitudes(self(images), labels)
            # Autocast keeps the casts that it made without gradients.
            torch.clear_autocast_cache()
        loss, ratio = self._drawn_loss(images, labels, magnitudes)
        self.log_epoch_means({"train/loss": loss, "train/variance_ratio": ratio}, len(labels))
        self.log_step(loss)
        return loss


class HashedClassifier(Classifier):
    """Train an `MLP` whose head is a `HashedLinear`, on the retrieved classes and the true one.

    It takes the arguments of `Classifier`.
    """

    network: MLP

    def __init__(self, network: MLP, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self.refuse_options("mixup", "cutmix", "class_weights", "label_smoothing")
        if not isinstance(network.head, HashedLinear):
            raise ValueError("HashedClassifier needs a network whose head is a HashedLinear.")

    @step_part
    def _features(self, images: Tensor) -> Tensor:
        return self.network.features(self.prepared(images))

    @step_part
    def _loss_among(self, classes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        logits = self.network.head.logits_of(classes, features)  # type: ignore[operator]
        return F.cross_entropy(logits.float(), (classes == labels[:, None]).byte().argmax(1))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        features = self._features(images)
        # The search is not compiled, because the size of its buckets depends on the data.
        classes = self.network.head.candidates(features, labels)  # type: ignore[operator]
        loss = self._loss_among(classes, features, labels)
        self.log_epoch_means({"train/loss": loss}, len(labels))
        self.log_step(loss)
        return loss
