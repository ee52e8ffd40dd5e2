"""Every shipped config runs, and every overlay changes what it names and the outcome."""

import json
import math
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
import yaml

from lightning_tricks import Run
from lightning_tricks.cli.arguments import config_path, shipped_configs
from lightning_tricks.cli.runner import ConfigRunner
from tests.helpers import write_images
from tests.tasks.detectors import write_dataset

OVERLAY_FOLDERS = "tricks", "negative_results", "loggers"
OVERLAYS = [name for name in shipped_configs() if name.startswith(OVERLAY_FOLDERS[:2])]
RECIPES = [name for name in shipped_configs() if not name.startswith(OVERLAY_FOLDERS)]
QUICK = "--trainer.accelerator=cpu --trainer.precision=32 --trainer.num_sanity_val_steps=0"
PHOTOS = "--data.root=photos --data.batch_size=8 --data.num_workers=0 --data.val_fraction=0.1"
SMALL = {
    "nf_resnet": PHOTOS,
    "adanet": PHOTOS,
    "timm": f"{PHOTOS} --model.network.model_name=test_resnet --model.network.pretrained=false",
    "biggan": f"{PHOTOS} --model.generator.width=2 --model.discriminator.width=2 "
    "--model.extractor=random_conv",
    "yolov3": "--data.root=set --data.image_size=64 --data.lists=null --data.batch_size=4 "
    "--model.network.width=0.05 --model.network.pretrained=false",
    "techniques": "--trainer.devices=1",
}
# A run of many short epochs with large gradients, on which every trick has something to do.
CLASSIFIER = (
    "--model.network.depth=[1,1] --model.network.widths=[8,8] --model.network.stem_width=4 "
    "--data.image_size=8 --data.std=[0.05] --trainer.max_epochs=12 "
    "--trainer.limit_train_batches=2"
)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    return tmp_path_factory.mktemp("configs")


@pytest.fixture(autouse=True)
def datasets(isolated, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    if not Path("set").exists():
        write_images(Path("photos"), {"a": 30, "b": 20, "c": 10})
        write_dataset()


def runner(configs, flags):
    small = SMALL[configs[0].split("/")[0]]
    return ConfigRunner(
        [*(f"--config={name}" for name in configs), *f"{small} {QUICK} {flags}".split()]
    )


def fitted(fits, config):
    """Train, and return the run's folder."""
    folder = Path(mkdtemp(dir=".")).resolve()
    fits.fit(config, folder, [], None)
    assert all(map(math.isfinite, scores(folder).values()))
    return folder


def scores(folder):
    return json.loads((folder / "summary.json").read_bytes())


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_takes_two_steps(name):
    flags = (
        "--trainer.max_steps=2 --trainer.accumulate_grad_batches=1 --trainer.limit_val_batches=2"
    )
    if name.startswith("biggan"):
        # Scores are withheld below 30 images.
        flags += " --data.val_fraction=0.6 --trainer.limit_val_batches=1.0"
    fits = runner(
        [name], flags + " --data.batch_size=2" * name.endswith(("t/imagenet", "_imagenet"))
    )
    folder = fitted(fits, fits.resolve())
    run = Run.open(folder)
    assert scores(folder)[run.model.monitor] >= 0
    assert run.checkpoint.content["global_step"] == 2


def holds(config, overlay):
    """Tell whether a resolved config has everything that an overlay says."""
    if isinstance(overlay, dict):
        return all(
            holds(config[key[:-1]][-len(part) :], part)
            if key.endswith("+")
            else holds(config[key], part)
            for key, part in overlay.items()
            if key != "prior_init_args"
        )
    if isinstance(overlay, list):
        return all(holds(*pair) for pair in zip(config, overlay, strict=True))
    if isinstance(config, dict):
        return holds(config["class_path"], overlay)
    if isinstance(overlay, str):
        return config.split(".")[-1] == overlay.split(".")[-1]
    return config == overlay


@cache
def base_of(*configs):
    flags = CLASSIFIER if configs[0] == "nf_resnet/digits" else "--trainer.max_steps=3"
    fits = runner(configs, flags)
    return fits, fitted(fits, fits.resolve())


@pytest.mark.parametrize("name", OVERLAYS)
def test_every_overlay_sets_what_it_says_and_changes_the_outcome(name):
    text = Path(config_path(name)).read_text("utf-8")
    fits, before = base_of(
        *(text.partition("# For: ")[2].partition("\n")[0].split() or ["nf_resnet/digits"])
    )
    plain, changed = fits.resolve(), fits.resolve([f"--config={name}"])
    assert text.startswith("# ")
    assert holds(changed, yaml.safe_load(text))
    earlier = plain["trainer"]["callbacks"]
    assert changed["trainer"]["callbacks"][: len(earlier)] == earlier

    after = fitted(fits, changed)
    old, new = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (before, after))
    same_weights = old.keys() == new.keys() and all(old[key].equal(new[key]) for key in old)
    if name.endswith("plot_statistics"):
        assert same_weights
        assert (after / "figures/signal_propagation_mean_pixel_norm.png").exists()
    elif name.endswith(("history", "side_by_side")):
        assert same_weights
    elif name.endswith("test_time_augmentation"):
        assert same_weights
        assert scores(after)["val/loss"] != scores(before)["val/loss"]
    else:
        assert not same_weights
