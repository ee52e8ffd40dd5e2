"""Choosing a run's folder, and the checkpoints that go into it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.cli.arguments import SHIPPED, flag_values, take_flag
from lightning_tricks.storage.files import claim_folder, file_name
from lightning_tricks.tasks.task import Task


def is_run_folder(folder: Path) -> bool:
    return folder.name.startswith("version_") and (folder / "config.yaml").is_file()


def run_name(config: str) -> str:
    """Name a run after its first config: `nf_resnet-small` for `nf_resnet/small`."""
    path = Path("run" if config.startswith("{") else config).resolve()
    if path.is_relative_to(SHIPPED.resolve()):
        return f"{path.parent.name}-{path.stem}"
    return path.parent.parent.name if is_run_folder(path.parent) else path.stem


def choose_folder(command: str, args: Sequence[str], root: Path, ckpt_path: str | None) -> Path:
    """Claim `root/<name>/version_<n>`, unless a fit continues a run from its `last.ckpt`."""
    root = root.expanduser().resolve()
    configs = flag_values(args, "--config")
    name = run_name(configs[0]) if configs else "run"
    if ckpt_path and is_run_folder(earlier := Path(ckpt_path).resolve().parent.parent):
        name = earlier.parent.name
        elsewhere = flag_values(args, "--trainer.default_root_dir") and root not in earlier.parents
        # Going on from an earlier checkpoint must not replace the last one.
        if command == "fit" and Path(ckpt_path).name == "last.ckpt" and not elsewhere:
            return earlier
    parent = root / (name if command == "fit" else f"{name}-{command}")
    # The other ranks write nothing, and Lightning tells them where the checkpoints go.
    return rank_zero_only(claim_folder, default=parent / "version_")(parent, "version_")


def _job_mark(args: Sequence[str]) -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    own = take_flag(args, "--ckpt_path")[1]
    return job and f"slurm_{file_name(job)}_{hashlib.sha256(repr(own).encode()).hexdigest()[:8]}"


@contextmanager
def occupied(folder: Path, args: Sequence[str]) -> Iterator[None]:
    """Keep other commands out of a folder, and clear what a killed one left half written."""
    if rank_zero_only.rank:  # type: ignore[attr-defined]
        yield
        return
    # The system frees this lock when its process dies.
    lock = FileLock(folder / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(f"Another command is still running in {folder}.") from None
    try:
        for leftover in folder.rglob(".*.tmp"):
            leftover.unlink()
        if mark := _job_mark(args):
            (folder / mark).touch()
        yield
    finally:
        lock.release()


def requeued_checkpoint(root: Path, args: Sequence[str]) -> tuple[Path, Path] | None:
    """Return this command's folder and newest checkpoint from before SLURM restarted its job."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" or not (mark := _job_mark(args)):
        return None
    folders = [path.parent for path in root.expanduser().resolve().glob(f"*/*/{mark}")]
    saved = [
        (f, p)
        for f in folders
        for p in (*f.glob("checkpoints/last.ckpt"), *f.glob("hpc_ckpt_*.ckpt"))
    ]
    return max(saved, key=lambda pair: pair[1].stat().st_mtime, default=None)


def checkpoint_callbacks(model: LightningModule, present: list[Callback]) -> list[ModelCheckpoint]:
    """Return what is missing for `last.ckpt` and, if the model names a metric, `best.ckpt`."""
    # Lightning's `save_last` writes only along with a new best, so each gets its own callback.
    last = ModelCheckpoint(
        filename="last", enable_version_counter=False, save_on_train_epoch_end=True
    )
    wanted = [last]
    if isinstance(model, Task):
        best = ModelCheckpoint(
            filename="best",
            monitor=model.monitor,
            mode=model.monitor_mode,
            enable_version_counter=False,
            save_on_train_epoch_end=False,
        )
        wanted = [best, last]
    theirs = {old.state_key: old for old in present if isinstance(old, ModelCheckpoint)}
    if last.state_key in theirs:
        theirs[last.state_key].save_last = True
    return [new for new in wanted if new.state_key not in theirs]
