"""Ensembles from a single run, whose members are saved at the minima of a cyclic rate."""

import re
from bisect import bisect_right
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.base import Stateful, refuse_flat_weights
from lightning_tricks.callbacks.progress import Start, check_start, is_past, run_position, timers
from lightning_tricks.callbacks.rates import RateCallback
from lightning_tricks.core import shards
from lightning_tricks.core.finite import first_non_finite
from lightning_tricks.core.names import plain_name
from lightning_tricks.optim.schedules import (
    cycle_bounds,
    snapshot_factor,
    triangle_rate,
    triangle_turns,
)
from lightning_tricks.reporting import run_folder
from lightning_tricks.storage.files import claim_folder, copy_file
from lightning_tricks.storage.paths import PathLike, absolute, as_path, is_remote
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.weight_files import write_safetensors

MEMBER_NAME = re.compile(r"member_\d+\.safetensors")


def find_member(saved: PathLike, checkpoint: PathLike) -> Path:
    """Return a member that a checkpoint names. Their run folder may have moved since."""
    path = as_path(saved)
    if not MEMBER_NAME.fullmatch(path.name):
        raise ValueError(f"{checkpoint} names {path}, which is no member of an ensemble.")
    places = [folder / path.parent.name / path.name for folder in absolute(checkpoint).parents[:2]]
    # A checkpoint may not send us to a host.
    if not is_remote(path):
        places.append(path)
    for place in places:
        if place.is_file():
            return place
    raise FileNotFoundError(
        f"{checkpoint} needs the ensemble member {path}. Put its folder beside the checkpoints."
    )


class MemberCollector(RateCallback, Stateful):
    """Saves the module's raw weights as safetensors when the run passes certain steps.

    Attributes:
        members: The files written so far, for `Ensemble.from_files`.
    """

    def __init__(self, directory: str | Path | None) -> None:
        self.directory = directory
        self.members: list[Path] = []
        self._passed = 0
        self._is_starting = True
        self._run: str | None = None

    def save_points(self, total_steps: int) -> list[int]:
        """Return the numbers of steps after which a member is saved."""
        raise NotImplementedError

    def position(self, trainer: Trainer, batches: int) -> tuple[int, int]:
        return run_position(trainer, batches, type(self).__name__)

    def reset(self) -> None:
        self.members = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_weights(trainer, type(self).__name__)
            if trainer.global_step == 0:
                self.reset()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.position(trainer, 0)
        self._is_starting = True
        chosen = str(self._choose_folder(trainer)) if trainer.is_global_zero else ""
        self._folder = as_path(trainer.strategy.broadcast(chosen))
        if not self.members and self._holds_others(self._folder) and not trainer.ckpt_path:
            raise ValueError(
                f"{self._folder} holds another run's members. Choose another directory."
            )
        # A run that is resumed in another folder takes its earlier members along.
        earlier = self.members
        self.members = [self._member_path(number + 1) for number in range(len(earlier))]
        for old, new in zip(earlier, self.members, strict=True):
            if trainer.is_global_zero and not new.exists():
                copy_file(find_member(old, trainer.ckpt_path or ""), new)
        self._run = str(absolute(run_folder(trainer)))

    def _member_path(self, number: int) -> Path:
        return self._folder / f"member_{number:03d}.safetensors"

    def _holds_others(self, folder: Path) -> bool:
        own = {path.name for path in self.members}
        return any(path.name not in own for path in folder.glob("*.safetensors"))

    def _choose_folder(self, trainer: Trainer) -> Path:
        run = absolute(run_folder(trainer))
        if self.directory is not None:
            folder = absolute(self.directory)
            # From an earlier checkpoint, a new run would write over the later members of the first.
            if trainer.ckpt_path and self._run != str(run) and self._holds_others(folder):
                taken = folder
                folder = claim_folder(folder.parent, f"{folder.name}_")
                rank_zero_warn(f"{taken} holds later members of another run. These go to {folder}.")
            return folder
        if self.members and absolute(self.members[0].parent).parent == run:
            return self.members[0].parent
        # Runs without a logger share a folder, and must not overwrite each other's members.
        if self._holds_others(RunFolder(run).snapshots) and not trainer.ckpt_path:
            return claim_folder(run, "snapshots_")
        return RunFolder(run).snapshots

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        # Under a time limit the points move, and one may be passed between two batches.
        if self._is_starting or not timers(trainer):
            self._is_starting = False
            self._passed = self._points_passed(trainer, batch_idx)[0]

    def _points_passed(self, trainer: Trainer, batches: int) -> tuple[int, int]:
        """Count the save points that are over, and the steps."""
        done, total = self.position(trainer, batches)
        return bisect_right(self.save_points(total), done), done

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        passed, step = self._points_passed(trainer, batch_idx + 1)
        if passed > self._passed:
            self._passed = passed
            self._save(trainer, pl_module, step)

    def _save(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        if name := first_non_finite(pl_module):
            raise FloatingPointError(f"Training diverged: by step {step}, {name} is not finite.")
        weights = {
            plain_name(key): shards.whole(value).cpu()
            for key, value in pl_module.state_dict().items()
            if isinstance(value, Tensor)
        }
        path = self._member_path(len(self.members) + 1)
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            moment = {"epoch": str(trainer.current_epoch), "step": str(step)}
            write_safetensors(path, weights, moment)
        trainer.strategy.barrier()
        self.members.append(path)

    def saved_state(self) -> dict[str, Any]:
        members = [str(path) for path in self.members]
        return {"kind": type(self).__name__, "members": members, "run": self._run}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.members = [as_path(path) for path in state["members"]]
        self._run = state.get("run")


class SnapshotEnsemble(MemberCollector):
    """Anneal the rate along a cosine `cycles` times, and save a member at the end of each.

    Huang et al., arXiv 1704.00109. The rate changes with every step, and replaces the module's
    own schedule.

    Args:
        cycles: Number of cycles, and so of members.
        lr: Rate at the start of each cycle; by default the optimizer's.
        directory: Where members go; by default `snapshots` in the run folder.
    """

    def __init__(
        self, cycles: int = 5, lr: float | None = None, directory: str | Path | None = None
    ) -> None:
        if cycles < 1 or (lr is not None and lr <= 0):
            raise ValueError(f"cycles and lr must be positive, but are {cycles} and {lr}")
        super().__init__(directory)
        self.cycles, self.lr = cycles, lr

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = self.position(trainer, 0)[1]
        if total < self.cycles and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise ValueError(f"A run of {total} steps cannot hold {self.cycles} cycles.")
        super().on_train_start(trainer, pl_module)

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float:
        step, total = self.position(trainer, batch_idx)
        return (self.lr or initial) * snapshot_factor(step, total, min(self.cycles, total))

    def save_points(self, total_steps: int) -> list[int]:
        return cycle_bounds(total_steps, self.cycles)[1:]


class FastGeometricEnsemble(MemberCollector):
    """From `start` on, move the rate down and up in straight lines, and save a member at each low.

    Garipov et al., arXiv 1802.10026. The module's own schedule runs until `start`. The cycles
    are fitted into the rest of the run so that it ends on the last member.

    Args:
        start: An epoch index (int) or a fraction of the run (float).
        cycles: Number of cycles, and so of members. The paper's last 2 to 4 epochs each.
        lr_max: Rate at the start of a cycle; by default half the optimizer's initial rate.
        lr_min: Rate in its middle; by default a hundredth of `lr_max`.
        directory: Where members go; by default `snapshots` in the run folder.
    """

    def __init__(
        self,
        start: Start = 0.8,
        cycles: int = 4,
        lr_max: float | None = None,
        lr_min: float | None = None,
        directory: str | Path | None = None,
    ) -> None:
        if cycles < 1 or (lr_max is not None and lr_max <= 0):
            raise ValueError(f"cycles and lr_max must be positive, but are {cycles} and {lr_max}")
        if lr_min is not None and not 0 <= lr_min < (lr_max or float("inf")):
            raise ValueError(f"lr_min must lie between 0 and lr_max, not {lr_min}")
        super().__init__(directory)
        self.start, self.cycles = check_start(start), cycles
        self.lr_max, self.lr_min = lr_max, lr_min
        self._first_step: int | None = None

    def reset(self) -> None:
        super().reset()
        self._first_step = None

    def _turns(self, total_steps: int) -> list[int]:
        if self._first_step is None:
            return []
        steps = max(1, total_steps - self._first_step)
        turns = triangle_turns(steps, max(1, min(self.cycles, steps // 2)))
        return [self._first_step + turn for turn in turns]

    def rate(self, trainer: Trainer, batch_idx: int, initial: float) -> float | None:
        step, total = self.position(trainer, batch_idx)
        if self._first_step is None:
            if not is_past(self.start, trainer, trainer.current_epoch, steps=(step + 1, total)):
                return None
            self._first_step = step
        high = self.lr_max or initial / 2
        low = high / 100 if self.lr_min is None else self.lr_min
        return triangle_rate(step, self._turns(total), high, low)

    def save_points(self, total_steps: int) -> list[int]:
        return [turn + 1 for turn in self._turns(total_steps)[1::2]]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self.members) < self.cycles:
            rank_zero_warn(
                f"The run had room for {len(self.members)} of {self.cycles} cycles after "
                f"start={self.start}."
            )

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"first_step": self._first_step}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self._first_step = state["first_step"]
