"""Classification after the first layers have been trained as an autoencoder."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.callbacks.progress import epochs_done, is_past
from lightning_tricks.data.batches import Batch
from lightning_tricks.networks import ConvNet
from lightning_tricks.tasks.classifier import Classifier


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

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        encoder = self.network.stages[: self.stages]
        lower = {*encoder.parameters(), *self.decoder.parameters()}
        classifying = is_past(
            self.pretraining, self.trainer, epochs_done(self.trainer, batch_idx + 1)
        )
        self._resting = [p for p in self.parameters() if (p in lower) == classifying]
        encoder.train(not classifying)
        if classifying:
            # Cutting the graph there spares the backward pass through the encoder.
            with encoder[-1].register_forward_hook(lambda _, __, output: output.detach()):
                loss = super().training_step(batch, batch_idx)
        else:
            images = self.prepared(batch[0])
            decoded = self.decoder(encoder(images))[..., : images.shape[2], : images.shape[3]]
            loss = F.mse_loss(decoded, images)
            self.log_epoch_means({"train/reconstruction": loss}, len(images))
        # DDP waits for a gradient of every parameter.
        return loss + 0 * sum(parameter.sum() for parameter in self._resting)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for parameter in self._resting:
            parameter.grad = None
