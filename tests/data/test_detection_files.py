import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from lightning_tricks.data import BoxAugmentation, DetectionData
from lightning_tricks.data.detection import annotations
from lightning_tricks.data.detection.formats import documents
from tests.data import box_files
from tests.data.box_files import IDS, NAMES, boxes_of, images, read_back, write

ALL = range(4)


def read(**options):
    data = DetectionData(".", val_fraction=0, image_size=64, **options)
    assert data.splits
    return data


def dataset(kind):
    """Write the images with annotations of one kind, and return the files that hold text."""
    images("images", ALL)
    if kind == "coco":
        return [box_files.coco("boxes.json", ALL)]
    getattr(box_files, kind)("labels", ALL)
    return [*sorted(Path("labels").iterdir()), *[box_files.names("obj.names")] * (kind == "yolo")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_files_from_windows_read_like_clean_ones(kind, encoding):
    for path in dataset(kind):
        write(path, path.read_text("utf-8").replace("\n", " \r\n\r\n"), encoding)
    assert read().class_names == NAMES
    assert read_back(read(), "train") == list(map(boxes_of, ALL))


@pytest.mark.parametrize("spell", [float, str])
def test_coco_ids_as_pandas_and_scripts_write_them(spell):
    (path,) = dataset("coco")
    content = box_files.coco_content(ALL)
    for item in content["annotations"]:
        item.update(image_id=spell(item["image_id"]), category_id=spell(item["category_id"]))
    write(path, json.dumps(content))
    assert read_back(read(), "train") == list(map(boxes_of, ALL))


@pytest.mark.parametrize(
    "line",
    [
        *("1\t0.5\t0.5\t0.25\t0.5", "1,0.5,0.5,0.25,0.5", "1, 0.5, .5, 2.5e-1, 0.5,"),
        *("1 0,5 0,5 0,25 0,5", "1;0,5;0,5;0,25;0,5", "# note\n  1.0  0.5 0.5 0.25 0.5 # bee"),
        "1 0.375 0.25 0.625 0.25 0.5 0.75",
    ],
)
def test_a_yolo_line_as_people_type_it(line):
    dataset("yolo")
    write("labels/0.txt", line)
    assert read_back(read(), "train")[0] == [(1, 30, 10, 50, 30)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.2 0.2", "has the class 3, but classes go from 0 to 2"),
        ("-1 0.5 0.5 0.2 0.2", "has the class -1"),
        ("1 40 20 10 10", "not in pixels"),
        ("1 nan 0.5 0.2 0.2", "from 0 to 1"),
        ("cat 0.5 0.5 0.2 0.2", "not made of numbers"),
        ("1 0.9 0.5 0.5 0.2 0.2", "neither"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message):
    dataset("yolo")
    write("labels/2.txt", f"0 0.5 0.5 0.2 0.2\n\n{line}")
    with pytest.raises(ValueError, match=rf"2\.txt:3: .*{message}"):
        read()


def test_one_report_lists_what_was_clipped_dropped_and_assumed():
    dataset("yolo")
    Path("labels/1.txt").unlink()
    write("labels/orphan.txt", "")
    write("labels/0.txt", "0 0.5 0.5 1.002 1\n1 1.0 1.0 0.5 0.5\n2 0.5 0.5 0 0.2\n")
    write("images/3.png", "no image")
    data = read()
    with pytest.warns(UserWarning, match="clipped") as caught:
        data.setup("fit")
    data.train_dataloader()
    (text,) = (str(warning.message) for warning in caught)
    assert re.search(r"clipped.*\(2\):\n.*0\.txt:1\n.*0\.txt:2\n.*dropped.*\n.*0\.txt:3", text)
    assert all(name in text for name in ("orphan.txt", "1.png", "3.png"))
    assert read_back(data, "train")[:2] == [[(0, 0, 0, 80, 40), (1, 60, 30, 80, 40)], []]


def test_class_names_in_yaml_stay_text():
    dataset("yolo")
    Path("obj.names").unlink()
    write("data.yaml", "names: [no, 010, 1e3]")
    assert read().class_names == ["no", "010", "1e3"]


@pytest.mark.parametrize(
    ("text", "used", "expected"),
    [
        ("*\n#\n#1\nA\n", [3], ["*", "#", "#1", "A"]),
        ("a\n\nc\n\n", [0, 2], ["a", "unnamed (1)", "c"]),
        ("# my classes\na\n\nb", [0, 1], ["a", "b"]),
        ("N/A\na\nN/A", [1], ["N/A (0)", "a", "N/A (2)"]),
        ("a\n\nc\nd", [2], None),
    ],
)
def test_no_line_of_a_names_file_shifts_the_classes_after_it(text, used, expected):
    images(".", [0])
    write("0.txt", "".join(f"{label} 0.5 0.5 0.2 0.2\n" for label in used))
    write("classes.txt", text)
    if expected:
        assert read().class_names == expected
    else:
        with pytest.raises(ValueError, match=r"classes\.txt:2 .*--data\.names"):
            read()


@pytest.mark.parametrize("visibility", ["", " 1", " 2"])
def test_keypoints_are_never_taken_for_a_polygon(visibility):
    images(".", [0])
    points = "".join(f" {x} {y}{visibility}" for x in (0.7, 0.8) for y in (0.7, 0.8))
    write("0.txt", f"1 0.75 0.75 0.25 0.5{points}")
    names = write("data.yaml", "names: [ant, bée]")
    with pytest.raises(ValueError, match=r"0\.txt:1.*--data\.long_rows keypoints"):
        read()
    expected = [[(1, 50, 20, 70, 40)]]
    assert read_back(read(long_rows="keypoints"), "train") == expected
    write(names, f"names: [ant, bée]\nkpt_shape: [4, {2 + bool(visibility)}]")
    assert read_back(read(), "train") == expected


def test_oriented_boxes_and_polygons_give_their_outer_box():
    images(".", [0])
    box_files.names("a.names")
    write("0.txt", "0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6")
    assert read_back(read(), "train") == [[(0, 32, 16, 48, 24)]]
    write("0.txt", "0 0.4 0.4 0.6 0.4 0.5 0.5")
    assert read_back(read(long_rows="polygons"), "train") == [[(0, 32, 16, 48, 20)]]


@pytest.mark.parametrize("encoding", ["GBK", "gb2312", "Shift_JIS", "Big5", "UTF-16"])
def test_xml_is_read_in_the_encoding_that_it_declares(encoding):
    for path in dataset("voc"):
        text = path.read_text("utf-8").replace("bée", "人")
        write(path, f'<?xml version="1.0" encoding="{encoding}"?>{text}', encoding)
    assert read().class_names == ["ant", "cat", "人"]


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_the_limit_on_classes_holds_in_each_format(kind, monkeypatch):
    dataset(kind)
    monkeypatch.setattr(annotations, "MAX_CLASSES", 2)
    with pytest.raises(ValueError, match="at most 2 classes"):
        read()


@pytest.mark.parametrize("key", ["train", "path", "names"])
def test_aliases_in_yaml_are_followed_but_never_blown_up(key):
    dataset("yolo")
    Path("obj.names").unlink()
    write("data.yaml", "all: &a [x, y, z]\nnames: *a")
    assert read().class_names == ["x", "y", "z"]
    levels = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(21))
    write("data.yaml", f"names: [x]\na0: &a0 [x]\n{levels}{key}: *a21")
    with pytest.raises(ValueError, match="aliases"):
        read()


@pytest.mark.parametrize("memory_limit_gb", [0, 1])
def test_one_bad_image_costs_one_image(memory_limit_gb):
    dataset("yolo")
    noise = np.random.default_rng(0).integers(0, 256, (40, 80, 3), np.uint8)
    Path("images/1.png").unlink()
    for name, length in ("images/1.jpg", -20), ("images/2.png", 2000):
        Image.fromarray(noise).save(name)
        Path(name).write_bytes(Path(name).read_bytes()[:length])
    data = read(memory_limit_gb=memory_limit_gb, augmentation=None)
    with pytest.warns(UserWarning, match=r"2\.png"):
        ((_, targets),) = data.train_dataloader()
    assert sorted(len(target["boxes"]) for target in targets) == [0, 1, 2]
    with pytest.warns(UserWarning, match=r"2\.png"):
        files, ((pixels, _),) = data.unlabelled_dataloader("images")
    assert [Path(file).name for file in files] == ["0.png", "1.jpg", "3.png"]
    assert len(pixels) == 3


def test_a_file_that_was_not_verified_costs_one_image():
    dataset("yolo")
    Path("images/2.png").write_bytes(Path("images/2.png").read_bytes()[:60])
    loader = read(memory_limit_gb=0, verify=False, augmentation=None).train_dataloader()
    with pytest.warns(UserWarning, match=r"2\.png"):
        ((pixels, targets),) = loader
    assert len(pixels) == len(targets) == 3


def test_the_range_of_12_bit_images_is_measured_and_stored():
    ramp = np.linspace(0, 1, 64)[None].repeat(64, 0)
    Image.fromarray((ramp * 4095).astype(np.uint16)).save("0.png")
    write("0.txt", "0 0.5 0.5 0.5 0.5")
    restored = DetectionData(image_size=64)
    restored.load_state_dict(read().state_dict())
    ((pixels, _),) = restored.unlabelled_dataloader("0.png")[1]
    assert (pixels - torch.linspace(0, 1, 64)).abs().max() < 0.01
    assert restored.export_metadata["preprocessing"]["levels"] == (0, 4095)


def test_category_ids_and_crowds_come_through():
    content = box_files.coco_content(ALL)
    content["annotations"][0] |= {"iscrowd": 1, "area": 5, "segmentation": {"counts": [1]}}
    content["categories"].append({"id": 3, "name": "ant"})
    images("images", ALL)
    write("a.json", json.dumps(content))
    data = read()
    assert (data.class_names, data.categories.category_ids) == (NAMES, IDS)
    target = data.splits["train"].target(1)
    assert (target["iscrowd"].tolist(), target["area"].tolist()) == ([True], [5])


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("coco", '"category_id": 90', '"category_id": 5', r"annotations\[1\] needs"),
        ("coco", '"file_name"', '"name"', "one of its images has no"),
        ("coco", "]}", "]", "not whole JSON"),
        ("voc", "<ymax>20</ymax>", "", r"1\.xml:4: this object has no bndbox/ymax"),
        ("voc", "<ymax>20<", "<ymax>inf<", r"1\.xml:4: .*not a finite"),
        ("voc", "</annotation>", "", r"0\.xml:4: cannot read"),
        ("voc", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "entities"),
    ],
)
def test_a_broken_file_is_named(kind, old, new, message):
    for path in dataset(kind):
        write(path, path.read_text("utf-8").replace(old, new))
    with pytest.raises(ValueError, match=message):
        read()


def test_a_file_past_the_limit_is_refused_unread():
    dataset("voc")
    with Path("labels/1.xml").open("ab") as file:
        file.truncate(documents.MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="past the limit"):
        read()


def test_a_stated_size_that_contradicts_the_image_is_reported():
    dataset("voc")
    Image.open("images/1.png").resize((160, 80)).save("images/1.png")
    assert re.search(r"1\.xml says 80x40, but .*1\.png is 160x80", read().report.text())
    assert len(read().splits["train"]) == 3
    assert read_back(read(on_size_mismatch="rescale"), "train")[1] == [(1, 6, 8, 62, 40)]
    for path in Path("images").iterdir():
        Image.new("RGB", (40, 80)).save(path)
    with pytest.raises(ValueError, match=r"(?s)contradicts the image.*on_size_mismatch"):
        read()


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tiff", ".webp"])
def test_all_eight_orientations_agree_in_training_validation_and_prediction(suffix):
    images("upright", [1])
    upright, stored_as = Image.open("upright/1.png"), {6: 8, 8: 6}
    Path("set").mkdir()
    for orientation in range(1, 9):
        exif, undo = Image.Exif(), upright.copy()
        undo.getexif()[ExifTags.Base.Orientation] = stored_as.get(orientation, orientation)
        exif[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(undo).save(f"set/{orientation}{suffix}", exif=exif, quality=100)
        box_files.voc("set", [1], lambda _, name=orientation: name)
    still = BoxAugmentation(1, 1, False, False, 0, 1, 1)
    data = DetectionData("set", 8, 0.5, image_size=(32, 64), augmentation=still)
    loaders = data.train_dataloader(), data.val_dataloader(), data.unlabelled_dataloader("set")[1]
    expected = next(iter(data.unlabelled_dataloader("upright")[1]))[0]
    batches = torch.cat([batch[0] for loader in loaders for batch in loader])
    assert len(batches) == 16
    assert (batches - expected).abs().mean((1, 2, 3)).max() < 0.02
    assert data.report.text() == ""


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("side", [32, 512])
def test_every_pixel_format_keeps_a_ramp(mode, side):
    ramp = np.linspace(0, 1, side)[None].repeat(side, 0)
    image = Image.fromarray((ramp * 255).round().astype(np.uint8))
    image = (
        Image.fromarray((ramp * 65535).astype(np.uint16)) if ";" in mode else image.convert(mode)
    )
    image.save("ramp.tiff")
    ((pixels, _),) = DetectionData(image_size=32).unlabelled_dataloader("ramp.tiff")[1]
    assert (pixels - torch.linspace(0, 1, 32)).abs().max() < 0.01


def test_a_dataset_is_never_written_to():
    dataset("yolo")
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert len(list(read(batch_size=2).train_dataloader())) == 2
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_any_damage_gives_sound_boxes_or_a_message(kind):
    path = dataset(kind)[-2 if kind == "yolo" else -1]
    clean = path.read_text("utf-8")
    junk = st.sampled_from(["", "-", "1e999", "null", "[]", '"', ",", "\x00", "<", "é", "9" * 30])

    @settings(max_examples=80, derandomize=True, deadline=None, database=None,
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(st.integers(0, len(clean)), st.integers(0, 4), junk)
    def check(start, length, inserted):
        write(path, clean[:start] + inserted + clean[start + length :])
        with suppress(ValueError):
            boxes = read().splits["train"].boxes["boxes"]
            assert (
                (boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= 80)
            ).all()

    check()


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@pytest.mark.parametrize("mosaic", [0, 1])
def test_augmented_boxes_stay_on_their_objects(mosaic, resize):
    images("x", [1])
    box_files.yolo("x", [1])
    changes = BoxAugmentation(2, 1.5, True, True, 0.05, 1.3, 1.2, mosaic)
    data = DetectionData("x", 1, 0, image_size=(64, 96), augmentation=changes, resize=resize)
    assert data.box_sizes()[0].tolist() == pytest.approx(
        [33.6, 25.6 if resize == "stretch" else 19.2]
    )
    batches = data.dataset("train")
    seen = set()
    for _ in range(40):
        image, target = batches[0]
        green = image[1] - image[2] > 0.3
        inner, outer = torch.zeros(2, *green.shape, dtype=torch.bool)
        for x1, y1, x2, y2 in target["boxes"].round().long().tolist():
            inner[y1 + 3 : max(0, y2 - 3), x1 + 3 : max(0, x2 - 3)] = True
            outer[max(0, y1 - 3) : y2 + 3, max(0, x1 - 3) : x2 + 3] = True
            seen.add((x1, y1))
        assert green[inner].all()
        assert not green[~outer].any()
    assert len(seen) > 20
