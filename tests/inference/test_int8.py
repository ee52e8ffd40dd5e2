import csv
import json
from pathlib import Path

import onnx
import pytest

from lightning_tricks import load
from lightning_tricks.cli import main
from tests.fixtures import FOLDERS


def exported(folder, *flags):
    main(["export", f"--ckpt_path={folder}", "--output=small.onnx", "--int8", *flags])
    model = onnx.load("small.onnx")
    assert any(
        weight.data_type == onnx.TensorProto.INT8 and len(weight.dims) == 4
        for weight in model.graph.initializer
    )
    return json.loads(next(each.value for each in model.metadata_props if each.key == "int8"))


def test_a_classifiers_stated_accuracy_is_that_of_the_file_and_predict_agrees(classifier):
    folder, photos = classifier
    stated = exported(folder)
    results = load("small.onnx").predict(photos)
    right = [each.label == Path(each.source).parent.name for each in results]
    assert stated["int8"] == pytest.approx(sum(right) / len(right))

    main(["predict", f"--ckpt_path={folder}", f"--input={photos}", "--int8"])
    with Path("predictions.csv").open(encoding="utf-8") as file:
        written = [float(row["probability"]) for row in csv.DictReader(file)]
    assert written == pytest.approx([each.probabilities[each.label] for each in results], abs=1e-4)
    plain = [each.probabilities[each.label] for each in load(folder, device="cpu").predict(photos)]
    assert written != pytest.approx(plain, abs=1e-6)
    assert written == pytest.approx(plain, abs=0.1)


def test_a_detector_is_scored_in_both_precisions_and_can_suppress(detector):
    folder, photos = detector
    stated = exported(folder, "--suppress=0.05")
    assert stated["float"] == pytest.approx(
        json.loads((folder / "summary.json").read_bytes())["val/map"], abs=1e-4
    )
    assert 0 < abs(stated["int8"] - stated["float"]) < 0.1
    assert any(each.labels for each in load("small.onnx").predict(photos))


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [("classifier", "x.safetensors", "Only an .onnx"), ("gan", "x.onnx", "or a detector")],
)
def test_what_cannot_be_int8_is_refused(name, output, message):
    with pytest.raises(SystemExit, match=message):
        main(["export", f"--ckpt_path={FOLDERS[-1]}/{name}.ckpt", f"--output={output}", "--int8"])
    assert not Path(output).exists()
