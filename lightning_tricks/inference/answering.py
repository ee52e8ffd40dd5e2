"""Writing a predictor's answers without a Trainer."""

from collections.abc import Collection
from pathlib import Path

import torch

from lightning_tricks.answers.base import Answers
from lightning_tricks.data.folders import input_images
from lightning_tricks.data.new_images import warn_of_clipped
from lightning_tricks.data.verifying import readable_inputs, unreadable_files
from lightning_tricks.inference.onnx_files import open_onnx
from lightning_tricks.inference.predictor import Predictor
from lightning_tricks.inference.video import is_video
from lightning_tricks.runs.outputs import make_way
from lightning_tricks.runs.wishes import Wishes


def write_answers(predictor: Predictor, answers: Answers, wishes: Wishes) -> Path:
    """Answer for each of the files, or each frame of the video, and return the output."""
    answers.calibration = predictor.calibration(wishes.min_score)
    rows = []
    for index, (given, output) in enumerate(predictor.outputs(answers.files)):
        rows += answers.describe_one(index, given.image, output)
    if wishes.output is None:
        make_way(answers.output)
    answers.finish(rows)
    return answers.output


def write_onnx_answers(path: Path, wishes: Wishes, trust: Collection[str] = ()) -> Path:
    model, data = open_onnx(path, trust)
    if wishes.source is None:
        raise ValueError("predict needs images. Give a file or a folder with --input.")
    reads_video = is_video(Path(wishes.source).expanduser())
    if reads_video:
        files = [wishes.source]
    else:
        found = input_images(wishes.source)
        files = readable_inputs(found, unreadable_files(found))
        warn_of_clipped(files, getattr(data, "levels", None))
    answers = model.answers(data, files, wishes.output, wishes.pictures)
    answers.is_video = reads_video
    wishes.apply(answers, data)
    return write_answers(Predictor(model, data, torch.device("cpu")), answers, wishes)
