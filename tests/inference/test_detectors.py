import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from lightning_tricks import load
from lightning_tricks.cli import main
from lightning_tricks.data.detection.coco_classes import CLASSES, category_ids
from lightning_tricks.deploy import save_darknet
from lightning_tricks.networks import YOLOv3
from tests.data import box_files

ON_CPU = ["--trainer.accelerator=cpu", "--trainer.precision=32"]
LOW = 0.05


def assert_same(found, expected):
    assert sum(len(each.labels) for each in expected) >= len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.labels == theirs.labels
        torch.testing.assert_close(ours.boxes, theirs.boxes, rtol=0, atol=0.02)
        torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-4)


def command(*flags):
    main(["predict", *map(str, flags), *ON_CPU, "--output=found.json"])
    return json.loads(Path("found.json").read_text("utf-8"))


def test_boxes_are_those_that_the_command_writes(detector):
    folder, photos = detector
    rows = [r for r in command("--ckpt_path", folder, "--input", photos) if r["score"] >= LOW]
    results = load(folder, device="cpu").predict(photos, min_score=LOW)
    assert len(rows) >= 5
    pairs = [(each.source, label) for each in results for label in each.labels]
    assert pairs == [(row["file_name"], row["category_name"]) for row in rows]
    expected = box_convert(torch.tensor([row["bbox"] for row in rows]), "xywh", "xyxy")
    torch.testing.assert_close(torch.cat([r.boxes for r in results]), expected, rtol=0, atol=0.01)


def test_the_fitted_threshold_is_the_default_but_for_the_results_that_are_scored(detector, capsys):
    folder, photos = detector
    threshold = torch.load(folder / "checkpoints/last.ckpt")["calibration"]["threshold"]
    file = photos / "16.png"
    rows = command("--ckpt_path", folder, "--input", file)
    scores = [row["score"] for row in rows if row["score"] >= threshold]
    assert 0 < len(scores) < len(rows)
    assert capsys.readouterr().out.count("%, ") == len(scores)
    for output in "d.safetensors", "d.onnx --suppress":
        main(f"export --ckpt_path {folder} --output {output}".split())
    for path in folder, "d.safetensors", "d.onnx":
        model = load(path, device="cpu")
        assert model.threshold == threshold
        assert model.predict(file)[0].scores.tolist() == pytest.approx(scores, abs=1e-4)
    assert len(command("--ckpt_path=d.onnx", "--input", file)) == len(scores)
    capsys.readouterr()
    own = command("--ckpt_path", folder, "--input", file, "--min_score=0.01")
    assert own == [row for row in rows if row["score"] >= 0.01]
    assert capsys.readouterr().out.count("%, ") == len(own)


def test_a_large_array_gets_boxes_in_its_own_pixels(detector):
    folder, photos = detector
    model = load(folder, device="cpu")
    small = np.array(Image.open(photos / "16.png"))
    large = small.repeat(10, 0).repeat(10, 1)
    Image.fromarray(large).save("large.png")
    original, enlarged, from_file = model.predict([small, large, "large.png"], LOW)
    assert_same([enlarged], [from_file])
    torch.testing.assert_close(enlarged.boxes[0] / 10, original.boxes[0], rtol=0, atol=2)


@pytest.mark.parametrize("output", ["d.onnx", "d.safetensors", f"d.onnx --suppress {LOW}"])
def test_an_exported_file_answers_as_its_run(detector, output):
    folder, photos = detector
    main(f"export --ckpt_path {folder} --output {output}".split())
    model = load(output.split()[0], device="cpu")
    assert_same(model.predict(photos, LOW), load(folder, device="cpu").predict(photos, LOW))
    rows = command("--ckpt_path", output.split()[0], "--input", photos)
    assert {row["category_id"] for row in rows} <= set(box_files.IDS)
    assert len([row for row in rows if row["score"] >= LOW]) >= 5


def test_suppression_without_voting_and_with_nothing_found(detector):
    folder, photos = detector
    main(f"export --ckpt_path {folder} --output d.weights".split())
    pair = "export --cfg d.cfg --weights d.weights --names d.names"
    main(f"{pair} --output d.onnx --suppress {LOW}".split())
    assert_same(
        load("d.onnx").predict(photos), load("d.weights", device="cpu").predict(photos, LOW)
    )
    main(f"export --ckpt_path {folder} --output none.onnx --suppress 0.999".split())
    assert [each.boxes.shape for each in load("none.onnx").predict(photos)] == [(0, 4)] * 5
    with pytest.raises(SystemExit, match=r"Only an \.onnx file"):
        main(f"{pair} --output d.safetensors --suppress".split())


def write_coco_model():
    """Write a pair that sees a television everywhere, under Darknet's spelling."""
    network = YOLOv3(variant="tiny", width=0.05)
    network.sections[0].set(width=64, height=64)
    for index in network.output_blocks:
        bias = network.layers[index].conv.bias.data.view(3, -1)
        bias[:, 4:] = -9
        bias[:, [4, 5 + CLASSES.index("tv")]] = 5
    save_darknet(network, "yolo.weights", "other.cfg")
    darknet = {"tv": "tvmonitor", "couch": "sofa", "airplane": "aeroplane"}
    Path("coco.names").write_text("\n".join(darknet.get(name, name) for name in CLASSES))
    return ["--cfg=other.cfg", "--weights=yolo.weights", "--names=coco.names"]


def test_a_darknet_pair_predicts_in_one_command_with_cocos_ids(capsys):
    box_files.images("photos", [1])
    rows = command(*write_coco_model(), "--input=photos")
    assert {(row["category_id"], row["category_name"]) for row in rows} == {(72, "tvmonitor")}
    assert "tvmonitor: 9" in capsys.readouterr().out
    (result,) = load("yolo.weights", cfg="other.cfg", names="coco.names").predict("photos")
    assert set(result.labels) == {"tvmonitor"}
    with pytest.raises(FileNotFoundError, match=r"no yolo\.cfg"):
        load("yolo.weights")


def test_the_coco_model_is_scored_under_cocos_spelling(capsys):
    pair = write_coco_model()
    box_files.images("set/val", [1])
    best = command(*pair, "--input=set/val")[0]
    content = box_files.coco_content([1])
    content["categories"] = [{"id": 72, "name": "tv"}, {"id": 5, "name": "airplane"}]
    content["annotations"] = [content["annotations"][0] | {"category_id": 72, "bbox": best["bbox"]}]
    box_files.write("set/val.json", json.dumps(content))
    main(["export", *pair, "--output=yolo.ckpt"])
    main(["validate", "--ckpt_path=yolo.ckpt", "--data.root=set", *ON_CPU])
    (summary,) = Path("runs").rglob("summary.json")
    assert json.loads(summary.read_text())["val_ap/tvmonitor"] > 0.5


def test_the_ids_are_those_of_cocos_own_files(real_data):
    files = sorted(real_data("tiny-coco").rglob("*.json"))
    categories = next(c for f in files if (c := json.loads(f.read_bytes()).get("categories")))
    official = {each["name"]: each["id"] for each in categories}
    assert dict(zip(CLASSES, category_ids(CLASSES), strict=True)) == official
