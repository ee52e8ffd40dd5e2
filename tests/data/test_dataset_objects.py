import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_tricks import Run
from lightning_tricks.data import ImageData
from lightning_tricks.networks import MLP
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer, write_images

PIXELS = torch.randint(256, (24, 3, 6, 6), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(24) % 3


def everything(loader):
    images, labels = zip(*loader, strict=True)
    return torch.cat(images), torch.cat(labels)


@pytest.mark.parametrize("memory_limit_gb", [2, 0])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS / 255, PIXELS.permute(0, 2, 3, 1).float()])
def test_a_tensor_dataset_gives_its_own_pixels(pixels, memory_limit_gb):
    dataset = TensorDataset(pixels, LABELS)
    splits = {"train": Subset(dataset, range(12)), "validation": Subset(dataset, range(12, 24))}
    data = ImageData(splits, mean=[0], std=[1], memory_limit_gb=memory_limit_gb, num_workers=0)
    expected = PIXELS[12:] / 255, LABELS[12:]
    torch.testing.assert_close(everything(data.val_dataloader()), expected)


def test_a_datasets_own_normalisation_also_serves_new_files(tmp_path):
    write_images(tmp_path, {"a": 3, "b": 3})
    steps = [transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])]
    dataset = ImageFolder(tmp_path, transforms.Compose(steps))
    data = ImageData({"train": dataset, "test": dataset})
    expected = torch.stack([image for image, _ in dataset])
    assert data.class_names == ["a", "b"]
    torch.testing.assert_close(everything(data.test_dataloader())[0], expected)
    torch.testing.assert_close(everything(data.unlabelled_dataloader(tmp_path)[1])[0], expected)
    with pytest.raises(ValueError, match="Let it return bytes"):
        ImageData(TensorDataset(torch.randn(4, 3, 6, 6), LABELS[:4])).setup("fit")


def test_a_datasets_augmentation_stays_random_and_moves_no_image(tmp_path):
    dataset = ImageFolder(write_images(tmp_path, {"a": 9, "b": 9}), transforms.RandomCrop(6))
    data = ImageData(dataset, val_fraction=0.3, num_workers=0)
    with pytest.warns(UserWarning, match="random transforms"):
        data.setup("fit")
    assert not torch.equal(data.dataset("train")[0][0], data.dataset("train")[0][0])
    again = ImageData(dataset, val_fraction=0.3)
    assert again.splits["val"].images.tolist() == data.splits["val"].images.tolist()


def test_a_run_on_a_dataset_object_asks_for_it_again():
    dataset = TensorDataset(PIXELS, LABELS)
    data = ImageData(dataset, val_fraction=0.3)
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Classifier(MLP(image_shape=[3, 6, 6], num_classes=3)), data)
    trainer.save_checkpoint("a.ckpt")
    stored = Run.open("a.ckpt").data
    assert stored.format == data.format
    with pytest.raises(FileNotFoundError, match=r"was a TensorDataset.*Pass it again"):
        stored.val_dataloader()
    given = ImageData.load_from_checkpoint("a.ckpt", root=dataset)
    assert given.sample_keys("val").tolist() == data.sample_keys("val").tolist()


def test_vectors_of_labels_are_several_labels():
    marks = torch.tensor([[1.0, 1, 0], [0, 0, 0], [0, 1, 1]]).repeat(8, 1)
    dataset = TensorDataset(PIXELS, marks)
    data = ImageData({"train": dataset, "test": dataset})
    torch.testing.assert_close(everything(data.test_dataloader())[1], marks)
    with pytest.raises(ValueError, match="Use MultiLabelClassifier"):
        make_trainer().fit(Classifier(nn.Linear(1, 1)), data)


@pytest.mark.parametrize("form", ["object", "saved", "parquet", "named"])
@pytest.mark.filterwarnings("ignore:In .*:UserWarning")
def test_a_hugging_face_dataset_equals_its_folder(tmp_path, monkeypatch, form):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    root = write_images(tmp_path / "set", {"a": 10, "b": 10})
    files = [{"bytes": path.read_bytes(), "path": None} for path in sorted(root.glob("*/*"))]
    columns = {"img": [*files, {"bytes": b"broken", "path": None}], "kind": [0] * 10 + [1] * 11}
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["a", "b"]))
    train = datasets.Dataset.from_dict(columns, features)
    unlabelled = datasets.Dataset.from_dict({"img": files[:1], "kind": [-1]}, features)
    source = datasets.DatasetDict(train=train, test=unlabelled)
    if form == "saved":
        source.save_to_disk(source := str(tmp_path / "saved"))
    elif form != "object":
        train.to_parquet(tmp_path / "clone/data/train-00000-of-00001.parquet")
        source = ("hf:" if form == "named" else "") + str(tmp_path / "clone")
    data = ImageData(source, val_fraction=0.3)
    data.setup("fit")
    folder = ImageData(root, val_fraction=0.3)
    assert (data.class_names, data.class_counts) == (["a", "b"], folder.class_counts)
    assert not data.has_split("test")
    torch.testing.assert_close(*(everything(own.val_dataloader()) for own in (data, folder)))


def test_a_hugging_face_list_of_labels_holds_positions():
    datasets = pytest.importorskip("datasets")
    labels = datasets.Sequence(datasets.ClassLabel(names=["a", "b", "c"]))
    columns = {"image": [Image.new("L", (4, 4), n) for n in (0, 9)], "labels": [[0, 1], [1, 0]]}
    features = datasets.Features(image=datasets.Image(), labels=labels)
    data = ImageData(datasets.Dataset.from_dict(columns, features), val_fraction=0)
    assert np.array_equal(data.listed("train").labels, [[1, 1, 0], [1, 1, 0]])


def test_joined_datasets_are_matched_by_the_names_of_their_classes(tmp_path):
    first = ImageFolder(write_images(tmp_path / "first", {"cat": 1, "dog": 1}))
    second = ImageFolder(write_images(tmp_path / "second", {"dog": 1, "pig": 1}))
    data = ImageData(Subset(first + second, [3, 2, 1, 0]), val_fraction=0)
    assert data.class_names == ["cat", "dog", "pig"]
    assert data.listed("train").labels.tolist() == [2, 1, 1, 0]
