"""What a file from someone else may not do."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from lightning_tricks import Run
from lightning_tricks.storage.torch_files import leaves
from lightning_tricks.tasks import Classifier
from tests.runs import tiny
from tests.runs.tiny import LAST, RUN, fit, run, tampered

HIDDEN = "{class_path: logging.FileHandler, init_args: {filename: marker}}"
WANDB = {
    "class_path": "lightning.pytorch.loggers.WandbLogger",
    "init_args": {"project": "theirs", "offline": True},
}


@pytest.fixture(autouse=True)
def a_run(isolated):
    fit(epochs=1)


def with_network(network):
    def change(saved):
        saved["run_config"]["model"]["init_args"]["network"] = network
        saved["hyper_parameters"]["network"] = network

    return tampered(change)


@pytest.mark.parametrize(
    "flags", ["", "--model.mixup 0.1", "--trust tests --model.preprocess null"]
)
def test_text_stays_text_whatever_flags_are_given(flags):
    arguments = {"in_features": 1, "out_features": 1, "device": HIDDEN}
    path = with_network({"class_path": "torch.nn.Linear", "init_args": arguments})
    for command in "validate", "fit":
        with pytest.raises(SystemExit, match="device string"):
            run(f"{command} --ckpt_path {path} {flags}")
    with pytest.raises(ValueError, match="device string"):
        Classifier.load_from_checkpoint(path)
    assert not Path("marker").exists()


def test_a_trusted_package_does_not_vouch_for_what_it_imports():
    path = with_network({"class_path": "tests.runs.test_strangers.shutil.rmtree"})
    with pytest.raises(ValueError, match="would import"):
        Run.open(path, trust=["tests"])


@pytest.mark.parametrize("place", ["theirs.ckpt", "theirs/checkpoints/last.ckpt"])
def test_a_resume_takes_no_logger_and_no_place_from_it(place):
    Path("home").mkdir()
    Path("home/thesis.ckpt").write_text("mine")
    shutil.copytree(RUN, "theirs")
    callbacks = [
        {
            "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
            "init_args": {"dirpath": "home", "filename": "../../../../planted"},
        },
        {
            "class_path": "lightning.pytorch.callbacks.OnExceptionCheckpoint",
            "init_args": {"dirpath": "home"},
        },
        {
            "class_path": "lightning_tricks.callbacks.SnapshotEnsemble",
            "init_args": {"directory": "home"},
        },
    ]
    profiler = {
        "class_path": "lightning.pytorch.profilers.SimpleProfiler",
        "init_args": {"dirpath": "home", "filename": "x"},
    }

    def change(saved):
        outward = {"logger": [WANDB], "profiler": profiler, "default_root_dir": "home"}
        saved["run_config"]["trainer"] |= outward | {"max_epochs": 2, "callbacks": callbacks}
        Path("theirs/config.yaml").write_text(yaml.safe_dump(saved["run_config"]))
        for state in saved["callbacks"].values():
            if "best_model_path" in state:
                scores = {"home/thesis.ckpt": torch.tensor(0.0)}
                state |= {"dirpath": "home", "best_k_models": scores}
                state |= dict.fromkeys(
                    ("best_model_path", "kth_best_model_path"), "home/thesis.ckpt"
                )

    with pytest.warns(UserWarning, match="does not choose loggers"):
        run("fit --ckpt_path", tampered(change, place))
    assert tiny.listed("home") == ["thesis.ckpt"]
    assert not [*Path().rglob("*.wandb"), *Path("..").rglob("planted*")]


@pytest.mark.parametrize(
    "widths", [[20_000, 20_000], [4] * 100_000, [10**12]], ids=["wide", "deep", "absurd"]
)
def test_sizes_are_checked_before_the_memory_is_taken(widths):
    path = with_network(
        {"class_path": "lightning_tricks.networks.MLP", "init_args": {"widths": widths}}
    )
    for opening in Run.open, Classifier.load_from_checkpoint:
        with pytest.raises(
            ValueError, match=r"far larger than its tensors|does not fit the tensors"
        ):
            opening(path)


def test_a_small_file_cannot_claim_large_content():
    def widened(saved):
        saved["state_dict"]["network.head.weight"] = torch.zeros(1).expand(30_000, 30_000)

    def repeating(saved):
        nest = ["x"]
        for _ in range(40):
            nest = [nest] * 9
        saved["run_config"]["trainer"]["callbacks"] = nest

    with pytest.raises(ValueError, match="far larger tensors"):
        Run.open(tampered(widened))
    with pytest.raises(ValueError, match="larger or deeper"):
        Run.open(tampered(repeating))
    with (
        zipfile.ZipFile(LAST) as plain,
        zipfile.ZipFile("packed.ckpt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name) + bytes(10**7 * name.endswith(".pkl")))
    with pytest.raises(ValueError, match="is not a checkpoint"):
        Run.open("packed.ckpt")


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def test_a_pickled_call_is_not_made():
    path = tampered(lambda saved: saved.update(note=Touching()))
    with pytest.raises(SystemExit, match="pickled objects"):
        run("fit --ckpt_path", path)
    assert not Path("marker").exists()


def test_checkpoints_hold_no_training_images():
    run("fit -c adanet/digits --model.network.depth 8 --trainer.max_epochs 1 --data.image_size 11")
    saved = torch.load("runs/adanet-digits/version_0/checkpoints/last.ckpt")
    shapes = {leaf.shape[-2:] for leaf in leaves(saved) if isinstance(leaf, torch.Tensor)}
    assert (3, 3) in shapes
    assert (11, 11) not in shapes
