"""A small pretrained classifier in a module with no `forward`, and a fit of it on two ranks."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks.callbacks import LinearProbeFineTuning
from tests.helpers import make_trainer

LABELS = torch.arange(96) % 3
INPUTS = torch.randn(96, 6, generator=torch.Generator().manual_seed(0)) + 2 * F.one_hot(LABELS, 6)


def loader(labels=LABELS):
    return DataLoader(TensorDataset(INPUTS, labels), 16)


class Behaviour:
    def __init__(self, lr=0.001, head=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.0))
        self.net.append(head or nn.Linear(12, 3))
        self.net[1].running_mean.fill_(0.5)
        self.lr = lr

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        loss = F.cross_entropy if labels.ndim == 1 else F.binary_cross_entropy_with_logits
        return loss(self.net(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Pretrained(Behaviour, pl.LightningModule):
    pass


class OldNamespacePretrained(Behaviour, pytorch_lightning.LightningModule):
    pass


if __name__ == "__main__":
    module = Pretrained()
    trainer = make_trainer(
        callbacks=LinearProbeFineTuning(), max_epochs=2, devices=2, strategy="ddp"
    )
    trainer.fit(module, loader())
    torch.save(module.state_dict(), Path(sys.argv[1], f"rank{trainer.global_rank}.pt"))
