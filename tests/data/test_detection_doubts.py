"""What must never train, and the readings at which detection stops to ask."""

import json
import logging
import sys
from pathlib import Path

import pytest

from lightning_tricks.data import DetectionData
from tests.data.box_files import coco, coco_content, images, write, yolo


def labelled(**folders):
    for folder, numbers in folders.items():
        images(folder, numbers)
        yolo(folder, numbers)


def numbers_in(**options):
    splits = DetectionData(".", val_fraction=0, **options).splits
    return {
        name: sorted(int(Path(path).stem) for path in split.images)
        for name, split in splits.items()
    }


@pytest.mark.parametrize(
    ("folder", "split"),
    [
        ("eval", "val"),
        ("dev", "val"),
        ("minival", "val"),
        ("holdout", "test"),
        ("test-dev", "test"),
    ],
)
def test_a_held_out_folder_never_trains(folder, split):
    labelled(**{"train": [0, 1], folder: [2]})
    assert numbers_in() == {"train": [0, 1], split: [2]}


def test_a_vague_name_yields_to_a_plain_one_and_holds_out_no_whole_dataset():
    labelled(dev=[0])
    assert numbers_in() == {"train": [0]}
    labelled(photos=[1], val=[2])
    assert numbers_in() == {"train": [1], "val": [2]}


@pytest.mark.parametrize(
    ("file", "text"), [("val.txt", "1"), ("data.yaml", "names: [a, b, c]\ntrain: x\nval: x/v")]
)
def test_a_test_folder_that_the_lists_omit_does_not_train(file, text):
    labelled(**{"x": [0], "x/v": [1], "x/test": [2]})
    write(file, text)
    found = numbers_in()
    assert (found["train"], found["val"]) == ([0], [1])


def test_only_what_a_training_list_names_trains():
    labelled(x=range(4))
    write("train.txt", "x/0.png\nx/2.png")
    assert numbers_in() == {"train": [0, 2]}


def test_an_unknown_folder_beside_train_needs_a_flag_unless_an_old_run_trained_on_it():
    labelled(train=[0, 1], unseen=[2])
    with pytest.raises(ValueError, match=r"beside it unseen.*--data\.annotations"):
        numbers_in()
    assert numbers_in(annotations={"train": ".", "val": "unseen"}) == {"train": [0, 1], "val": [2]}
    data = DetectionData(".", val_fraction=0, annotations={"train": "."})
    data.train_dataloader()
    restored = DetectionData(".", val_fraction=0)
    restored.load_state_dict(data.state_dict())
    assert restored.image_ids(["unseen/2.png"]) == [2]
    with pytest.raises(ValueError, match="beside it unseen"):
        restored.setup("fit")
    state = {key: data.state_dict()[key] for key in ("classes", "category_ids", "split")}
    for _ in "opened", "resumed":
        restored = DetectionData(".", val_fraction=0)
        restored.load_state_dict(state)
        assert len(restored.splits["train"]) == 3
        state = restored.state_dict()


@pytest.mark.parametrize(
    "text",
    [
        *("", "{}", '{"images": [{"id"', json.dumps(coco_content([]))),
        json.dumps({key: coco_content([2])[key] for key in ("images", "annotations")}),
        json.dumps({key: coco_content([2])[key] for key in ("images", "categories")}),
    ],
)
@pytest.mark.parametrize("name", ["{}.json", "{}/_annotations.coco.json"])
def test_an_empty_or_incomplete_validation_file_stops(name, text):
    images("x", range(3))
    coco(name.format("train"), [0, 1])
    write(name.format("val"), text)
    with pytest.raises(ValueError, match=rf"{name.format('val')}.*--data\.annotations"):
        numbers_in()
    assert numbers_in(annotations=name.format("train")) == {"train": [0, 1]}


def test_an_empty_validation_list_stops_and_an_unlabelled_test_set_does_not():
    images("x", range(3))
    coco("boxes/a.json", [0, 1])
    write("train.txt", "0\n1")
    write("test.txt", "2")
    write("val.txt", "\n")
    with pytest.raises(ValueError, match=r"val\.txt.*--data\.lists"):
        numbers_in()
    assert numbers_in(lists={"train": "train.txt"}) == {"train": [0, 1]}
    Path("val.txt").unlink()
    assert numbers_in() == {"train": [0, 1]}


def test_a_half_labelled_folder_needs_a_flag():
    images("x", range(10))
    yolo("x", [1, 2])
    with pytest.raises(ValueError, match=r"8 images.*--data\.unlabelled"):
        numbers_in()
    assert numbers_in(unlabelled="skip") == {"train": [1, 2]}
    assert numbers_in(unlabelled="background") == {"train": list(range(10))}


def test_links_and_our_own_pictures_add_no_training_image():
    labelled(train=[0, 1], val=[2])
    yolo("train", [2])
    Path("train/2.png").symlink_to("../val/2.png")
    Path("train/again").symlink_to(".")
    Path("train/0.png.boxes.jpg").write_bytes(Path("train/0.png").read_bytes())
    assert numbers_in() == {"train": [0, 1], "val": [2]}


def test_a_label_without_its_image_does_not_take_a_namesake_from_another_split():
    labelled(train=[0, 1], val=[1, 2])
    Path("train/1.png").unlink()
    assert numbers_in() == {"train": [0], "val": [1, 2]}


def test_the_work_grows_as_the_number_of_folders_with_the_same_names():
    def calls(clips):
        labelled(**{f"{clips}/clip{clip}": [0] for clip in range(clips)})
        for clip in range(clips):
            write(f"{clips}/clip{clip}/classes.txt", "a")
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert len(DetectionData(str(clips), val_fraction=0).splits["train"]) == clips
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)
    assert calls(120) < 4.4 * calls(30)


def test_fit_is_told_how_the_data_was_read(caplog):
    images("x", range(5))
    coco("train.json", range(3))
    coco("val.json", [3])
    with caplog.at_level(logging.INFO), pytest.warns(UserWarning, match=r"4\.png"):
        DetectionData(".", image_size=(32, 64)).setup("fit")
    assert caplog.messages[-1].splitlines() == [
        "Data in .: COCO JSON, 5 boxes",
        "  train    3 image(s), from train.json",
        "  val      1 image(s), from val.json",
        "  classes  3: ant, bée, cat",
        "  size     64x32, colour, resized by letterbox",
        "  Left out, because there is no annotation: 1",
    ]
