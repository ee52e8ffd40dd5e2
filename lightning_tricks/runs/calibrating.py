"""Fitting a module's temperature or threshold after its run."""

from contextlib import ExitStack
from typing import Any

from lightning_tricks.analysis.calibration import MIN_SAMPLES
from lightning_tricks.callbacks.rehearsal import (
    quiet_lightning,
    quiet_trainer,
    without_own_callbacks,
)
from lightning_tricks.reporting.publish import publishing_nothing
from lightning_tricks.runs.run import Run


def calibrate(model: Any, run: Run) -> None:
    """Fit them to the weights that `model` holds, on the run's validation split."""
    if not hasattr(model, "calibrates_in_validate"):
        raise ValueError(f"--calibrate has no meaning for a {type(model).__name__}.")
    if run.data is None:
        raise ValueError(
            f"--calibrate needs validation data, and {run.checkpoint.path} names none."
        )
    with ExitStack() as undo:
        vars(model)["calibrates_in_validate"] = True
        undo.callback(vars(model).pop, "calibrates_in_validate")
        undo.enter_context(quiet_lightning())
        undo.enter_context(publishing_nothing())
        undo.enter_context(without_own_callbacks(model))
        undo.enter_context(run.preparation.held())
        quiet_trainer(model, run.precision).validate(model, datamodule=run.data, verbose=False)
    if model.fitted_calibration() is None:
        raise ValueError(
            f"--calibrate needs {MIN_SAMPLES} validation images, labels or boxes, and for a "
            "threshold at least one that the model finds. Train with a higher val_fraction."
        )
