"""Keeping a temperature or a threshold with the very weights that it was fitted to."""

from dataclasses import asdict
from typing import Any

from lightning_tricks.answers.calibration import Calibration, in_use
from lightning_tricks.core.fingerprint import fingerprint
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.storage.formats import CALIBRATION_KEY
from lightning_tricks.tasks.task import Task


class CalibratedTask(Task):
    """A task that fits a `Calibration` at each validation of a fit.

    Each is filed under a fingerprint of the parameters. So whatever changes those, such as a
    further step, an average or a user's code, cannot leave a stale one in use.
    """

    #: What holds for weights that have none.
    default_calibration: Calibration
    #: Whether `validate` fits one too. `export --calibrate` sets it.
    calibrates_in_validate = False

    def __init__(self, compile: bool = False) -> None:
        super().__init__(compile)
        self._calibrations: dict[str, Calibration] = {}

    def fitted_calibration(self) -> Calibration | None:
        """Return what was fitted to the weights that the module holds now, if anything was."""
        return self._calibrations.get(fingerprint(self)) if self._calibrations else None

    def keep_calibration(self, calibration: Calibration) -> None:
        """Tie it to the weights that the module holds now."""
        self._calibrations[fingerprint(self)] = calibration

    @property
    def is_calibrating(self) -> bool:
        """Whether the running pass is one to fit on."""
        if self.trainer.state.fn == "fit":
            return not self.trainer.sanity_checking
        return self.calibrates_in_validate and self.trainer.validating

    def scored_calibration(self) -> Calibration:
        """Return what the running pass is to apply. Every rank must call this."""
        is_reported = self.writes_report and self.trainer.state.fn != "fit"
        if not (self.trainer.testing or is_reported):
            return self.default_calibration
        # Ranks with weights of their own must still log the same names.
        return from_all_ranks(in_use(self), self.trainer.world_size)[0]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if not self._calibrations:
            return
        # An averager has put the weights that serve into the checkpoint, but not into the module.
        weights = fingerprint(self, checkpoint["state_dict"])
        if calibration := self._calibrations.get(weights):
            checkpoint[CALIBRATION_KEY] = asdict(calibration) | {"weights": weights}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (stored := checkpoint.get(CALIBRATION_KEY)) is None:
            return
        calibration = Calibration.read(stored, self.default_calibration)
        if not isinstance(stored.get("weights"), str):
            raise ValueError("The stored calibration does not say which weights it belongs to.")
        self._calibrations[stored["weights"]] = calibration
