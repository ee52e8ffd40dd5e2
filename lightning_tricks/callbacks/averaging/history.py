"""Recording a run so that its averages can be chosen afterwards."""

import math
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.averaging.stored_history import (
    FOLDER_PREFIX,
    SWEPT_STARTS,
    StoredHistory,
    SumFiles,
    find_files,
    folders_around,
    steps_before,
)
from lightning_tricks.callbacks.averaging.tracking import Stage, WeightTracker
from lightning_tricks.callbacks.progress import Start, most_steps, steps_until_stop
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.history import least_needed
from lightning_tricks.reporting import run_folder
from lightning_tricks.storage.files import claim_folder, copy_file, write_text
from lightning_tricks.storage.paths import absolute, is_remote

Sums = dict[str, Tensor]


class AverageHistory(WeightTracker):
    """Record a run, so that any EMA or SWA of it can be rebuilt after `fit`.

    Memory holds the mean of the latest steps. Now and then that is added to a running sum, which
    is written to `history_<n>` in the run folder. Files are written more often near a point at
    which the run may stop, and are thinned out as they age. Training is not changed.

    Args:
        snapshots: How many files to keep. Each is in float64, since it is their small differences
            that count. Choose 16 to save space, and 32 for runs of more than 100,000 steps.
        every: Most steps between two files. It limits how short an average can be when a run
            stops without notice. By default it grows with the model and with the run.
        part: Patterns for the submodules to record, such as `generator`; by default all.
        device: Where to keep the copy, such as `cpu`; by default beside the weights.
        bn_batches: Most batches to use for the BatchNorm statistics of a rebuilt average.
    """

    def __init__(
        self,
        snapshots: int = 24,
        every: int | None = None,
        part: Patterns | None = None,
        device: str | None = None,
        bn_batches: int | None = None,
    ) -> None:
        if snapshots < 8:
            raise ValueError(f"snapshots must be at least 8, not {snapshots}")
        if every is not None and every < 1:
            raise ValueError(f"every must be positive, not {every}")
        self.snapshots = snapshots
        self.every = every
        self._nearby: list[Path] = []
        super().__init__(part, device, recompute=True, bn_batches=bn_batches)

    def reset(self) -> None:
        super().reset()
        #: The steps whose sums are kept.
        self._marks: list[int] = []
        #: The step of the newest file, after which the mean in memory begins. It is no mark if
        #: a fit began or ended there, so that resuming does not change the marks.
        self._written = 0
        #: Each epoch, with the number of steps before it.
        self._epochs: list[tuple[int, int]] = []
        self._files: SumFiles | None = None
        #: A loaded state, until training goes on in a folder of its own.
        self._resumed: dict[str, Any] | None = None
        self._is_writer = False

    def ema(self, decay: float) -> dict[str, Tensor]:
        """Return the parameters that `EMA(decay, warmup=False)` would hold, by name."""
        return self.stored().ema(decay).state["average"]

    def swa(self, start: Start) -> dict[str, Tensor]:
        """Return the mean of all steps from an epoch (int) or a fraction of them (float) on."""
        return self.stored().swa(start).state["average"]

    def stored(self) -> StoredHistory:
        """Return the history so far, whose averages can be loaded into a module."""
        return StoredHistory(self.state_dict(), None, self._files)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._nearby = folders_around(trainer.ckpt_path) if trainer.ckpt_path else []
        if trainer.is_global_zero:
            # Checkpoints may be kept apart from the logger's folders, where the history is.
            own = run_folder(trainer)
            self._nearby += [own, *own.parent.glob("version_*")]
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if self.count:
            self._resumed = state
            self._files = find_files(state, self._nearby)

    def take_over(self, state: dict[str, Any]) -> None:
        if self.count:
            self.store.follow(state["sum"])
            self._marks = list(state["marks"])
            self._epochs = list(state["epochs"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._is_writer = trainer.is_global_zero
        # A mean that starts on a mark is exact.
        length = most_steps(trainer)
        starts = SWEPT_STARTS if math.isfinite(length) else ()
        self._usual_starts = {steps_before(start, length) for start in starts}
        if self._resumed or self._files is None:
            self._open_folder(trainer)

    def _open_folder(self, trainer: Trainer) -> None:
        """Begin a folder. A resumed run gets its own, since the earlier one may have gone on."""
        earlier = self._files
        place = None
        if self._is_writer:
            place = claim_folder(absolute(run_folder(trainer)), FOLDER_PREFIX), uuid.uuid4().hex
        self._files = SumFiles(*trainer.strategy.broadcast(place))  # type: ignore[misc]
        if self._is_writer:
            write_text(self._files.marker, "")
        if self._is_writer and self._resumed:
            if earlier is None:
                rank_zero_warn(
                    f"The folder {self._resumed['folder']} was not found near the checkpoint. "
                    "Averages that begin before this step will be coarse."
                )
            for mark in self._marks:
                if earlier and earlier.path(mark).is_file():
                    copy_file(earlier.path(mark), self._files.path(mark))
            self._files.write(self.count, self._resumed["sum"])
        self._written = self.count
        self._resumed = None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if not self.stepped:
            return
        if not self._epochs or self._epochs[-1][0] != trainer.current_epoch:
            self._epochs.append((trainer.current_epoch, self.count))
        self.find_moving_weights()
        if self.count == self._written:
            self.store.start(self.store.parameters)
        else:
            share = 1 / (self.count + 1 - self._written)
            self.store.move_towards_live(self.store.parameters, share)
        self.count += 1
        if self._is_mark_due(trainer, batch_idx):
            self._marks.append(self.count)
            self._write()
            while len(self._marks) > self.snapshots:
                dropped = least_needed(self._marks, self._usual_starts)
                self._marks.remove(dropped)
                self._delete(dropped)

    def _is_mark_due(self, trainer: Trainer, batch_idx: int) -> bool:
        gap = self.count - (self._marks[-1] if self._marks else 0)
        ahead = steps_until_stop(trainer, batch_idx, self.count)
        longest = min(self._longest_gap(), self.count / 8, ahead / 2 + 1)
        return gap >= longest or self.count in self._usual_starts

    def _longest_gap(self) -> float:
        if self.every:
            return self.every
        assert self._files is not None
        # Writing must stay cheap beside the steps.
        size = sum(self.store.tensor(name).numel() for name in self.store.parameters)
        shortest = 250 if is_remote(self._files.folder) else 4
        return max(shortest, min(size / 50_000, 1000), self.count / 1000)

    def _sum(self) -> Sums:
        """Return the sum of all steps so far. During a fit, every rank must call this."""
        assert self._files is not None
        unwritten = self.count - self._written
        means = {}
        if unwritten:
            means = self.store.gathered({n: self.store.average(n) for n in self.store.parameters})
        if self.stage is Stage.TRAINING and not self._is_writer:
            return {}
        sums = self._files.read(self._written) if self._written else {}
        for name, mean in means.items():
            added = _double(mean).mul_(unwritten)
            name = self.store.own_name(name)
            sums[name] = added.add_(sums[name]) if self._written else added
        # Files sort their tensors by name.
        return {name: sums[name] for name in self.store.parameters}

    def _write(self) -> None:
        assert self._files is not None
        sums = self._sum()
        if self._is_writer:
            self._files.write(self.count, sums)
        if self._written not in self._marks:
            self._delete(self._written)
        self._written = self.count

    def _delete(self, step: int) -> None:
        if self._is_writer and self._files and step:
            self._files.path(step).unlink(missing_ok=True)

    def _edit_files(self, edit: Callable[[int, Sums], Sums]) -> None:
        """Replace some tensors in every file by what `edit` makes of its step and its sums."""
        for step in {*self._marks, self._written}:
            if self._is_writer and self._files and self._files.path(step).is_file():
                # Copies, since Windows cannot replace a file that is mapped.
                sums = {name: old.clone() for name, old in self._files.read(step).items()}
                self._files.write(step, sums | edit(step, sums))

    def _whole(self, parts: Sums) -> Sums:
        held = {name: self.store.hold(name, values) for name, values in parts.items()}
        whole = self.store.gathered(held)
        return {self.store.own_name(name): _double(values) for name, values in whole.items()}

    def on_followed(self, earlier: dict[str, Tensor]) -> None:
        super().on_followed(earlier)
        whole = self._whole(earlier)
        self._edit_files(lambda step, _: {name: step * values for name, values in whole.items()})

    def on_pruned(self, masks: dict[str, Tensor]) -> None:
        super().on_pruned(masks)
        whole = self._whole(masks)
        self._edit_files(lambda _, sums: {name: sums[name] * mask for name, mask in whole.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.count > self._written:
            self._write()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self.catch_up()
        # The other ranks may read the files from now on.
        trainer.strategy.barrier()

    def current_state(self) -> dict[str, Any]:
        if self._resumed:
            return self._resumed
        state = super().current_state()
        if self.count and self._files:
            names = {name: self.store.module_name(name) for name in self.store.parameters}
            state["folder"] = self._files.folder.name
            state["token"] = self._files.token
            state["marks"] = list(self._marks)
            state["epochs"] = list(self._epochs)
            state["renamed"] = {own: name for own, name in names.items() if own != name}
            dtypes = {self.store.tensor(name).dtype for name in names}
            state["double"] = torch.float64 in dtypes
            state["sum"] = self._sum()
        return state


def _double(values: Tensor) -> Tensor:
    return values.cpu().to(torch.promote_types(values.dtype, torch.float64), copy=True)
