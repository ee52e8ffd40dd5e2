"""What Windows does otherwise, imitated."""

import io
import os
import platform
import sys
from pathlib import Path

import pytest
import torch

from lightning_tricks.cli import main
from lightning_tricks.storage.weight_files import read_weights, write_safetensors

MAPS = Path("/proc/self/maps")


@pytest.fixture
def mapped_files_stay(monkeypatch):
    """Refuse to replace a file that this process has mapped, and list those that were replaced."""
    if not MAPS.exists():
        pytest.skip("Only Linux lists its mapped files.")
    replaced = []

    def replace(source, target):
        if f"{Path(target).resolve()}\n" in MAPS.read_text():
            raise PermissionError(f"[WinError 5] Access is denied: {target}")
        if Path(target).exists():
            replaced.append(Path(target).name)
        os.replace(source, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    return replaced


def test_a_resumed_run_replaces_the_checkpoint_that_it_came_from(mapped_files_stay):
    flags = "--model tests.cli.own_project.Bowl --trainer.accelerator cpu --trainer.max_epochs"
    main(f"fit {flags} 1".split())
    (last,) = Path("runs").glob("*/version_0/checkpoints/last.ckpt")
    steps = torch.load(last)["global_step"]
    mapped_files_stay.clear()
    main(f"fit {flags} 2 --ckpt_path {last}".split())
    assert "last.ckpt" in mapped_files_stay
    assert torch.load(last)["global_step"] == 2 * steps


@pytest.mark.usefixtures("mapped_files_stay")
def test_weights_can_be_written_over_the_file_that_they_came_from():
    path = Path("weights.safetensors")
    write_safetensors(path, {"weight": torch.ones(4096)}, {})
    weights = read_weights(path)
    write_safetensors(path, {"weight": 2 * weights["weight"]}, {})
    assert read_weights(path)["weight"].equal(2 * weights["weight"])


@pytest.mark.parametrize(
    "flags",
    [
        "--model.help lightning_tricks.tasks.Classifier",
        "--trainer.callbacks.help lightning_tricks.callbacks.EMA",
    ],
)
def test_help_survives_a_pipe_in_cp1252(flags, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    with pytest.raises(SystemExit) as stop:
        main(["fit", *flags.split()])
    assert stop.value.code == 0
    assert b"usage:" in pipe.buffer.getvalue()
