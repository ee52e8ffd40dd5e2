import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from lightning_tricks.data import ImageData
from lightning_tricks.data.decoding import read_image
from lightning_tricks.data.labelled import LabelledImages
from tests.helpers import write_images


def everything(loader):
    images, labels = zip(*loader, strict=True)
    return torch.cat(images), torch.cat(labels)


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_mnist(folder, suffix=""):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 5, 5), dtype=np.uint8)
    for split in "train", "t10k":
        write_idx(folder / f"{split}-images-idx3-ubyte{suffix}", pixels)
        write_idx(folder / f"{split}-labels-idx1-ubyte{suffix}", np.arange(30, dtype=np.uint8) % 10)
    return pixels


def test_digits_are_normalised_contiguous_floats():
    images, labels = everything(ImageData("digits").train_dataloader())
    assert (images.dtype, labels.dtype, images.shape[1:]) == (torch.float32, torch.int64, (1, 8, 8))
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_splits_are_found_and_labelled_by_name(tmp_path, name):
    write_images(tmp_path, {"train/a": 3, "train/b": 3, f"{name}/b": 2, "test/a": 1, "test/b": 4})
    data = ImageData(tmp_path)
    assert (data.class_names, data.class_counts) == (["a", "b"], [3, 3])
    assert everything(data.val_dataloader())[1].tolist() == [1, 1]
    assert everything(data.test_dataloader())[1].tolist() == [0, 1, 1, 1, 1]


def test_validation_comes_from_training_never_from_test(tmp_path):
    write_images(tmp_path, {"train/a": 20, "train/b": 10, "test/a": 2, "test/b": 2})
    val = ImageData(tmp_path, val_fraction=0.2).splits["val"]
    assert val.labels.tolist() == [0, 0, 0, 1, 1]
    assert {Path(path).parents[1].name for path in val.images} == {"train"}
    torch.manual_seed(1)
    assert (ImageData(tmp_path, val_fraction=0.2).splits["val"].images == val.images).all()


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0.01, 0.99))
def test_holding_out_partitions_each_class(counts, fraction):
    labels = np.repeat(np.arange(len(counts)), counts)
    split = LabelledImages(np.arange(len(labels)), labels, list("abcdef"))
    train, val = split.hold_out(fraction, seed=0)
    assert sorted([*train.images, *val.images]) == list(split.images)
    for label, count in enumerate(counts):
        assert label in train.labels
        assert abs((val.labels == label).sum() - fraction * count) <= 1


def test_a_class_may_be_called_train(tmp_path):
    assert ImageData(write_images(tmp_path, {"bus": 2, "train": 2})).class_names == ["bus", "train"]


def test_stray_files_are_ignored_and_nothing_is_written(tmp_path):
    write_images(tmp_path, {"a": 2, "b/nested": 2, ".ipynb_checkpoints": 1}, suffix=".JPG")
    for stray in ".DS_Store", "a/.DS_Store", "a/._0.JPG", "a/Thumbs.db", "labels.txt":
        (tmp_path / stray).write_bytes(b"not an image")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    data = ImageData(tmp_path, val_fraction=0)
    data.setup("fit")
    assert (data.class_names, data.class_counts) == (["a", "b"], [2, 2])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_one_colour_image_makes_the_set_rgb(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("L", (9, 7)).save(tmp_path / name / "grey.png")
    assert (ImageData(tmp_path).format.channels, ImageData(tmp_path).format.size) == (1, (7, 9))
    Image.new("RGB", (30, 20)).save(tmp_path / "b/z.png")
    data = ImageData(tmp_path, val_fraction=0)
    assert everything(data.train_dataloader())[0].shape == (3, 3, 7, 7)


@pytest.mark.parametrize("memory_limit_gb", [2, 0])
def test_one_bad_file_costs_one_file(tmp_path, memory_limit_gb):
    root = write_images(tmp_path / "set", {"a": 20, "b": 20}, (64, 64), ".jpg")
    clean = ImageData(root, val_fraction=0.3).splits
    whole = (root / "a/0.jpg").read_bytes()
    (root / "a/00_cut.jpg").write_bytes(whole[: len(whole) // 3])
    (root / "b/empty.png").touch()
    data = ImageData(root, val_fraction=0.3, memory_limit_gb=memory_limit_gb, num_workers=0)
    with pytest.warns(UserWarning, match=r"(?s)cannot be read \(2\)") as caught:
        data.setup("fit")
    assert all(name in str(caught[0].message) for name in ("00_cut.jpg", "empty.png"))
    for name, split in clean.items():
        assert data.splits[name].images.tolist() == split.images.tolist()
        assert len(data.dataset(name)) == len(data.sample_keys(name)) == len(split)
    with pytest.warns(UserWarning, match=r"00_cut\.jpg"):
        files, loader = data.unlabelled_dataloader(root / "a")
    images = data.format.to_pixels(everything(loader)[0]) * 255
    assert len(files) == 20
    torch.testing.assert_close(
        images, torch.stack([read_image(f, 3, None) for f in files]).float(), atol=0.01, rtol=0
    )


def test_many_bad_files_are_an_error_before_training(tmp_path):
    write_images(tmp_path, {"a": 20, "b": 20})
    for number in range(6):
        (tmp_path / f"a/page{number}.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"(?s)6 image.*page0\.png: it is not an image"):
        ImageData(tmp_path, val_fraction=0).setup("fit")


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 2, "b": 0}, "No images in .*b"),
        ({"train/a": 2, "train/b": 2, "test/c": 1}, "no class 'c'"),
        ({"val/a": 2, "test/a": 1}, "no folder called train"),
        ({"train/a": 2, "val/a": 1, "valid/a": 1}, "could be the val split"),
        ({"train/a": 2, "bus": 2}, "looks like a split"),
        ({"wrapper/a": 2, "wrapper/b": 2}, "only one class, 'wrapper'"),
        ({".": 2}, "no class folders"),
    ],
)
def test_faulty_layouts_are_named(tmp_path, counts, message):
    with pytest.raises(ValueError, match=message):
        ImageData(write_images(tmp_path, counts)).setup("fit")


def test_streaming_through_workers_gives_the_same_batches(tmp_path):
    write_images(tmp_path, {"a": 10, "b": 10}, (20, 30))
    options = {"image_size": 8, "val_fraction": 0.5, "batch_size": 4}
    streamed = ImageData(tmp_path, memory_limit_gb=0, num_workers=1, **options)
    assert not isinstance(streamed.dataset("val").images, torch.Tensor)
    torch.testing.assert_close(
        everything(streamed.val_dataloader()),
        everything(ImageData(tmp_path, **options).val_dataloader()),
    )


def test_transforms_match_torchvision_and_normalise_once(tmp_path):
    write_images(tmp_path, {"train/a": 1, "train/b": 1, "val/a": 1}, (20, 30))
    steps = [
        v2.Resize(10),
        v2.CenterCrop(8),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.1, 0.2, 0.3], [0.5, 0.6, 0.7]),
    ]
    data = ImageData(tmp_path, image_size="original", eval_transforms=steps, num_workers=0)
    expected = v2.Compose([v2.ToImage(), *steps])(Image.open(tmp_path / "val/a/0.png"))
    torch.testing.assert_close(everything(data.val_dataloader())[0][0], expected.data)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read(tmp_path, suffix):
    pixels = write_mnist(tmp_path, suffix)
    images, labels = everything(ImageData(tmp_path, mean=[0], std=[1]).test_dataloader())
    torch.testing.assert_close(images[:, 0], torch.from_numpy(pixels) / 255)
    assert labels.tolist() == list(range(10)) * 3


def test_a_short_idx_file_is_named(tmp_path):
    write_mnist(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="train-images-idx3-ubyte is not a whole idx file"):
        ImageData(tmp_path).setup("fit")


def test_a_torchvision_set_is_read_by_name_from_its_cache(tmp_path):
    write_mnist(tmp_path / "FashionMNIST/raw")
    data = ImageData("fashion_mnist", download_dir=tmp_path)
    assert data.class_names[1] == "Trouser"
    assert everything(data.test_dataloader())[0].shape == (30, 1, 5, 5)


def test_a_restored_format_decides_labels_and_scale(tmp_path):
    trained = ImageData(write_images(tmp_path / "first", {"a": 4, "b": 4, "c": 4}))
    other = write_images(tmp_path / "second", {"b": 1, "c": 1}, (30, 30))
    data = ImageData(other, test_root=other)
    data.setup("fit")
    data.load_state_dict(trained.state_dict())
    images, labels = everything(data.test_dataloader())
    assert (images.shape, labels.tolist(), data.format) == ((2, 3, 12, 12), [1, 2], trained.format)
