"""Every task through fit, resume and use on the accelerator, in the precision that it chooses."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from lightning_tricks import Run
from lightning_tricks.cli import main
from tests.cli.recipes import RECIPES, TECHNIQUES, flags
from tests.helpers import REPOSITORY, make_trainer, run_python, write_images

SHORT = (
    "--trainer.max_epochs 2 --trainer.limit_train_batches 3 --trainer.limit_val_batches 1 "
    "--trainer.devices 1 --data.num_workers 0"
)
PREDICT = "predict --input photos --output answers.csv"
USES = {
    "classifier": PREDICT,
    "adanet": PREDICT,
    "detector": "predict --input photos --output answers.json",
    "gan": "sample --count 1 --output samples.png",
}


class Midway(Callback):
    """Notes the device, and keeps the checkpoint of the first epoch."""

    def on_train_epoch_start(self, trainer, module):
        Path("device.txt").write_text(module.device.type)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch == 1 and not Path("midway.ckpt").exists():
            shutil.copy(next(Path("whole").rglob("last.ckpt")), "midway.ckpt")


def fit(root, *args):
    main(["fit", *args, f"--trainer.default_root_dir={root}"])
    (folder,) = Path(root).glob("*/version_*")
    return folder


def weights(path):
    state = torch.load(path, "cpu")["state_dict"]
    return torch.cat([x.flatten() for x in state.values() if x.is_floating_point()])


def on(accelerator):
    return f"{SHORT} --trainer.accelerator {accelerator} --trainer.precision null"


@pytest.mark.parametrize("name", RECIPES | TECHNIQUES)
def test_fit_resume_and_use(name, accelerator):
    watched = f"{on(accelerator)} --trainer.callbacks+={__name__}.Midway"
    whole = fit("whole", *flags(name, watched))
    assert Path("device.txt").read_text() == accelerator
    resumed = fit(
        "resumed",
        "--ckpt_path=midway.ckpt",
        f"--trainer.accelerator={accelerator}",
        "--trust=tests",
    )
    end = weights(whole / "checkpoints/last.ckpt")
    assert end.isfinite().all()
    # A GPU's sums are not repeatable, so the two need only be close, for the way that they came.
    way = (end - weights("midway.ckpt")).norm()
    assert (end - weights(resumed / "checkpoints/last.ckpt")).norm() < 0.25 * way

    write_images(Path("photos"), {"a": 2})
    for use in filter(None, ["export --output model.safetensors", USES.get(name)]):
        main([*use.split(), f"--ckpt_path={whole}", "--trust=tests"])
        assert Path(use.split()[-1]).stat().st_size > 0


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("name", ["classifier", "adanet"])
def test_a_checkpoint_scores_alike_on_the_cpu(name, accelerator):
    run = Run.open(fit("runs", *flags(name, on(accelerator))))
    scores = [
        make_trainer(accelerator=kind, devices=1).validate(run.model, run.data, verbose=False)[0]
        for kind in (accelerator, "cpu")
    ]
    assert scores[0]["val/loss"] == pytest.approx(scores[1]["val/loss"], rel=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two CUDA devices.")
@pytest.mark.parametrize("name", ["classifier", "gan"])
def test_two_devices(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    more = f"{on('cuda')} --trainer.devices 2"
    run_python("-m", "lightning_tricks", "fit", *flags(name, more))
    (last,) = Path("runs").rglob("last.ckpt")
    assert torch.load(last, "cpu")["epoch"] >= 1
    assert weights(last).isfinite().all()
