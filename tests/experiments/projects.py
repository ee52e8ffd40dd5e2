"""A user's own project, which logs what it is given and what it does."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEEN = {"calls": 0, "steps": 0}


def tables(split=0):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(96, 4, generator=generator)
    targets = features.sum(1).sin() + 0.3 * torch.randn(96, generator=generator)
    order = torch.randperm(96, generator=generator.manual_seed(split))
    return [TensorDataset(features[rows], targets[rows]) for rows in order.split(48)]


class Regressor(pl.LightningModule):
    def __init__(self, lr=0.05, dropout=0.0, width=8, norm=False, plateau=False):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.net = nn.Sequential(
            nn.Linear(4, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1)
        )

    def forward(self, features):
        return self.net(features).squeeze(1)

    def training_step(self, batch, batch_idx):
        SEEN["steps"] += 1
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", nn.functional.mse_loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.8)
        if not self.hparams.plateau:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_mse"}


class Resumed(Regressor):
    monitor = "val_mse"

    def __init__(self, lr: float = 0.05, dropout: float = 0.2, plateau: bool = False):
        super().__init__(lr, dropout)

    def train_dataloader(self):
        return DataLoader(tables()[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(tables()[1], 48)


def fit(module, callbacks, split=0, **options):
    train_set, val_set = tables(split)
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    defaults = {"max_epochs": 6, "logger": False, "enable_checkpointing": saves}
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, **defaults | options)
    trainer.fit(module, DataLoader(train_set, 16, shuffle=True), DataLoader(val_set, 48))
    return trainer


def train(seed, callbacks, split=0, **settings):
    SEEN["calls"] += 1
    fit(Regressor(**settings), callbacks, split)
