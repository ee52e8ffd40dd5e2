import argparse
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_tricks import Run, compare
from lightning_tricks.callbacks import EMA, SWA, SnapshotEnsemble
from lightning_tricks.data import ImageData
from lightning_tricks.networks import MLP
from lightning_tricks.tasks import Classifier
from tests.callbacks import toys
from tests.helpers import make_trainer
from tests.runs import tiny


def trained(callbacks, module=None, namespace=pl, **options):
    module = module or toys.Toy(nn.BatchNorm1d)
    saver = namespace.callbacks.ModelCheckpoint("run/checkpoints", "last", **options)
    trainer = make_trainer(
        namespace,
        max_epochs=4,
        callbacks=[*callbacks, saver],
        enable_checkpointing=True,
        default_root_dir="run",
    )
    trainer.fit(module, toys.loader())
    return module


def parameters(module):
    return {name: value.detach().clone() for name, value in module.named_parameters()}


@pytest.mark.parametrize(
    ("namespace", "make"), [(pl, toys.Toy), (pytorch_lightning, toys.OldNamespaceToy)]
)
def test_each_name_of_a_plain_trainers_run_is_what_that_trick_alone_leaves(namespace, make):
    alone = {}
    for name, callbacks in {
        "raw": [],
        "SWA(start=1)": [SWA(1)],
        "EMA(decay=0.9)": [EMA(0.9)],
    }.items():
        module = make(nn.BatchNorm1d)
        make_trainer(namespace, max_epochs=4, callbacks=callbacks).fit(module, toys.loader())
        alone[name] = module.state_dict()
    trained([SWA(1), EMA(0.9)], make(nn.BatchNorm1d), namespace)

    run = Run.open("run", model=make(nn.BatchNorm1d), data=toys.loader())
    assert run.names == list(alone)
    for name, expected in alone.items():
        with run.using(name):
            found = {k: v for k, v in run.model.state_dict().items() if "num_batches" not in k}
            torch.testing.assert_close(found, {key: expected[key] for key in found})
        torch.testing.assert_close(run.model.state_dict(), alone["EMA(decay=0.9)"])
    assert not run.model.training


def test_an_ensemble_is_the_mean_of_its_members_outputs():
    snapshots = SnapshotEnsemble(cycles=2)
    trained([snapshots])
    run = Run.open("run", model=toys.Toy(nn.BatchNorm1d))
    inputs = next(iter(toys.loader()))[0]
    outputs = []
    for path in snapshots.members:
        member = toys.Toy(nn.BatchNorm1d).eval()
        member.load_state_dict(load_file(path))
        outputs.append(member.net(inputs))
    with run.using("SnapshotEnsemble"):
        torch.testing.assert_close(run.model.net(inputs), sum(outputs) / 2)
        with pytest.raises(ValueError, match="called directly"):
            run.model.net[0](inputs)


def test_an_average_is_never_passed_off_as_raw():
    trained([EMA(0.9)], save_weights_only=True)
    run = Run.open("run", model=toys.Toy(nn.BatchNorm1d))
    assert run.names == ["EMA(decay=0.9)"]
    with pytest.raises(ValueError, match="only the average EMA"), run.using("raw"):
        pass


class WithOptions(toys.Toy):
    def __init__(self, options=None, folder=None, scale=1.0):
        super().__init__()
        self.save_hyperparameters(ignore="scale")


def test_pickled_hyperparameters_are_left_unread_and_missing_ones_are_not_guessed():
    module = trained([EMA()], WithOptions(argparse.Namespace(a=1), Path("x")))
    torch.testing.assert_close(
        Run.open("run", model=WithOptions()).model.state_dict(), module.state_dict()
    )
    with pytest.raises(ValueError, match="no plain data"):
        Run.open("run", trust=["tests"])
    trained([EMA()], WithOptions(scale=2.0), enable_version_counter=False)
    with pytest.raises(ValueError, match=r"could not store model\.scale.*model=\.\.\."):
        Run.open("run", trust=["tests"])


class Doubled(Classifier):
    def __init__(self, width=8, **kwargs):
        super().__init__(MLP((1, 8, 8), widths=[width]), label_smoothing=0.1, **kwargs)

    def forward(self, images):
        return 2 * super().forward(images)


class Passing(Doubled):
    def __init__(self, *args, note="", **kwargs):
        super().__init__(*args, **kwargs)
        self.save_hyperparameters()


@pytest.mark.parametrize("kind", [Doubled, Passing])
def test_a_subclass_of_a_task_comes_back_as_itself(kind):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(kind(12, optimizer=partial(torch.optim.SGD, lr=0.1)), ImageData())
    trainer.save_checkpoint("own.ckpt")
    assert type(kind.load_from_checkpoint("own.ckpt")) is kind
    for opening in Classifier.load_from_checkpoint, Run.open:
        with pytest.raises(ValueError, match="pass --trust tests"):
            opening("own.ckpt")
    rows = compare(Run.open("own.ckpt", trust=["tests"])).rows
    assert rows["raw"]["val/loss"] == pytest.approx(float(trainer.callback_metrics["val/loss"]))


@pytest.mark.parametrize("attached", [[], [SWA(3)], [EMA(0.5)]], ids=["none", "SWA", "other EMA"])
def test_a_resume_in_python_continues_from_the_raw_weights(attached):
    def fit(callbacks, epochs, **options):
        torch.manual_seed(0)
        module = Classifier(MLP((1, 8, 8), widths=[8]))
        saver = pl.callbacks.ModelCheckpoint(f"{epochs}", "last", enable_version_counter=False)
        trainer = make_trainer(
            max_epochs=epochs, callbacks=[*callbacks, saver], enable_checkpointing=True
        )
        trainer.fit(module, ImageData(), **options)
        return Run.open(f"{epochs}/last.ckpt")

    expected = parameters(fit([], 2).model)
    fit([EMA(0.99, warmup=False)], 1)
    resumed = fit(attached, 2, ckpt_path="1/last.ckpt")
    with resumed.using("raw"):
        torch.testing.assert_close(parameters(resumed.model), expected, rtol=0, atol=0)


def test_every_command_takes_a_folder_and_any_stored_weights():
    tiny.fit()
    raw = tiny.summary()["val/loss"]
    tiny.fit("-c tricks/ema")
    folder = tiny.RUN.with_name("version_1")
    assert tiny.validated(f"--ckpt_path {folder}")["val/loss"] == tiny.summary(folder)["val/loss"]
    assert tiny.validated(f"--ckpt_path {folder} --use raw")["val/loss"] == raw
    tiny.run(f"export --ckpt_path {folder} --use raw --output raw.ckpt")
    assert Run.open("raw.ckpt").names == ["raw"]
    assert tiny.validated("--ckpt_path raw.ckpt")["val/loss"] == raw
    with pytest.raises(SystemExit, match="Choose from 'raw', 'EMA"):
        tiny.validated(f"--ckpt_path {folder} --use SWA")
