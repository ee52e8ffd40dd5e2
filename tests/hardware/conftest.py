import os

import pytest
import torch

from lightning_tricks.core.hardware import best_device


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    """The accelerator that is found. `make gpu-check` asks for these tests even on a CPU."""
    found = best_device().type
    if found == "cpu" and not os.environ.get("LIGHTNING_TRICKS_HARDWARE_ON_CPU"):
        pytest.skip("There is no accelerator.")
    # A Trainer sets this for the rest of the process.
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return found


@pytest.fixture
def full_precision(monkeypatch):
    """Switch TF32 off, whose rounding would hide an error of a few percent."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
