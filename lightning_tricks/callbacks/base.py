"""The base of every callback here, and the checks that they share."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_tricks.core.namespaces import has_class
from lightning_tricks.optim.weight_store import WeightStore
from lightning_tricks.storage.formats import (
    FORMAT_VERSION,
    displaced_weights,
    require_known_version,
    weight_records,
)

if TYPE_CHECKING:
    _BothNamespaces = lightning.pytorch.Callback
else:

    class _BothNamespaces(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass


class Callback(_BothNamespaces):
    """A callback that the Trainers of both of Lightning's namespaces accept.

    Any one of them makes a resumed run continue from the raw weights, also where the averager
    that put its average into the checkpoint is no longer attached.
    """

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and self is callbacks_of(trainer, Callback)[0]:
            _continue_from_raw_weights(trainer, pl_module, checkpoint)


class Stateful(Callback):
    """A callback whose state in checkpoints carries the version of its layout."""

    def saved_state(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain data."""
        return {}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Take over what `saved_state` returned."""

    def state_dict(self) -> dict[str, Any]:
        return self.saved_state() | {"version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_version(state_dict["version"])
        self.restore_state(state_dict)


def callbacks_of(trainer: Trainer, kind: type) -> list[Any]:
    """Return a Trainer's callbacks of one class, in their order."""
    attached = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in attached if isinstance(callback, kind)]


def _continue_from_raw_weights(
    trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
) -> None:
    if raw := displaced_weights(checkpoint):
        WeightStore(pl_module).write(raw)
    attached = {type(callback).__name__ for callback in callbacks_of(trainer, Callback)}
    for label, state in weight_records(checkpoint).items():
        if "average" in state and state["kind"] not in attached:
            rank_zero_warn(
                f"{label} is no longer among the callbacks. Training goes on from the raw "
                "weights, and new checkpoints will not hold that average."
            )


def pending_scaler(trainer: Trainer, optimizer: Optimizer) -> Any:
    """Return the scaler whose factor is still on the gradients just before a step, if any.

    Lightning leaves them scaled for an optimizer that unscales them itself.
    """
    unscales = getattr(optimizer, "_step_supports_amp_scaling", False)
    return getattr(trainer.precision_plugin, "scaler", None) if unscales else None


def refuse_flat_weights(trainer: Trainer, who: str) -> None:
    """Raise for the strategies under which a parameter is a slice of a flat buffer."""
    if has_class(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy"):
        raise ValueError(
            f"{who} cannot see the flattened weights of {type(trainer.strategy).__name__}. "
            "Shard with ModelParallelStrategy and fully_shard."
        )
