"""The base of every callback here, and the checks that they share."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from torch.optim import Optimizer

from lightning_tricks.core.namespaces import has_class

# The layout of what the callbacks store in a checkpoint.
STATE_VERSION = 1

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both of Lightning's namespaces accept."""


def pending_scaler(trainer: lightning.pytorch.Trainer, optimizer: Optimizer) -> Any:
    """Return the scaler whose factor is still on the gradients just before a step, if any.

    Lightning leaves them scaled for an optimizer that unscales them itself.
    """
    unscales = getattr(optimizer, "_step_supports_amp_scaling", False)
    return getattr(trainer.precision_plugin, "scaler", None) if unscales else None


def check_version(state: dict[str, Any]) -> None:
    if state["version"] > STATE_VERSION:
        raise ValueError("The checkpoint was written by a newer lightning_tricks. Upgrade it.")


def refuse_flat_weights(trainer: lightning.pytorch.Trainer, who: str) -> None:
    """Raise for the strategies under which a parameter is a slice of a flat buffer."""
    if has_class(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy"):
        raise ValueError(
            f"{who} cannot see the flattened weights of {type(trainer.strategy).__name__}. "
            "Shard with ModelParallelStrategy and fully_shard."
        )
