import json
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from lightning_tricks.data import DetectionData
from tests.data.box_files import (
    NAMES,
    boxes_of,
    coco,
    coco_content,
    images,
    names,
    read_back,
    voc,
    write,
    yolo,
)

TRAIN, VAL, ALL = range(4), range(4, 7), range(7)
SPLITS = {"train": TRAIN, "val": VAL}


def from_zero(number):
    """Splits that are numbered apart have files of the same names."""
    return str(number % 4)


def add_unrelated_files():
    write("calibration.yml", "%YAML:1.0\n---\nimage_width: 640\n")
    write("jobs.yaml", "a: 1\n---\nb: 2\n")
    write("author.json", '{"author": "Müller"}', "cp1252")
    write("eval_results.json", '{"images": 7, "map": 0.3}')
    write("eval.json", '{"map": 0.3}')
    write("project.xml", "<project>a & b")
    write("scores.csv", "é;b", "cp1252")
    write("eval.txt", "loss 0.3")
    write("captions/1.txt", "A photo of 2 ants")
    images("runs/detect/predict", [1])
    yolo("runs/detect/predict/labels", [1])


def coco_2017():
    for split, numbers in SPLITS.items():
        images(f"{split}2017", numbers)
        coco(f"annotations/instances_{split}2017.json", numbers)
        coco(f"annotations/person_keypoints_{split}2017.json", numbers)


def coco_beside_images():
    for split, numbers in {"train": TRAIN, "valid": VAL}.items():
        images(split, numbers, from_zero)
        coco(f"{split}/_annotations.coco.json", numbers, name=from_zero)


def coco_with_foreign_paths():
    images("pictures", ALL)
    for split, numbers in SPLITS.items():
        coco(f"{split}.json", numbers, prefix="C:\\Users\\x\\")
    coco("trainval.json", ALL)
    write("notes.json", '{"images": 7}')


def coco_with_same_names():
    for split, numbers in SPLITS.items():
        images(f"images/{split}", numbers, from_zero)
        coco(f"annotations/{split}.json", numbers, name=from_zero)


def voc_devkit():
    images("VOC2012/JPEGImages", ALL)
    for masks in "SegmentationClass", "SegmentationObject":
        images(f"VOC2012/{masks}", [1, 5])
    voc("VOC2012/Annotations", ALL)
    for name, numbers in (SPLITS | {"trainval": ALL, "ant_train": VAL}).items():
        write(f"VOC2012/ImageSets/Main/{name}.txt", "".join(f"{n}\r\n" for n in numbers))
    write("VOC2012/ImageSets/Segmentation/val.txt", "1\n")


def voc_beside_images():
    for split, numbers in {"Training": TRAIN, "ValidationSet": VAL}.items():
        images(split, numbers, from_zero)
        voc(split, numbers, from_zero)


def yolo_by_kind():
    for split, numbers in SPLITS.items():
        images(f"images/{split}", numbers, from_zero)
        yolo(f"labels/{split}", numbers, from_zero)
    images("runs/detect", [9], "plot{}".format)
    write("data.yaml", "path: ../elsewhere\ntrain: images/train\nval: images/val\nnames:\n"
          + "".join(f"  {label}: {name}\n" for label, name in enumerate(NAMES)))  # fmt: skip


def yolo_with_unnamed_splits():
    for folder, numbers in {"a": TRAIN, "b": VAL}.items():
        images(f"{folder}/photos", numbers, from_zero)
        yolo(f"{folder}/boxes", numbers, from_zero)
    write("set.yml", f"train: ../a/photos\nval: [/home/x/b/photos]\nnames: {json.dumps(NAMES)}")


def yolo_for_darknet():
    dotted = "im.{}_jpg.rf".format
    images("obj", ALL, dotted)
    yolo("obj", ALL, dotted)
    names("obj.names")
    for split, numbers in {"train": TRAIN, "valid": VAL}.items():
        write(f"{split}.txt", "".join(f"data/obj/{dotted(n)}.png\n" for n in numbers))


def yolo_from_label_studio():
    accented = "0a1b2c3d-écran {}".format
    for split, numbers in SPLITS.items():
        images(f"{split}/images", numbers, accented)
        yolo(f"{split}/labels", numbers, lambda number: quote(accented(number)))
    names("classes.txt")
    write("notes.json", '{"categories": [], "info": {}}')


def yolo_with_a_list_of_classes_in_each_folder():
    for split, numbers in SPLITS.items():
        images(split, numbers)
        yolo(split, numbers)
    for path in Path("val").glob("*.txt"):
        rows = path.read_text().splitlines()
        write(path, "\n".join(f"{2 - int(row[0])}{row[1:]}" for row in rows))
    names("train/classes.txt")
    write("val/classes.txt", "\n".join(NAMES[::-1]))


def coco_from_roboflow():
    odd = "{}_png.rf.0a1b".format
    for split, numbers in {"train": TRAIN, "valid": VAL}.items():
        images(split, numbers, odd)
        content = coco_content(numbers, name=odd)
        for category in content["categories"]:
            category["supercategory"] = "animals"
        content["categories"].append({"id": 1, "name": "animals", "supercategory": "none"})
        write(f"{split}/_annotations.coco.json", json.dumps(content))
    write("README.roboflow.txt", "Exported")


@pytest.mark.parametrize(
    "layout",
    [
        *(coco_2017, coco_beside_images, coco_with_foreign_paths, coco_with_same_names),
        *(voc_devkit, voc_beside_images, yolo_by_kind, yolo_with_unnamed_splits, yolo_for_darknet),
        *(yolo_from_label_studio, yolo_with_a_list_of_classes_in_each_folder, coco_from_roboflow),
    ],
)
def test_layouts_that_people_have_give_the_same_boxes(layout):
    layout()
    add_unrelated_files()
    data = DetectionData(".")
    assert data.class_names == NAMES
    assert data.splits.keys() == SPLITS.keys()
    for split, numbers in SPLITS.items():
        assert read_back(data, split) == list(map(boxes_of, numbers))
    assert data.report.text() == ""


def test_without_a_split_the_same_images_are_held_out_in_every_format():
    images("x", ALL)
    voc("y", ALL)
    yolo("z", ALL)
    names("z/classes.txt")
    coco("val.json", ALL)
    with pytest.raises(ValueError, match=r"several formats: coco.*voc.*yolo"):
        DetectionData(".").setup("fit")
    choices = {"annotations": "y"}, {"annotations": "val.json"}, {"annotation_format": "yolo"}
    held = [read_back(DetectionData(".", val_fraction=0.3, **x), "val") for x in choices]
    assert len(held[0]) == 1
    assert held[0] == held[1] == held[2]


def test_explicit_paths_settle_what_is_ambiguous():
    images("x", ALL)
    images("copy", ALL)
    coco("a.json", TRAIN)
    coco("b.json", VAL)
    coco("c.json", ALL)
    with pytest.raises(ValueError, match=r"could mean .*copy.* or .*x.*`images`"):
        DetectionData(".").setup("fit")
    with pytest.raises(ValueError, match="annotated twice"):
        DetectionData(".", images="x").setup("fit")
    data = DetectionData(".", images="x", annotations={"train": "a.json", "val": "b.json"})
    assert read_back(data, "val") == list(map(boxes_of, VAL))


def test_a_listed_image_never_trains_and_validates():
    images("x", ALL)
    voc("x", ALL)
    write("train.txt", "0\n1\n2\n3\n4\n")
    write("val.txt", "4\n5\n99\n")
    data = DetectionData(".")
    assert [len(data.splits[split]) for split in SPLITS] == [4, 2]
    assert all(part in data.report.text() for part in ("val.txt:3", "4.png", "6.png"))
    write("val.txt", "0\n1\n2\n3\n4\n")
    train, val = (set(DetectionData(".").splits[split].images) for split in SPLITS)
    assert val
    assert not train & val


def test_the_three_formats_of_voc100_hold_the_same_boxes(real_data):
    def read(folder):
        data = DetectionData(real_data("voc100-multiformat"), val_fraction=0, annotations=folder)
        rows, owners = data.splits["train"].own_boxes()
        files = [Path(path).stem for path in data.splits["train"].images[owners]]
        named = np.array(data.class_names)[rows["labels"]]
        table = zip(files, named, rows["boxes"].round(1).tolist(), strict=True)
        return sorted(table), rows["difficult"].sum()

    expected, difficult = read("gts/pascalvoc_format")
    assert (len(expected), difficult) == (273, 38)
    for folder in "coco_format_v1", "coco_format_v2", "yolo_format":
        assert read(f"gts/{folder}")[0] == expected
