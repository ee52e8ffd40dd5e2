"""A small U-Net that marks discs and ignores squares, in plain Lightning."""

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryJaccardIndex

SIDE = 16


def shapes(size: int, seed: int, shuffle: bool = False) -> DataLoader:
    """Return noisy images of a disc and a square, with the disc's mask."""
    generator = torch.Generator().manual_seed(seed)
    grid = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2)
    centres = 3 + (SIDE - 6) * torch.rand(2, size, 1, 1, 1, 2, generator=generator)
    discs = (grid - centres[0]).norm(dim=-1) < 3.5
    squares = (grid - centres[1]).abs().amax(dim=-1) < 2
    noise = 0.4 * torch.randn(discs.shape, generator=generator)
    images = (discs | squares).float() + noise
    return DataLoader(TensorDataset(images, discs.float()), batch_size=16, shuffle=shuffle)


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = block(1, width)
        self.middle = nn.Sequential(block(width, 2 * width), block(2 * width, 2 * width))
        self.up = block(3 * width, width)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.down(images)
        coarse = self.middle(nn.functional.max_pool2d(fine, 2))
        coarse = nn.functional.interpolate(coarse, scale_factor=2)
        return self.head(self.up(torch.cat([fine, coarse], dim=1)))


class Segmenter(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = UNet()
        self.iou = BinaryJaccardIndex()

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, masks = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(images), masks)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, masks = batch
        logits = self(images)
        self.iou.update(logits > 0, masks.long())
        self.log("val_loss", nn.functional.binary_cross_entropy_with_logits(logits, masks))
        self.log("val_iou", self.iou)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)
