"""Classification after the first layers have been trained as an autoencoder."""

from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.callbacks.progress import epochs_done, is_past
from lightning_tricks.data.batches import Batch
from lightning_tricks.networks import ConvNet
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.step_parts import step_part


class PretrainedClassifier(Classifier):
    """DeepFont's scheme: the first stages learn to reconstruct, and are frozen under the rest.

    It takes the other arguments of `Classifier`.

    Args:
        network: The network.
        pretraining: Share of the run in which labels are not used.
        stages: How many of the network's stages make the encoder.
    """

    network: ConvNet

    def __init__(
        self, network: ConvNet, pretraining: float = 0.15, stages: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        if not (0 < pretraining < 1 and 0 < stages < len(network.widths)):
            raise ValueError("pretraining must be a share in (0, 1), and stages fewer than all")
        self.pretraining, self.stages = pretraining, stages
        self.zoom = 2 ** sum(stage < stages for stage in network.pooled)
        patches = nn.Conv2d(
            network.widths[stages - 1], network.in_channels * self.zoom**2, 3, padding=1
        )
        self.decoder = nn.Sequential(patches, nn.PixelShuffle(self.zoom))
        self._resting: list[nn.Parameter] = []

    @step_part
    def _reconstruction_loss(self, images: Tensor) -> Tensor:
        images = self.prepared(images)
        features = images
        for stage in list(self.network.stages)[: self.stages]:
            features = stage(features)
        decoded = self.decoder(features)[..., : images.shape[2], : images.shape[3]]
        return F.mse_loss(decoded, images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        encoder = self.network.stages[: self.stages]
        lower = {*encoder.parameters(), *self.decoder.parameters()}
        classifying = is_past(
            self.pretraining, self.trainer, epochs_done(self.trainer, batch_idx + 1)
        )
        self._resting = [p for p in self.parameters() if (p in lower) == classifying]
        encoder.train(not classifying)
        if classifying:
            # Without gradients there, the backward pass ends above the encoder.
            with ExitStack() as undo:
                for parameter in encoder.parameters():
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(False)
                loss = super().training_step(batch, batch_idx)
        else:
            loss = self._reconstruction_loss(batch[0])
            self.log_epoch_means({"train/reconstruction": loss}, len(batch[0]))
        # DDP waits for a gradient of every parameter.
        return loss + 0 * sum(parameter.sum() for parameter in self._resting)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for parameter in self._resting:
            parameter.grad = None
