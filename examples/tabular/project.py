"""A regressor for scikit-learn's diabetes data, in plain Lightning."""

import torch
from lightning import LightningDataModule, LightningModule
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, R2Score


class Regressor(LightningModule):
    def __init__(self, width: int = 64, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(10, width),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, 1),
        )
        self.mae = MeanAbsoluteError()
        self.r2 = R2Score()
        self.example_input_array = torch.zeros(2, 10)

    def forward(self, features: Tensor) -> Tensor:
        return self.net(features).squeeze(1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        features, target = batch
        loss = nn.functional.mse_loss(self(features), target)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        features, target = batch
        prediction = self(features)
        self.mae.update(prediction, target)
        self.r2.update(prediction, target)
        self.log("val_loss", nn.functional.mse_loss(prediction, target))
        self.log("val_mae", self.mae)
        self.log("val_r2", self.r2)

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


class Diabetes(LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        features, target = load_diabetes(return_X_y=True)
        table = torch.column_stack([torch.tensor(features), torch.tensor(target)]).float()
        # Only the training rows set the scale, so that nothing leaks from the others.
        table = (table - table[:320].mean(0)) / table[:320].std(0)
        self.train_set = TensorDataset(table[:320, :10], table[:320, 10])
        self.val_set = TensorDataset(table[320:, :10], table[320:, 10])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.hparams.batch_size)

    def predict_dataloader(self) -> DataLoader:
        return self.val_dataloader()
