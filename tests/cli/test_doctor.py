import itertools
import json
import math
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_tricks.cli import main
from lightning_tricks.data import ImageData
from lightning_tricks.experiments.doctor import fact_checks, probes, readings
from lightning_tricks.experiments.doctor.loader_checks import check_loaders
from tests.helpers import write_images

QUICK = "--trainer.accelerator cpu --trainer.precision 32"
TINY = "-c nf_resnet/digits --model.network.depth [1,1] --data.batch_size 32"
CANCER = "--model tests.cli.patients.Perceptron --data tests.cli.patients.Cancer"
EVERY_CHECK = {"counts", "balance", "duplicates", "augmentation", "initial loss", "signal"}
EVERY_CHECK |= {"overfitting", "learning rate"}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(probes, "SECONDS", math.inf)
    monkeypatch.setattr(readings, "MAX_SECONDS", math.inf)


@pytest.fixture
def no_time_for_probes(no_clock, monkeypatch):
    monkeypatch.setattr(probes, "SECONDS", 1e-12)


def doctor(flags, faults=()):
    """Run the command, require exactly these faults and their exit status, and return the rest."""
    command = f"doctor {flags} {QUICK}".split()
    if faults:
        with pytest.raises(SystemExit) as stop:
            main(command)
        # Python turns a message into status 1.
        assert stop.value.code == f"Found {len(faults)} fault(s): {', '.join(faults)}."
    else:
        main(command)
    rows = json.loads(max(Path("runs").glob("*/version_*/doctor.json")).read_text())
    assert [row["check"] for row in rows if row["status"] == "fault"] == list(faults)
    return {row["check"]: f"{row['status']}: {row['message']}" for row in rows}


def with_status(status, found):
    return {check for check, text in found.items() if text.startswith(status)}


def test_a_sound_config_passes_every_check():
    found = doctor(TINY)
    assert with_status("ok", found) == EVERY_CHECK - {"augmentation"}
    drawn = {path.stem for path in Path("runs").rglob("*.png")}
    assert drawn == {"augmented", "signal_propagation", "learning_rate"}


def test_a_gan_is_not_said_to_pass_what_does_not_apply(monkeypatch):
    monkeypatch.setattr(probes, "STEPS", 20)
    found = doctor("-c biggan/digits --data.batch_size 16")
    assert with_status("skipped", found) >= {"initial loss", "signal", "overfitting"}
    assert found["learning rate"] == "ok: The loss stays bounded for 20 steps."


def test_breast_cancer_has_no_leak(capsys):
    found = doctor(CANCER)
    assert found["duplicates"].startswith("ok: No val sample")
    assert found["balance"] == "ok: Class 0 has 173 examples and class 1 has 227."
    assert with_status("skipped", found) == {"augmentation", "initial loss"}
    assert "\nSKIPPED" in capsys.readouterr().out


def test_unscaled_features_show_the_planted_leak_and_no_other():
    found = doctor(f"{CANCER} --data.standardise false --data.copies 7", ["duplicates"])
    assert found["duplicates"].startswith("fault: 7 of 169 val samples leak")


def test_missing_values_are_named_and_no_rate_is_blamed():
    found = doctor(f"{CANCER} --data.holes 400", ["inputs", "initial loss", "signal"])
    assert "400 of 400 train samples hold NaN" in found["inputs"]
    assert with_status("skipped", found) >= {"overfitting", "learning rate"}


def test_a_model_that_cannot_learn_has_no_rate_to_approve():
    found = doctor(f"{CANCER} --model.detached true", ["overfitting"])
    assert found["learning rate"].startswith("skipped")


def test_steps_without_a_loss_are_no_nan():
    found = doctor("--model tests.cli.patients.Idle --data tests.cli.patients.Cancer")
    assert with_status("skipped", found) >= {"initial loss", "overfitting", "learning rate"}


@pytest.mark.usefixtures("no_time_for_probes")
def test_probes_that_ran_out_of_time_approve_nothing():
    assert with_status("skipped", doctor(CANCER)) >= {"overfitting", "learning rate"}


def test_the_rate_is_tried_on_a_body_that_thaws_late():
    Path("late.yaml").write_text(
        "trainer: {callbacks: [{class_path: lightning_tricks.callbacks.FineTuning, "
        "init_args: {start: 5}}]}"
    )
    assert doctor(f"{CANCER} -c late.yaml")["overfitting"] == doctor(CANCER)["overfitting"]


@pytest.mark.parametrize(
    ("flags", "duplicates"),
    [
        (
            "--model examples.tabular.project.Regressor --data examples.tabular.project.Diabetes",
            "ok: No val sample is also a training sample. Compared exactly: batch[0].",
        ),
        (
            "--model examples.segmentation.project.Segmenter --data tests.cli.patients.Shapes",
            "ok: No val sample is also a training sample. Compared as images: batch[0].",
        ),
    ],
)
def test_the_examples_are_sound(flags, duplicates):
    found = doctor(flags)
    assert found["duplicates"] == duplicates
    assert with_status("ok", found) >= {"overfitting", "learning rate"}


def test_the_language_model_example_is_sound_although_only_adapters_learn():
    pytest.importorskip("peft")
    project = "tests.cli.language_patient"
    found = doctor(f"--model {project}.AdaptedGPT --data {project}.Counting")
    # Three sequences in ten have no noise, and there are only sixteen of those.
    assert found["duplicates"].startswith("note")
    assert "Compared exactly: batch['input_ids']." in found["duplicates"]
    assert "of the weights train" in found["overfitting"]


@pytest.mark.usefixtures("no_time_for_probes")
def test_a_bad_initialisation_is_found():
    found = doctor(f"{TINY} --model.network.skip_init 300", ["initial loss", "signal"])
    assert "initialisation" in found["initial loss"]
    assert "explodes" in found["signal"]


def test_a_rate_that_is_far_too_high_is_found():
    found = doctor(f"{TINY} --model.optimizer.lr 10", ["overfitting", "learning rate"])
    assert "far too high" in found["learning rate"]


def write_photos():
    write_images(Path("photos"), {"train/a": 20, "train/b": 20, "val/a": 4, "val/b": 4}, (24, 24))
    Image.open("photos/train/b/7.png").save("photos/val/b/copy.jpg", quality=99)


@pytest.mark.usefixtures("no_time_for_probes")
@pytest.mark.parametrize("size", [24, "original"])
def test_leaked_and_unreadable_images_are_named(size):
    write_photos()
    flags = f"{TINY} --data.root photos --data.image_size {size} --data.num_workers 0"
    found = doctor(flags, ["duplicates"])
    assert found["duplicates"].startswith("fault: 1 of 9 val")
    assert "copy.jpg and" in found["duplicates"]
    assert found["duplicates"].endswith("7.png")
    Path("photos/val/a/0.png").write_text("no image")
    found = doctor(flags, ["unreadable files"])
    assert "0.png" in found["unreadable files"]
    assert with_status("ok", found) == set()


def test_a_large_streamed_set_says_that_it_missed_near_copies(monkeypatch):
    monkeypatch.setattr(fact_checks, "MAX_FILES", 10)
    write_photos()
    facts = ImageData("photos", memory_limit_gb=0).facts()
    found = {finding.check: finding for finding in fact_checks.check_facts(facts)}
    assert found["duplicates"].message == "No val image is identical to a training image."
    assert found["near duplicates"].status == "skipped"


def duplicates_in(train, val, test=None):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return train

        def val_dataloader(self):
            return val

    if test is not None:
        Data.test_dataloader = test
    found = [finding for finding in check_loaders(Data()) if finding.check == "duplicates"]
    return "\n".join(f"{finding.status}: {finding.message}" for finding in found)


def padded(rows):
    ids = pad_sequence([row for row, _ in rows], batch_first=True)
    return {"attention_mask": ids > 0, "input_ids": ids, "idx": torch.tensor([i for _, i in rows])}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Prefetcher:
    def __init__(self, rows):
        self.batches = list(DataLoader([(row[:4].float(), i) for row, i in rows], 8))

    def __iter__(self):
        return iter(self.batches)


LOADERS = {
    "padded": lambda rows: DataLoader(rows, 7, shuffle=True, drop_last=True, collate_fn=padded),
    "stream": lambda rows: DataLoader(Stream(rows), 7, collate_fn=padded),
    "time first": lambda rows: DataLoader(rows, 7, collate_fn=lambda r: padded(r)["input_ids"].T),
    "buckets": lambda rows: DataLoader(
        rows, batch_sampler=np.array_split(range(len(rows)), 5), collate_fn=padded
    ),
    "texts": lambda rows: DataLoader([{"text": str(row), "label": i} for row, i in rows], 7),
    "with an index": lambda rows: DataLoader([(row[:4], 0, i) for row, i in rows], 7),
    "numpy": lambda rows: DataLoader(rows, 7, collate_fn=lambda r: padded(r)["input_ids"].numpy()),
    "no DataLoader": Prefetcher,
    "two loaders": lambda rows: [LOADERS["padded"](rows[:15]), LOADERS["padded"](rows[15:])],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_token_ids_leak_only_if_they_are_equal(kind):
    loader = LOADERS[kind]
    rows = [torch.randint(1, 50_000, (4 + index % 9,)) for index in range(60)]
    # One token off by one is the same "image", and another text.
    rows += [torch.cat([row[:1] + 1, row[1:]]) for row in rows[:30]]
    train = loader(list(zip(rows[:60], itertools.count())))
    assert duplicates_in(train, loader(list(zip(rows[60:], itertools.count(60))))).startswith("ok")
    leaky = loader(list(zip(rows[57:], itertools.count(60))))
    assert duplicates_in(train, leaky).startswith("fault: 3 of 33 val samples leak")


def pairs(inputs):
    return DataLoader(TensorDataset(inputs, torch.zeros(len(inputs))), 16, shuffle=True)


def test_chance_is_told_from_oversampling_before_the_split():
    answers = torch.randint(2, (300, 6)).float()
    assert duplicates_in(pairs(answers[:200]), pairs(answers[200:])).startswith("note")
    oversampled = torch.randn(64, 6)[torch.randint(64, (300,))]
    assert duplicates_in(pairs(oversampled[:200]), pairs(oversampled[200:])).startswith("fault")


@pytest.mark.parametrize("channel_axis", [1, 3])
def test_images_with_one_background_are_no_twins_but_noisy_copies_are(channel_axis):
    images = 50 * torch.rand(3, 24, 24) + torch.rand(80, 3, 24, 24)
    images = images.movedim(1, channel_axis)
    assert duplicates_in(pairs(images[:60]), pairs(images[60:])).startswith("ok")
    held = images[58:] + 0.005 * torch.randn_like(images[58:])
    assert duplicates_in(pairs(images[:60]), pairs(held)).startswith("fault: 2 of 22")


def test_a_search_that_could_not_see_a_copy_is_skipped(monkeypatch):
    rows = torch.randn(40, 6)
    noisy = DataLoader(rows, 8, collate_fn=lambda r: torch.stack(r) + torch.randn(len(r), 6))
    opaque = DataLoader(rows, 8, collate_fn=lambda _: object())
    for train, val, reason in [
        (noisy, DataLoader(rows), "other samples on each pass"),
        (opaque, opaque, "cannot be told apart"),
        (pairs(rows), pairs(rows.repeat(1, 2)), "differ in form"),
        (pairs(rows), [], "gives no samples"),
    ]:
        found = duplicates_in(train, val)
        assert found.startswith("skipped")
        assert reason in found
    monkeypatch.setattr(readings, "MAX_SAMPLES", 30)
    endless = DataLoader(Stream(torch.randn(6) for _ in itertools.count()), 8)
    assert "skipped: None were seen, but only 30 train" in duplicates_in(endless, pairs(rows))


def test_the_test_split_is_checked_if_it_is_there():
    rows = torch.randn(60, 6)
    loaders = pairs(rows[:40]), pairs(rows[40:])
    assert "fault: 5 of 5 test samples" in duplicates_in(*loaders, lambda _: pairs(rows[:5]))
    missing = duplicates_in(*loaders, lambda _: np.load("test.npy"))
    assert "skipped: The test samples could not be read: FileNotFoundError" in missing
