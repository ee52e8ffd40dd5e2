"""The files of labelling tools, laid out as their exports are."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_tricks.data import DetectionData
from lightning_tricks.data.detection import annotations
from tests.data import box_files
from tests.data.box_files import HEIGHT, NAMES, WIDTH, boxes_of, images, read_back, write

SPLITS = {"train": range(4), "val": range(4, 7)}
SIZE = f'width="{WIDTH}" height="{HEIGHT}"'


def cvat(folder, numbers):
    lines = ["<annotations><version>1.1</version><meta/>"]
    for number in numbers:
        lines.append(f'<image name="a {number}.png" {SIZE}><tag label="day"/>')
        lines += [
            f'<box label="{NAMES[label]}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
            for label, x1, y1, x2, y2 in boxes_of(number)
        ]
        lines.append("</image>")
    write(f"{folder}/annotations.xml", "\n".join([*lines, "</annotations>"]))


def labelme(folder, numbers):
    for number in numbers:
        shapes = [
            {"label": NAMES[label], "shape_type": "rectangle", "points": [[x2, y1], [x1, y2]]}
            for label, x1, y1, x2, y2 in boxes_of(number)
        ]
        content = {"shapes": shapes, "imagePath": "..\\old\\stale.jpg", "imageData": "AAAA"}
        write(f"{folder}/a {number}.json", json.dumps(content))


def regions(number):
    return [
        {"x": x1 / 0.8, "y": y1 / 0.4, "width": (x2 - x1) / 0.8, "height": (y2 - y1) / 0.4}
        | {"rotation": 0, "rectanglelabels": [NAMES[label]]}
        for label, x1, y1, x2, y2 in boxes_of(number)
    ]


def label_studio(folder, numbers):
    tasks = [
        {
            "data": {"photo": f"/data/upload/3/0a1b2c3d-a_{number}.png"},
            "annotations": [{"result": [{"value": value} for value in regions(number)]}],
            "predictions": [{"result": [{"value": value} for value in regions(1)]}],
        }
        for number in numbers
    ]
    write(f"{folder}/project-3-at-2024.json", json.dumps(tasks))


def label_studio_min(folder, numbers):
    tasks = [
        {"image": f"/data/local-files/?d=x/a%20{n}.png", "annotation_id": 1, "label": regions(n)}
        for n in numbers
    ]
    write(f"{folder}/project-3-at-2024.json", json.dumps(tasks))


def create_ml(folder, numbers):
    def item(label, x1, y1, x2, y2):
        box = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
        return {"label": NAMES[label], "coordinates": box}

    content = [
        {"image": f"a {n}.png", "annotations": [item(*row) for row in boxes_of(n)]} for n in numbers
    ]
    write(f"{folder}/_annotations.createml.json", json.dumps(content))


def csv_rows(numbers):
    for number in numbers:
        for label, *corners in boxes_of(number) or [(None, "", "", "", "")]:
            yield f"a {number}.png", "" if label is None else NAMES[label], list(map(str, corners))


def tensorflow_csv(folder, numbers):
    lines = ["filename;Width;Height;class;xmin;ymin;xmax;ymax"]
    lines += [";".join([file, "80", "40", name, *box]) for file, name, box in csv_rows(numbers)]
    write(f"{folder}/_annotations.csv", "\r\n".join(lines), "utf-8-sig")


def retinanet_csv(folder, numbers):
    lines = [",".join([file, *box, name]) for file, name, box in csv_rows(numbers)]
    write(f"{folder}/_annotations.csv", "\n".join(lines))


def keras_yolo(folder, numbers):
    lines = [
        " ".join(
            [f"a {n}.png", *(",".join(map(str, [*box, label])) for label, *box in boxes_of(n))]
        )
        for n in numbers
    ]
    write(f"{folder}/_annotations.txt", "\n".join(lines))
    box_files.names(f"{folder}/_classes.txt")


TOOLS = (
    *(cvat, labelme, label_studio, label_studio_min),
    *(create_ml, tensorflow_csv, retinanet_csv, keras_yolo),
)


def export(tool):
    for split, numbers in SPLITS.items():
        images(split, numbers, "a {}".format)
        tool(split, numbers)


def only_boxes():
    data = DetectionData(".", val_fraction=0)
    return read_back(data, "train"), data.report.text()


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_gives_the_same_boxes_within_the_same_limit(tool, monkeypatch):
    export(tool)
    data = DetectionData(".")
    assert data.class_names == NAMES
    for split, numbers in SPLITS.items():
        assert read_back(data, split) == list(map(boxes_of, numbers))
    assert data.report.text() == ""
    monkeypatch.setattr(annotations, "MAX_CLASSES", 2)
    with pytest.raises(ValueError, match="at most 2 classes"):
        only_boxes()


@pytest.mark.parametrize("tool", TOOLS)
def test_any_damage_gives_sound_boxes_or_a_message(tool):
    images("x", [2], "a {}".format)
    tool("x", [2])
    path = min(path for path in Path("x").iterdir() if path.suffix != ".png")
    clean = path.read_text("utf-8")
    junk = st.sampled_from(["", "-", "1e999", "null", "[]", "{}", '"', ",", "\x00", "<", "9" * 400])

    @settings(max_examples=60, derandomize=True, deadline=None, database=None,
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(st.integers(0, len(clean)), st.integers(0, 4), junk)
    def check(start, length, inserted):
        write(path, clean[:start] + inserted + clean[start + length :])
        with suppress(ValueError):
            for _, x1, y1, x2, y2 in only_boxes()[0][0]:
                assert 0 <= x1 < x2 <= WIDTH
                assert 0 <= y1 < y2 <= HEIGHT

    check()


def test_a_conversion_wins_over_the_tools_own_files_and_says_so():
    export(labelme)
    box_files.voc("train", [1], "a {}".format)
    assert "Not read: LabelMe JSON" in only_boxes()[1]
    assert len(DetectionData(".", annotation_format="labelme").splits["train"]) == 4


def test_the_shapes_subsets_and_tracks_of_cvat():
    for subset in "Train", "Validation":
        images(f"images/{subset}", [0], "frame_{:06}".format)
    write(
        "annotations.xml",
        f"""<annotations><image name="frame_000000.png" subset="Train" {SIZE}>
        <box label="ant" xtl="10" ytl="15" xbr="30" ybr="25" rotation="90"/>
        <ellipse label="ant" cx="40" cy="20" rx="10" ry="4" rotation="90"/>
        <polygon label="ant" points="1,9;7,2;5,5"/>
        <mask label="ant" rle="0, 12" left="2" top="3" width="4" height="3"/>
        <polyline label="ant" points="1,9;7,2"/>
        </image><track label="ant" subset="Validation">
        <box frame="0" outside="0" xtl="1" ytl="2" xbr="3" ybr="4"/>
        <box frame="1" outside="1" xtl="1" ytl="2" xbr="3" ybr="4"/>
        </track></annotations>""",
    )
    (boxes,), report = only_boxes()
    assert boxes == [(0, 15, 10, 25, 30), (0, 36, 10, 44, 30), (0, 1, 2, 7, 9), (0, 2, 3, 6, 6)]
    assert report.endswith("annotations.xml:6")
    assert read_back(DetectionData("."), "val") == [[(0, 1, 2, 3, 4)]]


def test_the_shapes_and_groups_of_labelme():
    images(".", [0])
    shapes = [
        {"label": "ant", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "ant", "group_id": 1, "points": [[1, 1], [5, 2], [3, 6]]},
        {"label": "ant", "group_id": 1, "points": [[11, 1], [15, 2], [13, 9]]},
        {"label": "ant", "shape_type": "point", "points": [[1, 1]]},
    ]
    write("0.json", json.dumps({"shapes": shapes, "imagePath": "0.png"}))
    boxes, report = only_boxes()
    assert boxes == [[(0, 15, 15, 25, 25), (0, 1, 1, 15, 9)]]
    assert "shapes[3]" in report


def test_the_polygons_of_the_first_labelme():
    images(".", [0])
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(1, 9), (7, 2), (5, 5)])
    one = "<object><name>ant</name><deleted>{}</deleted><polygon>{}</polygon></object>"
    write("0.xml", f"<annotation>{one.format(0, points)}{one.format(1, points)}</annotation>")
    assert only_boxes() == ([[(0, 1, 2, 7, 9)]], "")


def test_the_turns_versions_and_unfinished_tasks_of_label_studio():
    images(".", [0, 1])
    turned = {"x": 50, "y": 25, "width": 25, "height": 25, "rotation": 90}
    values = [turned | {"rectanglelabels": ["ant"]}, turned | {"text": ["note"]}]
    result = [{"original_width": WIDTH, "original_height": HEIGHT, "value": v} for v in values]
    versions = [{"result": result, "ground_truth": True}, {"result": []}]
    tasks = [
        {"data": {"image": "0.png"}, "annotations": versions},
        {"data": {"image": "1.png"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ]
    write("export.json", json.dumps(tasks))
    boxes, report = only_boxes()
    assert boxes == [[(0, 30, 10, 40, 30)]]
    assert "several times" in report
    assert "nobody has annotated" in report
