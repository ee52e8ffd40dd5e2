"""The `predict` command on a video, whose frames no DataLoader can count beforehand."""

from pathlib import Path

import torch
from lightning.pytorch import Trainer

from lightning_tricks.core.finite import finite_names, first_non_finite
from lightning_tricks.core.hardware import AUTOCAST
from lightning_tricks.inference.answering import write_answers
from lightning_tricks.inference.predictor import Predictor
from lightning_tricks.runs.launch import Launch
from lightning_tricks.runs.predictions import writing_callbacks
from lightning_tricks.runs.wishes import Wishes
from lightning_tricks.tasks.prediction_writers import PredictionWriter


def _predictor(launch: Launch, trainer: Trainer) -> Predictor:
    model = launch.model
    data = launch.data
    if not (hasattr(model, "default_calibration") and hasattr(data, "unlabelled_sample")):
        raise ValueError("A video needs a Classifier on ImageData, or a Detector on DetectionData.")
    if trainer.num_nodes > 1:
        raise ValueError("A video is read on one device. Set --trainer.num_nodes 1.")
    must_be_finite = finite_names(model)
    if launch.checkpoint:
        launch.checkpoint.restore_data(data)
        launch.checkpoint.restore_module(model)
    if spoilt := first_non_finite(model, must_be_finite):
        raise FloatingPointError(f"These weights cannot be used: {spoilt} is not finite.")
    dtype = AUTOCAST.get(trainer.precision, torch.float32)
    return Predictor(model, data, trainer.strategy.root_device, dtype)


def write_video_answers(launch: Launch, trainer: Trainer, wishes: Wishes) -> Path:
    """Write each frame's answer under its number, and return the file."""
    predictor = _predictor(launch, trainer)
    assert wishes.source
    writer = writing_callbacks(launch.model, launch.data, [wishes.source], wishes)[-1]
    if not isinstance(writer, PredictionWriter):
        raise ValueError(f"{type(launch.model).__name__} writes no answers for a video.")
    writer.answers.is_video = True
    return write_answers(predictor, writer.answers, wishes)
