"""Every task and command on the imitated device, in the precision that the command chooses."""

import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from lightning_tricks.analysis import sampling
from lightning_tricks.cli import COMMANDS, main
from tests.cli.recipes import RECIPES, TECHNIQUES, flags
from tests.devices.imitation import imitated_cuda
from tests.helpers import write_images

SHORT = (
    "--trainer.accelerator cuda --trainer.max_epochs 2 --trainer.limit_train_batches 2 "
    "--trainer.limit_val_batches 1 --trainer.num_sanity_val_steps 1 --data.num_workers 0 "
    "--trainer.check_val_every_n_epoch 1"
)
SAVER = (
    "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.save_top_k=-1 "
    "--trainer.callbacks.filename={step}"
)
SCORING = ["validate", "compare {run}", "export --output model.safetensors"]
PREDICTING = [*SCORING, "predict --input photos"]
# What follows a fit of each recipe. A command without `{run}` takes it as its checkpoint.
USES = {
    "classifier": [
        *PREDICTING,
        "export --output model.onnx",
        "probe {run} --layers stem",
        "geometry {run} {resumed} --options geometry.yaml",
        "units {run} --layer blocks.0 --input photos --units 0 --count 1",
    ],
    "adanet": [*PREDICTING, "robustness {run} --strengths 0.01"],
    "gan": [*SCORING, "sample --count 1", "sample --sweep 0.5 1 --output sweep.png"],
    "detector": [*SCORING, "predict --input photos --pictures drawn"],
} | {name: ["validate"] for name in TECHNIQUES}


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(sampling, "STANDING_BATCHES", 1)
    with imitated_cuda() as imitated:
        yield imitated


def run_on(device, *args):
    device.operations.clear()
    main([str(arg) for arg in args])
    assert device.operations or args[0] == "export", f"{args[0]} left the device idle."


def fit(device, root, *args):
    run_on(device, "fit", *args, f"--trainer.default_root_dir={root}")
    (folder,) = Path(root).glob("*/version_*")
    return folder


@pytest.mark.parametrize("name", RECIPES | TECHNIQUES)
def test_fit_resume_and_use(name, device):
    precision = "bf16-mixed" if name in RECIPES else "32"
    run = fit(device, "whole", *flags(name, f"{SHORT} {SAVER} --trainer.precision {precision}"))
    Path("early.ckpt").write_bytes(min(run.rglob("step=*.ckpt")).read_bytes())
    resumed = fit(device, "resumed", "--ckpt_path", "early.ckpt", "--trainer.accelerator", "cuda")
    states = [torch.load(f / "checkpoints/last.ckpt")["state_dict"] for f in (run, resumed)]
    torch.testing.assert_close(*states)

    write_images(Path("photos"), {"a": 2})
    Path("geometry.yaml").write_text("{paths: [line, polychain], steps: 2, points: 3, images: 8}")
    for use in USES[name]:
        command = use if "{run}" in use else use + " --ckpt_path {run}"
        run_on(device, *command.format(run=run, resumed=resumed).split())


def test_studies_and_the_test_split(device):
    write_images(Path("photos"), {"train/a": 12, "train/b": 12, "test/a": 2, "test/b": 2})
    config = flags(
        "classifier", f"{SHORT} --data.root photos --data.batch_size 4 --data.train_fraction 1"
    )
    run_on(device, "test", "--ckpt_path", fit(device, "runs", *config))
    study = ["--variant", "tricks/ema", "--seeds", 2, "--output", "r.json"]
    run_on(device, "ablate", *config, *study)
    assert math.isfinite(json.loads(Path("r.json").read_text())["variants"][-1]["difference"])
    run_on(device, "tune", *config, "--search", "model.mixup=0.1,0.2", "--trials", 1)
    # Its exit status is its verdict on this tiny set.
    with suppress(SystemExit):
        run_on(device, "doctor", *config)
    assert device.operations["convolution_backward"] > 0


def test_no_command_is_left_out():
    covered = {use.split()[0] for uses in USES.values() for use in uses}
    covered |= {"fit", "test", "ablate", "tune", "doctor"}
    # This one runs no model.
    assert COMMANDS.keys() - covered == {"dashboard"}


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("classifier", "", True),
        ("classifier", "--trainer.benchmark false", False),
        ("adanet", "", False),
    ],
)
def test_cudnn_tries_its_kernels_where_shapes_are_steady(name, more, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not expected)
    main(["fit", *flags(name, f"--trainer.fast_dev_run true {more}")])
    assert torch.backends.cudnn.benchmark == expected
