"""A user's own module, from their own folder, through every command."""

import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import seed_everything
from safetensors.torch import load_file

from lightning_tricks import Run, compare
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from tests.helpers import make_trainer
from tests.runs.tiny import run, summary, validated

PROJECT = """
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Regressor(L.LightningModule):
    def __init__(self, lr: float = 0.05, bug: bool = False, act: nn.Module = nn.Tanh()):
        super().__init__()
        self.save_hyperparameters(ignore="act")
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), act, nn.Linear(16, 1))
        self.example_input_array = torch.ones(1, 4)

    def forward(self, features):
        return self.net(features)[:, 0]

    def training_step(self, batch):
        if self.hparams.bug:
            int("a bug of mine")
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch):
        errors = self(batch[0]).numpy() - batch[1].numpy()
        self.log("val_loss", float((errors**2).mean()))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Late(Regressor):
    # It makes its last layer in `setup`, and takes a constant from the data.

    scale = 1.0

    def setup(self, stage):
        self.head = nn.Linear(1, 1)
        self.scale = float(self.trainer.datamodule.all.tensors[1].std())

    def forward(self, features):
        return self.scale * self.head(self.net(features))[:, 0]


class Table(L.LightningDataModule):
    def setup(self, stage):
        features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
        self.all = TensorDataset(features, features.sum(1))
        self.train, self.val = random_split(self.all, [160, 40])

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 16)

    def predict_dataloader(self):
        return DataLoader(self.all, 64)
"""
RUN = Path("runs/mine/version_0")
TRUSTED = f"--trust my_project --ckpt_path {RUN}"


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_project", raising=False)
    Path("my_project.py").write_text(PROJECT)
    Path("mine.yaml").write_text(
        "seed_everything: 7\nmodel: my_project.Regressor\ndata: my_project.Table\n"
        "trainer: {max_epochs: 4, accelerator: cpu, enable_progress_bar: false}"
    )


def test_it_trains_in_its_own_precision_and_serves_every_command(capsys):
    run("fit -c mine.yaml -c tricks/swa --trainer.callbacks.start 1 -c tricks/ema")
    loss = summary(RUN)["val_loss"]
    assert f"{loss:.4f}" in capsys.readouterr().out
    assert yaml.safe_load((RUN / "config.yaml").read_text())["trainer"]["precision"] == "32-true"
    assert validated(TRUSTED)["val_loss"] == loss

    run(f"compare {RUN} --trust my_project")
    rows = {row["name"]: row for row in json.loads((RUN / "compare.json").read_text())["rows"]}
    # Each of them drew the split of training again.
    assert rows["EMA(decay=0.999)"]["val_loss"] == pytest.approx(loss)
    assert validated(f"{TRUSTED} --use swa")["val_loss"] == pytest.approx(
        rows["SWA(start=1)"]["val_loss"]
    )

    model = Run.open(RUN, trust=["my_project"]).model
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    expected = model(features).detach()
    run(f"predict {TRUSTED}")
    torch.testing.assert_close(torch.cat(torch.load("predictions.pt")["predictions"]), expected)
    run(f"predict {TRUSTED} --output answers.csv")
    answers = csv.DictReader(Path("answers.csv").read_text().splitlines())
    assert [float(row["prediction"]) for row in answers] == pytest.approx(
        expected.tolist(), abs=1e-5
    )

    for suffix in "safetensors", "onnx", "ckpt":
        run(f"export {TRUSTED} --output m.{suffix}")
    torch.testing.assert_close(load_file("m.safetensors"), dict(model.state_dict()))
    (output,) = onnx_session("m.onnx").run(None, {"features": features.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected, atol=1e-4, rtol=0)
    assert validated("--trust my_project --ckpt_path m.ckpt")["val_loss"] == loss


def test_what_setup_makes_is_the_same_in_every_command():
    run("fit -c mine.yaml --model my_project.Late --model.lr 0.01 -c tricks/ema")
    loss = summary(RUN)["val_loss"]
    assert validated(f"{TRUSTED} --use ema")["val_loss"] == pytest.approx(loss)
    opened = Run.open(RUN, trust=["my_project"])
    assert compare(opened).rows["EMA(decay=0.999)"]["val_loss"] == pytest.approx(loss)
    run(f"predict {TRUSTED} --use raw")
    with opened.using("raw"):
        expected = opened.model(opened.data.all.tensors[0])
    torch.testing.assert_close(torch.cat(torch.load("predictions.pt")["predictions"]), expected)
    assert opened.model.scale > 1.5


def test_a_random_split_of_an_unknown_seed_is_asked_for(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    project = importlib.import_module("my_project")
    seed_everything(7)
    trainer = make_trainer(max_epochs=2, enable_checkpointing=True, default_root_dir="plain")
    trainer.fit(project.Regressor(), project.Table())
    flags = "--ckpt_path plain --model my_project.Regressor --data my_project.Table"
    for command in "validate", "fit":
        with pytest.raises(SystemExit, match="Give the --seed_everything"):
            run(f"{command} {flags}")
    assert validated(f"{flags} --seed_everything 7")["val_loss"] == pytest.approx(
        float(trainer.callback_metrics["val_loss"])
    )


def test_a_copy_of_a_run_leaves_the_originals_own_checkpoint_folder_alone():
    saver = "--trainer.callbacks+ ModelCheckpoint --trainer.callbacks.dirpath kept"
    run(f"fit -c mine.yaml {saver}")
    (original,) = Path("kept").iterdir()
    with pytest.raises(SystemExit, match="a file of a run"):
        run(f"export {TRUSTED} --output {original}")
    shutil.copytree(RUN, "copy")
    run(f"fit -c mine.yaml {saver} --ckpt_path copy --trainer.max_epochs 5")
    assert original.exists()


def test_a_rate_that_the_optimizers_state_would_overrule_is_refused():
    run("fit -c mine.yaml")
    with pytest.raises(SystemExit, match=r"model\.lr.*would overrule"):
        run(f"fit {TRUSTED} --trainer.max_epochs 5 --model.lr 0.5")
    run(f"fit {TRUSTED} --trainer.max_epochs 5 --model.act torch.nn.ReLU")
    module = sys.modules["my_project"].Regressor.load_from_checkpoint(RUN / "checkpoints/last.ckpt")
    assert module.hparams.lr == 0.05


def test_a_bug_in_it_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug of mine") as caught:
        run("fit -c mine.yaml --model.bug true")
    assert caught.traceback[-1].name == "training_step"


def test_an_error_in_a_config_names_the_file_and_dumps_nothing():
    Path("typo.yaml").write_text("trainer: {max_epoch: 1}")
    with pytest.raises(SystemExit, match=r"In typo\.yaml: .*max_epoch"):
        run("fit -c mine.yaml -c typo.yaml -c tricks/ema")
    with pytest.raises(SystemExit, match=r"^error: Cannot build the model: label_smoothing[^\n]*$"):
        run("fit -c nf_resnet/digits --model.label_smoothing 2")
