"""Runs that the tests share, and never change."""

import os
from pathlib import Path

import pytest

from lightning_tricks.cli import main
from tests.helpers import write_images
from tests.tasks.detectors import write_dataset

QUICK = "--trainer.accelerator cpu --trainer.precision 32 --trainer.enable_progress_bar false"
TINY = "-c nf_resnet/digits --model.network.depth [1] --model.network.widths [8]"


def fit(flags):
    main(f"fit {flags} {QUICK} --data.num_workers 0".split())
    return max(Path("runs").glob("*/version_*")).absolute()


def in_own_folder(factory, work):
    environment = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        folder = factory.mktemp("shared")
        patch.chdir(folder)
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        result = work()
    os.environ.clear()
    os.environ.update(environment)
    return result


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A run with BatchNorm and dropout, which training mode would show, and its images."""

    def work():
        counts = {f"{split}/{name}": 12 for split in ("train", "val") for name in ("red", "sea")}
        photos = write_images(Path("photos"), counts, (20, 30)).absolute()
        tricks = "-c tricks/batch_norm -c tricks/dropout -c tricks/ema --model.flip_average true"
        sizes = "--model.network.depth [1] --model.network.widths [8] --data.image_size 12"
        flags = f"-c nf_resnet/digits {tricks} {sizes} --data.batch_size 8 --trainer.max_epochs 8"
        return fit(f"{flags} --data.root photos"), photos / "val"

    return in_own_folder(tmp_path_factory, work)


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    def work():
        write_dataset()
        sizes = "--data.image_size 64 --data.batch_size 8 --model.network.width 0.1"
        length = "--trainer.max_epochs 60 --trainer.check_val_every_n_epoch 60"
        flags = f"-c yolov3/digits {sizes} {length} --model.box_voting 0.5 --data.root set"
        return fit(flags), Path("set/val").absolute()

    return in_own_folder(tmp_path_factory, work)
