"""No run is scored on what it trained on, whatever happens to the files or the flags."""

import io
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image

from lightning_tricks.data import DetectionData, ImageData
from lightning_tricks.data.sides import TRAIN, VAL, SplitSettings, sides_by_content
from lightning_tricks.data.split_names import SPLIT_NAMES, split_of

COUNT = 40


class Photos:
    """A dataset whose images carry their number in their colour."""

    def __init__(self, kind):
        self.kind = kind
        self.add(range(COUNT))

    def add(self, numbers, folder="set/train"):
        for number in numbers:
            path = Path(folder, "ab"[number % 2], f"{number:03}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), (number, 0, 0)).save(path)
            path.with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.5\n")

    def file(self, number):
        return Path("set/train", "ab"[number % 2], f"{number:03}.png")

    def remove(self, numbers):
        for number in numbers:
            self.file(number).unlink()
            self.file(number).with_suffix(".txt").unlink()

    def rename(self, number, stem):
        for path in self.file(number), self.file(number).with_suffix(".txt"):
            path.rename(path.with_stem(stem))

    def data(self, state=None, root="set", **options):
        options = {"val_fraction": 0.25, "batch_size": 64, "image_size": 32} | options
        if self.kind is DetectionData:
            options["augmentation"] = None
        data = self.kind(root, num_workers=0, **options)
        if state:
            data.load_state_dict(state)
        return data


@pytest.fixture(params=[ImageData, DetectionData])
def photos(request):
    return Photos(request.param)


def numbers(data, split):
    return {Image.open(path).getpixel((0, 0))[0] for path in data.splits[split].images}


def trained_state(data):
    data.setup("fit")
    data.train_dataloader()
    file = io.BytesIO()
    torch.save(data.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Watcher(LightningModule):
    """Notes the numbers of the images that it is given."""

    def __init__(self, asks_early=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.asks_early = asks_early
        self.seen = {"train": set(), "val": set()}

    def setup(self, stage):
        if self.asks_early:
            assert self.trainer.estimated_stepping_batches

    def note(self, split, images):
        if hasattr(self.trainer.datamodule, "format"):
            images = self.trainer.datamodule.format.to_pixels(images)
        self.seen[split] |= set(images[:, 0, 16, 16].mul(255).round().int().tolist())

    def training_step(self, batch):
        self.note("train", batch[0])
        return self.weight.square()

    def validation_step(self, batch):
        self.note("val", batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run(command, data, epochs=1, ckpt_path=None, save=None, asks_early=False):
    model = Watcher(asks_early)
    trainer = Trainer(accelerator="cpu", max_epochs=epochs, barebones=True)
    getattr(trainer, command)(model, datamodule=data, ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return model.seen


def test_other_images_move_no_image(photos):
    rng = np.random.default_rng(0)
    val = numbers(photos.data(), "val")
    untouched = set(range(COUNT))
    for step in range(5):
        removed, renamed = rng.choice(sorted(untouched), 2, replace=False).tolist()
        untouched -= {removed, renamed}
        photos.remove([removed])
        photos.rename(renamed, f"0-renamed-{step}")
        photos.add([COUNT + step])
        now = numbers(photos.data(), "val")
        assert now - {COUNT + step} == val - {removed}
        val = now
    Path("set").rename("moved")
    assert numbers(photos.data(root="moved"), "val") == val


def test_the_rule_meets_its_shares_and_ignores_order_labels_and_copies():
    rng = np.random.default_rng(0)
    keys = rng.integers(-(2**63), 2**63, 20_000)
    settings = SplitSettings(val_fraction=0.2, train_fraction=0.5)
    sides = sides_by_content(keys, keys % 3, settings, False)
    assert np.bincount(sides) / len(keys) == pytest.approx([0.2, 0.4, 0.4], abs=0.01)
    rows = rng.integers(len(keys), size=5000)
    assert (sides_by_content(keys[rows], rows % 7, settings, False) == sides[rows]).all()
    folds = [sides_by_content(keys, keys % 3, SplitSettings(fold=(i, 5)), False) for i in range(5)]
    assert ((np.array(folds) == VAL).sum(0) == 1).all()


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_a_tiny_set_validates_and_trains_every_class(fraction):
    labels = np.array([0, 1, 1, 2, 2, 2])
    for seed in range(20):
        settings = SplitSettings(fraction, seed, train_fraction=0.01)
        sides = sides_by_content(np.arange(6), labels, settings, False)
        assert set(labels[sides == TRAIN]) == {0, 1, 2}
        assert VAL in sides


def test_a_plain_trainer_keeps_the_sides_after_the_data_changed(photos):
    first = run("fit", photos.data(), save="first.ckpt")
    photos.add(range(COUNT, 2 * COUNT))
    for number in range(COUNT):
        Image.open(photos.file(number)).copy().save(photos.file(number), compress_level=0)
    scored = run("validate", photos.data(), ckpt_path="first.ckpt")["val"]
    assert scored & set(range(COUNT)) == first["val"]
    assert scored > first["val"]
    resumed = run("fit", photos.data(), 2, "first.ckpt")
    assert resumed == {"val": scored, "train": set(range(2 * COUNT)) - scored}


def test_changed_flags_leave_out_all_that_ever_trained(photos):
    first = run("fit", photos.data(val_fraction=0.5), save="first.ckpt")
    by_rule = numbers(photos.data(split_seed=1), "val")
    message = f"Left {len(by_rule & first['train'])} image.*split_seed was 0 and is now 1"
    with pytest.warns(UserWarning, match=message):
        second = run("fit", photos.data(split_seed=1), 2, "first.ckpt", save="second.ckpt")
    assert second["val"] == by_rule - first["train"]
    assert (
        run("validate", photos.data(split_seed=1), ckpt_path="second.ckpt")["val"] == second["val"]
    )
    with pytest.warns(UserWarning, match="Left"):
        third = run("validate", photos.data(val_fraction=0.9), ckpt_path="second.ckpt")
    assert not third["val"] & (first["train"] | second["train"])


@pytest.mark.filterwarnings("ignore:Left")
def test_a_loader_taken_before_the_state_came_is_not_scored(photos):
    first = run("fit", photos.data(val_fraction=0.5), save="first.ckpt")
    # Such a loader also keeps the normalisation from before, which the watcher has to undo.
    fixed = {"mean": [0], "std": [1]} if photos.kind is ImageData else {}
    data = photos.data(split_seed=1, **fixed)
    second = run("fit", data, 2, "first.ckpt", "second.ckpt", asks_early=True)
    third = run("validate", photos.data(val_fraction=0.9), ckpt_path="second.ckpt")
    assert not (second["val"] | third["val"]) & (first["train"] | second["train"])


def test_nothing_left_is_an_error_with_its_cause(photos):
    run("fit", photos.data(val_fraction=0), save="all.ckpt")
    for command in "validate", "fit":
        with pytest.raises(ValueError, match=r"none is left.*val_fraction was 0\.0"):
            run(command, photos.data(), 2, "all.ckpt")


def test_moved_files_are_left_out_but_the_runs_own_twins_stay(photos):
    photos.add([0, 100, 101], "set/val")
    state = trained_state(photos.data())
    photos.remove([1])
    photos.add([1], "set/val")
    photos.add([100])
    data = photos.data(state)
    assert numbers(data, "val") == {0, 100, 101}
    assert numbers(data, "train") == set(range(COUNT)) - {1}


def test_only_training_adds_to_the_record_and_no_dataset_is_needed(photos):
    state = trained_state(photos.data())
    photos.add(range(COUNT, COUNT + 9))
    data = photos.data(state, val_fraction=0.1)
    data.setup("validate")
    data.train_dataloader()
    shutil.rmtree("set")
    for each in data, photos.data(state):
        torch.testing.assert_close(each.state_dict()["split"]["trained"], state["split"]["trained"])
        assert each.state_dict()["split"]["settings"] == state["split"]["settings"]
    assert photos.data(state | {"split": None}).state_dict()["split"] is None


def test_an_unchanged_split_is_decoded_once(photos):
    state = trained_state(photos.data())
    data = photos.data()
    data.setup("fit")
    before = data.dataset("train")
    data.load_state_dict(state)
    data.load_state_dict(state)
    assert data.dataset("train") is before


def test_a_split_can_be_narrowed_by_keys(photos):
    data = photos.data(trained_state(photos.data()))
    keys = data.sample_keys("val")
    files = data.splits["val"].images
    assert not np.isin(keys, data.trained_keys()).any()
    data.keep_only("val", keys[::-2])
    assert data.splits["val"].images.tolist() == sorted(files[::-2])
    assert len(data.dataset("val")) == len(keys[::-2])
    data.keep_only("val", None)
    assert (data.sample_keys("val") == keys).all()


def test_a_test_root_needs_no_root_and_hides_no_training_image():
    photos = Photos(ImageData)
    first = photos.data()
    state = trained_state(first)
    val = first.sample_keys("val")
    Path("set/train").rename("other")
    assert (photos.data(state, "gone", test_root="other").sample_keys("test") == val).all()


def format_1(photos, **options):
    """Return the state that a run of format 1 left, and its validation images."""
    listed = [*range(0, COUNT, 2), *range(1, COUNT, 2)]
    order = np.random.RandomState(3).permutation(COUNT)
    if photos.kind is DetectionData:
        val = {listed[row] for row in range(COUNT) if order[row] < 10}
        state = {"classes": ["0"], "category_ids": [0]}
    else:
        shuffled = [listed[row] for row in order]
        val = {n for label in (0, 1) for n in [n for n in shuffled if n % 2 == label][:5]}
        red = np.array(sorted(set(listed) - val)) / 255
        state = {"classes": ["a", "b"], "channels": 3, "size": (32, 32)}
        state |= {"mean": [red.mean().item(), 0, 0], "std": [red.std().item(), 1, 1]} | options
    arguments = {"root": "set", "val_fraction": 0.25, "split_seed": 3} | options
    return state | {"split": {"format_1": {"arguments": arguments, "written_at": time.time()}}}, val


def bare(state):
    return {key: value for key, value in state.items() if key != "split"}


def test_format_1_keeps_its_split(photos):
    state, val = format_1(photos)
    assert numbers(photos.data(bare(state), split_seed=3), "val") == val
    flagged = photos.data(state, val_fraction=0.9)
    flagged.load_state_dict(bare(state))
    assert numbers(flagged, "val") <= val

    Path("set").rename("moved")
    assert photos.data(state).state_dict()["split"] == state["split"]
    recorded = trained_state(photos.data(state, "moved", split_seed=3))
    photos.add([100], "moved/train")
    assert numbers(photos.data(recorded, "moved", split_seed=3), "val") - {100} == val


@pytest.mark.parametrize(
    ("kind", "options", "sign"),
    [
        (ImageData, {}, "mean"),
        (ImageData, {"mean": [0.5], "std": [0.5]}, r"100\.png"),
        (DetectionData, {}, r"100\.png"),
    ],
)
def test_format_1_refuses_a_changed_dataset_but_can_be_tested(kind, options, sign):
    photos = Photos(kind)
    state, _ = format_1(photos, **options)
    photos.add([100])
    os.utime(photos.file(100), (time.time() + 9,) * 2)
    photos.add([200, 201], "set/test")
    data = photos.data(state, split_seed=3)
    with pytest.raises(ValueError, match=f"has changed.*{sign}"):
        data.val_dataloader()
    assert len(data.test_dataloader().dataset) == 2
    photos.add([202], "set/val")
    assert numbers(photos.data(state), "val") == {202}


def test_copies_that_format_1_parted_stay_parted():
    photos = Photos(DetectionData)
    state, val = format_1(photos)
    trained = min(set(range(COUNT)) - val)
    shutil.copy(photos.file(trained), photos.file(min(val)))
    state["split"]["format_1"]["written_at"] = None
    files = photos.data(state, split_seed=3).splits["val"].images
    assert {int(Path(file).stem) for file in files} == val


def test_a_huge_batch_is_refused_before_decoding(photos):
    with pytest.raises(ValueError, match="Lower image_size or batch_size"):
        photos.data(image_size=8192).setup("fit")


def test_a_damaged_state_is_refused(photos):
    state = trained_state(photos.data())
    split = state["split"]
    endless = torch.zeros(1, dtype=torch.int64).expand(2**40)
    changes = [
        {"classes": 10**12},
        {"split": "text"},
        {"split": split | {"val": {"keys": endless, "paths": endless}}},
        {"split": split | {"settings": {"fold": [1]}}},
        {"split": {"format_1": {"arguments": {"val_fraction": "half"}}}},
    ]
    if photos.kind is ImageData:
        changes += [{"size": (10**6, 10**6)}, {"channels": 10**12}, {"mean": "red"}]
    for change in changes:
        with pytest.raises(ValueError, match=r"stored|limit"):
            photos.data(state | change)


def test_each_name_of_a_split_is_recognised():
    for split, words in SPLIT_NAMES.items():
        assert {split_of(word) for word in words} == {split}
