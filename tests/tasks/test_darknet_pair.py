import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from lightning_tricks.cli import main
from lightning_tricks.data import DetectionData
from lightning_tricks.deploy import load_darknet, save_darknet
from lightning_tricks.tasks import Detector
from lightning_tricks.tasks.detection_evaluation import DetectionScores
from tests.data.box_files import write
from tests.helpers import make_trainer

ORIGINAL, FORK = (0, 2, 0), (0, 2, 5)
# On a wide image, the box that covers half of each side of the input.
BOXES = {"stretch": [32, 16, 64, 32], "letterbox": [32, 0, 64, 64]}


def write_pair(version, option=""):
    """Write a network that always answers with a centred box of half its input's sides."""
    write(
        "a.cfg",
        f"[net]\nwidth=32\nheight=32\n{option}\n[maxpool]\nstride=32\n"
        "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nanchors=16,16\nclasses=1\n",
    )
    numbers = np.array([0, 0, 0, 0, 9, 9, *[0] * 18], "<f4")
    Path("a.weights").write_bytes(struct.pack("<3iq", *version, 0) + numbers.tobytes())
    write("set/1.txt", "0 0.5 0.5 0.5 0.5")
    Image.new("RGB", (128, 64)).save("set/1.png")


def predicted(*flags):
    main(["predict", "--input=set", "--output=found.json", *flags])
    return [round(value) for value in json.loads(Path("found.json").read_text())[0]["bbox"]]


@pytest.mark.parametrize(
    ("version", "option", "resize"),
    [(ORIGINAL, "", "letterbox"), (FORK, "", "stretch"), (FORK, "letter_box=1", "letterbox")],
)
def test_images_are_resized_as_by_the_darknet_that_wrote_the_weights(version, option, resize):
    write_pair(version, option)
    for output in "a.ckpt", "a.safetensors", "b.weights":
        main(["export", "--cfg=a.cfg", "--weights=a.weights", f"--output={output}"])
    assert predicted("--ckpt_path=a.ckpt") == BOXES[resize]
    with safe_open("a.safetensors", "pt") as file:
        assert json.loads(file.metadata()["preprocessing"])["resize"] == resize

    data = DetectionData("set", val_fraction=1, image_size=32)
    (scores,) = make_trainer().validate(Detector(load_darknet("b.cfg", "b.weights")), data)
    assert scores["val/map_75"] == (resize == "stretch")


def test_a_false_alarm_counts_among_the_boxes_of_its_size_in_the_file():
    def on_canvas(*boxes):
        return {"boxes": torch.tensor(boxes) / 10, "labels": torch.zeros(len(boxes)).long()}

    whole = torch.tensor([0.0, 0, 640, 640])
    true = on_canvas([0, 0, 200, 200]) | {"frame": whole / 10, "original": whole}
    found = on_canvas([300, 300, 500, 500], [0, 0, 200, 200]) | {"scores": torch.tensor([0.9, 0.8])}
    scores = DetectionScores(None, 1)
    scores.update(torch.zeros(1, 3, 64, 64), [found], [true | {"area": torch.tensor([4e4])}])
    assert scores.compute().scores["map_large"] == pytest.approx(0.5)


def test_a_flag_and_then_the_run_have_the_say_over_the_weights():
    write_pair(FORK)
    network = load_darknet("a.cfg", "a.weights")
    for chosen, resize in (None, "stretch"), ("letterbox", "letterbox"):
        data = DetectionData("set", val_fraction=0, image_size=32, resize=chosen)
        trainer = make_trainer(max_steps=1)
        trainer.fit(Detector(network), data)
        trainer.save_checkpoint("run.ckpt")
        assert predicted("--ckpt_path=run.ckpt") == BOXES[resize]
        save_darknet(network, "b.weights", "b.cfg", resize)
        assert load_darknet("b.cfg", "b.weights").resize == resize
    assert predicted("--ckpt_path=run.ckpt", "--data.resize=stretch") == BOXES["stretch"]
