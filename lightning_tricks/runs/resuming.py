"""Making the states of Lightning's callbacks and optimizers right for a resumed run."""

from pathlib import PureWindowsPath
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_tricks.callbacks.base import Stateful, callbacks_of
from lightning_tricks.runs.overrides import changes, overruled
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.paths import absolute, as_path, lies_within
from lightning_tricks.storage.run_folder import RunFolder

PATH_KEYS = "best_model_path", "kth_best_model_path", "last_model_path"


class Resumption(Stateful):
    """Corrects a checkpoint's states before the other callbacks take them.

    Args:
        folder: The checkpoint's folder, if the run goes on in it.
        owns_places: Whether this very run chose the folders outside it that callbacks write to.
        changed: The flags that differ from the checkpoint's config.
    """

    def __init__(
        self, folder: RunFolder | None, owns_places: bool, changed: tuple[str, ...]
    ) -> None:
        self.folder = folder
        self.owns_places = owns_places
        self.changed = changed
        self._optimization: dict[str, Any] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        states = checkpoint["callbacks"]
        for saver in callbacks_of(trainer, ModelCheckpoint):
            state = states.pop(saver.state_key, None)
            # A new run has no claim to the files of the one that it starts from.
            if state and self._owns(saver):
                states[saver.state_key] = _relocated(state, saver)
        for stopper in callbacks_of(trainer, EarlyStopping):
            if state := states.get(stopper.state_key):
                self._continue_waiting(trainer, stopper, state)

    def _owns(self, saver: ModelCheckpoint) -> bool:
        if self.folder is None:
            return False
        is_inside = absolute(str(saver.dirpath)) == absolute(self.folder.checkpoints)
        return is_inside or self.owns_places or lies_within(str(saver.dirpath), self.folder.path)

    def _continue_waiting(
        self, trainer: Trainer, stopper: EarlyStopping, state: dict[str, Any]
    ) -> None:
        has_stopped = state["stopped_epoch"] > 0 or state.get("stopping_reason")
        if has_stopped and stopper.patience <= state["patience"]:
            if longer := {"trainer.max_epochs", "trainer.max_steps"} & set(self.changed):
                raise ValueError(
                    f"This run stopped early, so {longer.pop()} has no effect. To go on, also give "
                    "its EarlyStopping a larger patience."
                )
            trainer.should_stop = True
        elif has_stopped:
            state |= {"stopped_epoch": 0, "stopping_reason": 0, "stopping_reason_message": None}
        # Lightning would let the stored one beat the flag.
        state["patience"] = stopper.patience

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Compare the new optimizers with the run's first, before their state is restored."""
        now = _optimization(trainer)
        flags = [flag for flag in self.changed if flag.startswith("model.")]
        # A module with this member has said which arguments those are.
        if flags and not hasattr(pl_module, "restored_arguments"):
            if self._optimization is None:
                settings = {key for part in now.values() for key in part}
                flags = [f for f in flags if f.rpartition(".")[2] in {*settings, "learning_rate"}]
                if flags:
                    raise overruled(flags[0])
            elif differing := dict(changes(self._optimization, now)):
                raise overruled(f"With {', '.join(flags)}, {next(iter(differing))}")
        self._optimization = now

    def saved_state(self) -> dict[str, Any]:
        return {"optimization": self._optimization}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._optimization = state["optimization"]


def _optimization(trainer: Trainer) -> dict[str, Any]:
    """Return the plain settings of the optimizers and schedulers."""
    parts = {}
    for number, optimizer in enumerate(trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            peak = {"lr": group.get("initial_lr", group.get("lr"))}
            parts[f"optimizer {number}, group {index}"] = (
                group | peak | {"class": type(optimizer).__name__}
            )
    for number, config in enumerate(trainer.lr_scheduler_configs):
        parts[f"scheduler {number}"] = config.scheduler.state_dict()
    return {
        name: {key: repr(value) for key, value in part.items() if _is_setting(key, value)}
        for name, part in parts.items()
    }


def _is_setting(key: str, value: Any) -> bool:
    return not key.startswith("_") and isinstance(value, int | float | str | tuple)


def _relocated(state: dict[str, Any], saver: ModelCheckpoint) -> dict[str, Any]:
    """Point a state at the files of that name in the saver's folder, and at no others.

    Lightning deletes these paths as better checkpoints come, and forgets the best score once the
    folder has moved.
    """

    def moved(path: Any) -> str:
        # A `filename` may hold folders.
        old = PureWindowsPath(str(path))
        base = PureWindowsPath(str(state.get("dirpath")))
        steps = old.relative_to(base).parts if old.is_relative_to(base) else ()
        if not steps or ".." in steps or not old.name.endswith(saver.FILE_EXTENSION):
            return ""
        new = as_path(str(saver.dirpath)).joinpath(*steps)
        return str(new) if new.is_file() else ""

    scores = {moved(path): score for path, score in state.get("best_k_models", {}).items()}
    scores.pop("", None)
    for path in scores:
        # A kill may have come between a new best and the last checkpoint.
        newer = Checkpoint.read(path).content.get("callbacks", {}).get(saver.state_key, {})
        if newer.get("current_score") is not None:
            scores[path] = newer["current_score"]
    relocated = state | {key: moved(state.get(key)) for key in PATH_KEYS}
    relocated |= {"dirpath": saver.dirpath, "best_k_models": scores}
    if saver.monitor:
        ranked = sorted(scores, key=lambda path: float(scores[path]), reverse=saver.mode == "max")
        best, worst = (ranked[0], ranked[-1]) if ranked else ("", "")
        relocated |= {"best_model_path": best, "best_model_score": scores.get(best)}
        relocated |= {"kth_best_model_path": worst, "kth_value": scores.get(worst, saver.kth_value)}
    return relocated
