import logging
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
# The suite runs in parallel, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES
from tests.helpers import REPOSITORY

# Each worker of a plain DataLoader would otherwise spend seconds on these imports.
multiprocessing.set_forkserver_preload(["lightning_tricks.callbacks", "lightning_tricks.tasks"])


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test its own folder and seed, and undo what Lightning writes to the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Return a function that unpacks an archive of real data, which a clone does not have."""
    archives = Path(os.environ.get("LIGHTNING_TRICKS_DATA", REPOSITORY.parent / "shared/data"))
    folder = tmp_path_factory.mktemp("real")

    def unpacked(name):
        if not (archive := archives / f"{name}.tar.gz").is_file():
            pytest.skip(f"There is no {archive.name}; LIGHTNING_TRICKS_DATA names its folder.")
        if not (folder / name).exists():
            shutil.unpack_archive(archive, folder)
        return folder / name

    return unpacked


@pytest.fixture(autouse=True)
def log_levels():
    """Studies quieten Lightning for the rest of their process."""
    levels = {name: logging.getLogger(name).level for name in LIGHTNING_PACKAGES}
    yield
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
