"""Classification in which no gradient passes from one layer to another."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.data.batches import Batch
from lightning_tricks.losses.target_propagation import local_losses
from lightning_tricks.networks import MLP
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.step_parts import step_part


class TargetPropagation(Classifier):
    """Train an `MLP` by difference target propagation (arXiv 1412.7525).

    It takes the other arguments of `Classifier`.

    Args:
        network: It should have bounded activations, such as `nn.Tanh`.
        target_step: Length of the step that makes the last hidden layer's target.
        noise: Standard deviation of the noise on which the inverses are trained.
    """

    network: MLP

    def __init__(
        self, network: MLP, target_step: float = 0.3, noise: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        self.refuse_options("mixup", "cutmix", "class_weights", "label_smoothing")
        if not isinstance(network, MLP) or not len(network.hidden):
            raise ValueError("TargetPropagation needs an MLP with at least one hidden layer.")
        self.target_step, self.noise = target_step, noise
        self.inverses = nn.ModuleList(
            nn.Sequential(nn.Linear(above, below), network.init_args["activation"]())
            for below, above in pairwise(network.init_args["widths"])
        )

    @step_part
    def _losses(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sum of all local losses, the top layer's own, and the accuracy."""
        layers = [*self.network.hidden, self.network.head]
        inputs = self.prepared(images).flatten(1)
        logits, losses = local_losses(
            layers, list(self.inverses), inputs, labels, self.target_step, self.noise
        )
        accuracy = (logits.argmax(1) == labels).float().mean()
        return torch.stack(losses).sum(), losses[len(layers) - 1], accuracy

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        total, loss, accuracy = self._losses(images, labels)
        self.log_epoch_means({"train/loss": loss, "train/accuracy": accuracy}, len(labels))
        self.log_step(loss)
        return total
