"""Projects for `doctor` to examine: a user's own, and those of `examples/` with their loaders."""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.segmentation.project import shapes


class Cancer(pl.LightningDataModule):
    """No two of its rows are equal. `copies` validation rows become training rows' features."""

    def __init__(self, copies: int = 0, standardise: bool = True, holes: int = 0):
        super().__init__()
        features, labels = load_breast_cancer(return_X_y=True)
        self.features = torch.tensor(features).float()
        self.labels = torch.tensor(labels)
        if standardise:
            self.features = (self.features - self.features[:400].mean(0)) / self.features[:400].std(
                0
            )
        self.features[400 : 400 + copies] = self.features[:copies]
        self.features[:holes, 3] = torch.nan

    def train_dataloader(self):
        assert self.trainer.world_size == 1
        rows = TensorDataset(self.features[:400], self.labels[:400])
        return DataLoader(rows, 64, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.features[400:], self.labels[400:]), 64)


class Perceptron(pl.LightningModule):
    def __init__(self, lr: float = 0.003, detached: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)
        )

    def training_step(self, batch, batch_idx):
        labels = batch.pop()
        logits = self.net(batch.pop())
        if self.hparams.detached:
            logits = logits.detach() + 0 * logits
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Idle(Perceptron):
    def training_step(self, batch, batch_idx):
        return None


class Shapes(pl.LightningDataModule):
    def train_dataloader(self):
        return shapes(128, seed=0, shuffle=True)

    def val_dataloader(self):
        return shapes(64, seed=1)
