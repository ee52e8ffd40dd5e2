"""A tiny detector, and its run on two ranks: `python -m tests.tasks.detectors FOLDER`."""

import os
import sys
from functools import partial

import torch

from lightning_tricks.data import DetectionData
from lightning_tricks.networks import YOLOv3
from lightning_tricks.tasks import Detector
from tests.data import box_files
from tests.helpers import make_trainer


def write_dataset():
    for split, numbers in {"train": range(16), "val": range(16, 21)}.items():
        box_files.images(f"set/{split}", numbers)
        box_files.coco(f"set/{split}.json", numbers)


def data(**options):
    return DetectionData("set", **{"batch_size": 4, "image_size": (32, 64)} | options)


def model(classes=3, **options):
    torch.manual_seed(0)
    network = YOLOv3(classes, "tiny", width=0.1)
    return Detector(network, partial(torch.optim.AdamW, lr=0.01), **options)


def validation_scores(trainer):
    logged = {k: v.item() for k, v in trainer.callback_metrics.items() if k.startswith("val")}
    return {k: v for k, v in logged.items() if not k.endswith("/raw")}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    trainer = make_trainer(devices=2, max_epochs=100, check_val_every_n_epoch=100)
    trainer.fit(
        model(fit_anchors=True, multi_scale=(64, 64)), data(image_size=64, augmentation=None)
    )
    trainer.save_checkpoint("two.ckpt")
    torch.save(validation_scores(trainer), f"{trainer.global_rank}.pt")
