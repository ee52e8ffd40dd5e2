"""Fitting a module's temperature or threshold after its run."""

from typing import Any

from lightning_tricks.analysis.calibration import MIN_SAMPLES
from lightning_tricks.core.preserve import shadowed
from lightning_tricks.runs.quiet_validation import validate_quietly
from lightning_tricks.runs.run import Run


def calibrate(model: Any, run: Run) -> None:
    """Fit them to the weights that `model` holds, on the run's validation split."""
    if not hasattr(model, "calibrates_in_validate"):
        raise ValueError(f"--calibrate has no meaning for a {type(model).__name__}.")
    if run.data is None:
        raise ValueError(
            f"--calibrate needs validation data, and {run.checkpoint.path} names none."
        )
    with shadowed(model, calibrates_in_validate=True), run.preparation.held():
        validate_quietly(model, run.data, run.precision)
    if model.fitted_calibration() is None:
        raise ValueError(
            f"--calibrate needs {MIN_SAMPLES} validation images, labels or boxes, and for a "
            "threshold at least one that the model finds. Train with a higher val_fraction."
        )
