"""The checkpoints that every run gets."""

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_tricks.core.metrics import monitored
from lightning_tricks.storage.run_folder import BEST, LAST


class LastCheckpoint(ModelCheckpoint):
    """Writes `last.ckpt` after every epoch. Lightning's `save_last` does so only with a new best.

    As a class of its own, its state never collides with that of a user's `ModelCheckpoint`.
    """

    def __init__(self) -> None:
        super().__init__(filename=LAST, enable_version_counter=False, save_on_train_epoch_end=True)


def checkpoint_callbacks(model: LightningModule, present: list[Callback]) -> list[ModelCheckpoint]:
    """Return what is missing for `last.ckpt` and, if the model names a metric, `best.ckpt`."""
    theirs = [callback for callback in present if isinstance(callback, ModelCheckpoint)]
    for saver in theirs:
        _keep_off_last(saver)
    added: list[ModelCheckpoint] = []
    metric, mode = monitored(model) or (None, None)
    if metric and not mode:
        raise ValueError(f"Is more of {metric} better? Set the module's monitor_mode to say so.")
    if mode:
        best = ModelCheckpoint(
            filename=BEST,
            monitor=metric,
            mode=mode,
            enable_version_counter=False,
            save_on_train_epoch_end=False,
        )
        if not any(old.state_key == best.state_key or _writes(old, BEST) for old in theirs):
            added.append(best)
    return [*added, LastCheckpoint()]


def _writes(saver: ModelCheckpoint, name: str) -> bool:
    return saver.dirpath is None and saver.filename == name


def _keep_off_last(saver: ModelCheckpoint) -> None:
    """Make sure that `last.ckpt` is always the last epoch, with all that a resume needs."""
    if _writes(saver, LAST) and (saver.save_weights_only or saver.monitor):
        raise ValueError(
            f"{LAST}.ckpt is for resuming. Give your ModelCheckpoint another filename."
        )
    if saver.save_last and saver.save_weights_only and saver.dirpath is None:
        saver.CHECKPOINT_NAME_LAST = f"{LAST}_weights"
