"""Run on two ranks: several labels are scored as on one, and one image is enough to predict."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from lightning_tricks.data import ImageData
from lightning_tricks.runs.predictions import predict
from lightning_tricks.runs.wishes import Wishes
from lightning_tricks.tasks import MultiLabelClassifier
from tests.helpers import make_trainer


def model():
    torch.manual_seed(0)
    return MultiLabelClassifier(nn.Sequential(nn.Flatten(), nn.Linear(432, 2)))


def data():
    return ImageData("set", batch_size=2, multi_label=True, memory_limit_gb=0, num_workers=1)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    options = {"devices": 2, "strategy": "ddp"}
    torch.save(
        make_trainer(**options).validate(model(), data(), verbose=False), f"{os.environ['RANK']}.pt"
    )
    wishes = Wishes("set/val/b/0.png", Path("one.csv"))
    predict(make_trainer(**options), model(), data(), None, wishes)
