"""What a dataset states of its images, splits and classes is followed, or else asked about."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from lightning_tricks.data import DetectionData
from tests.data.box_files import NAMES, coco, coco_content, images, names, voc, write, yolo
from tests.data.test_detection_doubts import labelled, numbers_in


def files_in():
    data = DetectionData(".", val_fraction=0)
    paths = [path for split in data.splits.values() for path in split.images]
    assert len(data.report.places["Left out, because the image is missing"]) == 1
    return sorted(Path(path).relative_to(Path.cwd()).as_posix() for path in paths)


@pytest.mark.parametrize("others", [["b"], ["b", "c"]])
@pytest.mark.parametrize(
    "annotate",
    [
        lambda: coco("boxes.json", range(3), prefix="a/x/"),
        lambda: coco("a/boxes.json", range(3)),
        lambda: voc("a/labels", range(3)),
    ],
)
def test_the_boxes_of_a_missing_image_go_to_no_namesake(annotate, others):
    images("a/x", [0, 2])
    for folder in others:
        images(f"{folder}/x", range(3))
    annotate()
    assert files_in() == ["a/x/0.png", "a/x/2.png"]


def test_a_missing_validation_image_is_not_annotated_twice():
    for split in "train", "val":
        images(split, [0, 1])
        coco(f"annotations/{split}.json", [0, 1])
    Path("val/1.png").unlink()
    assert files_in() == ["train/0.png", "train/1.png", "val/0.png"]


def test_a_coco_image_may_state_its_split():
    images("x", range(3))
    content = coco_content(range(3))
    for image, split in zip(content["images"], ["train", "val", "train"], strict=True):
        image["split"] = split
    write("boxes.json", json.dumps(content))
    assert numbers_in() == {"train": [0, 2], "val": [1]}


def test_a_moved_image_keeps_its_boxes():
    images("x", [0, 1])
    images("x/val", [2])
    coco("boxes.json", range(3), prefix="x/")
    assert numbers_in() == {"train": [0, 1], "val": [2]}


@pytest.mark.parametrize(
    "files",
    [
        {"autosplit_train.txt": "./x/0.png\n./x/1.png", "autosplit_val.txt": "./x/2.png"},
        {"train.txt": "0\n1", "pets_val.txt": "2", "val_log.txt": "0 0.5\n1 0.4"},
        {"splits.csv": "filename,split\n0.png,train\n1.png,Train\n2.png,valid"},
        {"splits.json": '{"train": ["0.png", "1.png"], "val": ["2.png"]}'},
        {"meta.tsv": "image\tis_valid\n0\tFalse\n1\tFalse\n2\tTrue"},
        {"val_labels.csv": "filename,class\n2.png,a", "val_log.csv": "epoch,loss\n0,.5\n1,.4"},
    ],
)
def test_a_stated_split_is_followed_unless_an_old_run_did_not_know_it(files):
    labelled(x=range(3))
    for name, text in files.items():
        write(name, text)
    assert numbers_in() == {"train": [0, 1], "val": [2]}
    old = DetectionData(".")
    old.load_state_dict({"classes": NAMES, "category_ids": [0, 1, 2]})
    assert "val" not in old.listing


def test_a_split_column_of_boxes_adds_to_the_names_of_files():
    images("x", range(3))
    header = "filename,class,xmin,ymin,xmax,ymax"
    write("train.csv", f"{header},split\n0.png,a,1,1,9,9,train\n1.png,a,1,1,9,9,val")
    assert numbers_in() == {"train": [0], "val": [1]}
    write("test.csv", f"{header}\n2.png,a,1,1,9,9")
    assert numbers_in() == {"train": [0], "val": [1], "test": [2]}


@pytest.mark.parametrize(
    "files",
    [
        {"a_train.txt": "0", "a_val.txt": "1", "b_train.txt": "1", "b_val.txt": "0"},
        {"val.txt": "1", "splits.csv": "file,split\n0.png,val\n1.png,train"},
        {"splits.csv": "file,split\n0.png,train\n1.png,fold1"},
    ],
)
def test_a_doubtful_split_needs_a_flag(files):
    labelled(x=range(2))
    for name, text in (files | {"mine.txt": "1"}).items():
        write(name, text)
    with pytest.raises(ValueError, match=r"--data\.lists"):
        numbers_in()
    assert numbers_in(lists={"val": "mine.txt"}) == {"train": [0], "val": [1]}


@pytest.mark.parametrize("path", ["classes.txt", "labels/classes.txt"])
def test_a_yaml_file_overrules_no_list_that_is_as_near(path):
    images("x", range(3))
    yolo("labels", range(3))
    write("data.yaml", f"names: {NAMES}")
    names(path)
    assert DetectionData(".").class_names == NAMES
    write(path, "\n".join(NAMES[::-1]))
    with pytest.raises(ValueError, match=r"data\.yaml and .*classes\.txt.*--data\.names"):
        numbers_in()
    assert DetectionData(".", names=path).class_names == NAMES[::-1]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("zoom", [1, 2])
def test_boxes_from_before_the_exif_rotation_are_named_and_can_be_turned(orientation, zoom):
    images("x", [1])
    voc("x", [1])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open("x/1.png") as image:
        stored = Image.fromarray(np.array(image).repeat(zoom, 0).repeat(zoom, 1))
    stored.save("x/1.png", exif=exif)
    with pytest.raises(ValueError, match=r"(?s)EXIF rotation.*rescale turns"):
        numbers_in()
    split = DetectionData(".", val_fraction=0, on_size_mismatch="rescale").splits["train"]
    with Image.open("x/1.png") as image:
        painted = ImageOps.exif_transpose(image).getbbox()
    assert tuple(split.target(0)["boxes"][0].tolist()) == painted
