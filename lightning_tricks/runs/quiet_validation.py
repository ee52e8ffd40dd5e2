"""Validating a model without a trace: no messages, figures or callbacks."""

from collections.abc import Mapping
from typing import Any

from lightning_tricks.callbacks.rehearsal import (
    quiet_lightning,
    quiet_trainer,
    without_own_callbacks,
)
from lightning_tricks.reporting.publish import publishing_nothing


def validate_quietly(model: Any, data: Any, precision: Any) -> Mapping[str, float]:
    with quiet_lightning(), publishing_nothing(), without_own_callbacks(model):
        return quiet_trainer(model, precision).validate(model, datamodule=data, verbose=False)[0]
