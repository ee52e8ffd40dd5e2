import numpy as np
import torch
from PIL import Image

from lightning_tricks.reporting.box_plots import COLOURS, draw_boxes


def drawn(boxes, labels):
    found = {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}
    return np.asarray(draw_boxes(Image.new("RGB", (300, 200)), found, ["car", "car", "lorry"]))


def test_a_second_class_on_the_same_box_gets_its_caption_below_the_first():
    box = [20.0, 20, 200, 150]
    one = drawn([box], [0])
    two = drawn([box, box], [0, 2])
    height = (one[:140, 30] != 0).any(1).sum() - 1
    assert (two[: 20 + height] == one[: 20 + height]).all()
    assert (two[20 + height :] == COLOURS[2]).all(2).sum() > 100


def test_a_caption_at_the_edge_stays_whole():
    def letters(image):
        return (image[..., 0] > COLOURS[0][0]).sum()

    assert (
        letters(drawn([[295.0, 196, 299, 199]], [0]))
        >= 0.8 * letters(drawn([[20.0, 20, 24, 23]], [0]))
        > 0
    )
