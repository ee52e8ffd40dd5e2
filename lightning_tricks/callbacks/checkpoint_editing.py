"""Reaching every checkpoint of a fit, weights-only ones too."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback, callbacks_of
from lightning_tricks.storage.formats import AVERAGED_KEY, CLASSES_KEY, PRECISION_KEY
from lightning_tricks.storage.specs import class_path


class CheckpointEditor(Callback):
    """A callback whose `edit_checkpoint` sees each checkpoint before it is written.

    For a weights-only checkpoint Lightning calls no callback, so this goes through the module.
    """

    def edit_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Change a checkpoint in place, or raise to keep it from being written."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        _SaveHook.install(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        _SaveHook.remove(pl_module)


def describe_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Note the precision and classes of a checkpoint's run, and which averages it serves."""
    parts = {"model": trainer.lightning_module, "data": getattr(trainer, "datamodule", None)}
    checkpoint[CLASSES_KEY] = {
        key: class_path(part) for key, part in parts.items() if part is not None
    }
    checkpoint[PRECISION_KEY] = trainer.precision
    averaged = [getattr(editor, "served_label", None) for editor in _editors(trainer)]
    checkpoint[AVERAGED_KEY] = [label for label in averaged if label]


def _editors(trainer: Trainer) -> list[CheckpointEditor]:
    return callbacks_of(trainer, CheckpointEditor)


class _SaveHook:
    """Stands in front of a module's `on_save_checkpoint` during one Trainer's fit."""

    def __init__(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trainer = trainer
        self.pl_module = pl_module
        self.shadowed = vars(pl_module).get("on_save_checkpoint")

    @classmethod
    def install(cls, trainer: Trainer, pl_module: LightningModule) -> None:
        cls.remove(pl_module)
        vars(pl_module)["on_save_checkpoint"] = cls(trainer, pl_module)

    @classmethod
    def remove(cls, pl_module: LightningModule) -> None:
        if isinstance(hook := vars(pl_module).get("on_save_checkpoint"), cls):
            del vars(pl_module)["on_save_checkpoint"]
            if hook.shadowed:
                vars(pl_module)["on_save_checkpoint"] = hook.shadowed

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        # After a crash the hook stays for a last checkpoint, but must not serve another Trainer.
        if self.trainer is not None and self.pl_module.trainer is self.trainer:
            for editor in _editors(self.trainer):
                editor.edit_checkpoint(self.trainer, checkpoint)
            describe_weights(self.trainer, checkpoint)
        if self.shadowed:
            self.shadowed(checkpoint)
        else:
            type(self.pl_module).on_save_checkpoint(self.pl_module, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module must not drag the Trainer along.
        return vars(self) | {"trainer": None}
