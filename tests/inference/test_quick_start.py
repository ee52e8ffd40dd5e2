"""`predict` from an ONNX file, which must not wait for the imports of training."""

import csv
import json
from pathlib import Path

import pytest

from lightning_tricks.cli import main
from tests.helpers import run_python

SCRIPT = """
import sys
from lightning_tricks.cli import main

main(sys.argv[1:])
print(*sorted({name.partition(".")[0] for name in sys.modules}))
"""
SLOW = {"lightning", "pytorch_lightning", "timm", "matplotlib", "scipy", "torchmetrics"}


def imports_of(*args):
    return set(run_python("-c", SCRIPT, *args).splitlines()[-1].split())


def rows(path):
    return list(csv.reader(Path(path).read_text(encoding="utf-8").splitlines()))


def test_a_classifier_answers_as_its_run_does(classifier, capsys):
    folder, photos = classifier
    main(["export", f"--ckpt_path={folder}", "--output=m.onnx"])
    flags = ["predict", f"--input={photos}", "--top_k=2"]
    main([*flags, f"--ckpt_path={folder}", "--output=run.csv", "--trainer.accelerator=cpu"])
    assert not imports_of(*flags, "--ckpt_path=m.onnx") & {*SLOW, "torchvision"}
    header, *found = rows("predictions.csv")
    expected_header, *expected = rows("run.csv")
    assert header == expected_header
    assert [row[:2] for row in found] == [row[:2] for row in expected]
    probabilities = [float(row[2]) for row in expected]
    assert [float(row[2]) for row in found] == pytest.approx(probabilities, abs=1e-4)

    main([*flags, "--ckpt_path=m.onnx", "--trainer.devices", "1"])
    assert "--trainer.devices has no effect" in capsys.readouterr().out
    assert rows("predictions.1.csv") == rows("predictions.csv")
    with pytest.raises(SystemExit, match=r"no --data\.image_size"):
        main([*flags, "--ckpt_path=m.onnx", "--data.image_size=8"])


def test_a_detector_answers_as_its_run_does(detector):
    folder, photos = detector
    main(["export", f"--ckpt_path={folder}", "--output=d.onnx"])
    flags = ["predict", f"--input={photos}", "--min_score=0.05"]
    main([*flags, f"--ckpt_path={folder}", "--output=run.json", "--trainer.accelerator=cpu"])
    assert not imports_of(*flags, "--ckpt_path=d.onnx") & SLOW
    found = json.loads(Path("predictions.json").read_bytes())
    expected = json.loads(Path("run.json").read_bytes())
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["file_name"] == theirs["file_name"]
        assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=0.05)
