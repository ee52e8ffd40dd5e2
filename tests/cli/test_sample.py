import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.experiments.sample import SavedGenerator
from lightning_tricks.tasks import GAN
from tests.cli.test_commands import QUICK, run, summary
from tests.helpers import write_images
from tests.networks.biggan_reference import random_checkpoint

RUN = Path("runs/biggan-digits/version_0")
LAST = RUN / "checkpoints/last.ckpt"
FIT = f"fit -c biggan/digits {QUICK} --model.generator.width 2 --model.discriminator.width 2"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("gan")
    write_images(root / "photos", {"$x$": 20, "a:b": 20, "dög": 20})
    places = f"--data.root {root}/photos --trainer.default_root_dir {root}/runs"
    run(f"{FIT} {places} --trainer.max_steps 3 --data.val_fraction 0.6")
    return root / LAST


def pixels(path):
    return np.asarray(Image.open(path))


def test_a_short_run_learns_the_digits():
    run(f"fit -c biggan/digits {QUICK} --trainer.max_steps 400")
    judge = LogisticRegression(max_iter=2000).fit(*load_digits(return_X_y=True))
    labels = torch.arange(200) % 10
    images = GAN.load_from_checkpoint(LAST).sample(labels, truncation=1.0)
    assert judge.score((images.flatten(1) + 1) * 8, labels) > 0.8
    assert summary(RUN)["val/variety"] > 0.5
    figures = {path.stem for path in RUN.glob("figures/*.png")}
    assert figures == {"samples", "singular_values", "learning_curves"}


def test_files_depend_only_on_seed_class_and_truncation(checkpoint):
    sample = f"sample --ckpt_path {checkpoint} --truncation 0.5"
    run(f"{sample} --count 40 --output all")
    run(f"{sample} --classes dög --seed 35 --count 1 --output one")
    assert sorted(path.name for path in Path("all").iterdir()) == ["0_$x$", "1_a_b", "2_dög"]
    name = "2_dög/seed_35_truncation_0.5.png"
    image = to_bytes(GAN.load_from_checkpoint(checkpoint).sample([2], 0.5, 35), black=-1)[
        0
    ].permute(1, 2, 0)
    assert np.array_equal(pixels(f"one/{name}"), pixels(f"all/{name}"))
    # The command computes in half precision where the hardware has it.
    assert np.abs(pixels(f"all/{name}") - image.int().numpy()).mean() < 2


def test_an_interpolation_ends_on_plain_samples(checkpoint):
    saved = SavedGenerator(checkpoint)
    plain = saved.grid([0, 2], [5, 6], 1.0).int()
    across, along = (saved.interpolation(labels, [5], 4, 1.0)[0].int() for labels in ([0, 2], [2]))
    torch.testing.assert_close(across[[0, -1]], plain[:, 0], atol=1, rtol=0)
    torch.testing.assert_close(along[[0, -1]], plain[1], atol=1, rtol=0)
    run(f"sample --ckpt_path {checkpoint} --interpolate 5 --count 2")
    assert pixels("samples.png").shape[0] == 4 * 66


def test_a_sweep_draws_its_curve_on_which_variety_falls(checkpoint):
    run(f"sample --ckpt_path {checkpoint} --sweep 0.02 99 --output out/sweep.png")
    low, high = json.loads(Path("out/sweep_curve.json").read_text())["rows"]
    assert low["variety"] < high["variety"]
    logged = summary(checkpoint.parents[1])["val/frechet_random_conv"]
    assert high["frechet_random_conv"] == pytest.approx(logged, rel=1e-4)
    assert {path.name for path in Path("out").glob("*.png")} == {"sweep.png", "sweep_curve.png"}


def test_the_authors_files_are_sampled_too():
    torch.save(random_checkpoint(), "G_ema.pth")
    run("sample --ckpt_path G_ema.pth --classes 4 1 --sweep 0.5 1 2")
    assert pixels("samples.png").shape[0] == 2 * 66 + 26


@pytest.mark.parametrize("folder", [".", "train", "faces"])
def test_an_unlabelled_folder_trains_and_its_checkpoint_is_enough(tmp_path, folder):
    write_images(tmp_path / "photos", {folder: 30})
    run(f"{FIT} --data.root photos --trainer.max_steps 2 --model.generator.resolution 16")
    shutil.rmtree("photos")
    run(f"sample --ckpt_path {LAST} --output out")
    assert [pixels(path).shape for path in Path("out").rglob("*.png")] == [(16, 16, 3)] * 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--classes dog", "no class 'dog'. Give a name, such as dög"),
        ("--classes 3", "a number below 3"),
        ("--truncation 0", "truncation must be positive"),
        ("--sweep 1 nan", "truncation must be positive"),
        ("--seed -1", "A seed must be from 0"),
        ("--count 0", "at least 1"),
        ("--count 100000", "Make --output a folder"),
        ("--output x.jpg", "must be a .png file or a folder"),
    ],
)
def test_mistakes_end_in_a_message(checkpoint, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(f"sample --ckpt_path {checkpoint} {flags}")
