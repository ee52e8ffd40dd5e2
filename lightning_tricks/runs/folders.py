"""Choosing a run's folder, and keeping other commands out of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.storage.files import claim_folder, file_name
from lightning_tricks.storage.paths import PathLike, absolute, is_remote, lies_within
from lightning_tricks.storage.run_folder import RunFolder, run_of

DEFAULT_ROOT = "runs"
VERSION = "version_"


def name_of(folder: RunFolder) -> str:
    """Return what a run is called: `nf_resnet-small` for `runs/nf_resnet-small/version_0`."""
    return folder.path.parent.name if folder.path.name.startswith(VERSION) else folder.path.name


def continued_folder(checkpoint: Path, root: PathLike | None = None) -> RunFolder | None:
    """Return the folder that a resume goes on in, or None if it starts one.

    Going on from an earlier checkpoint must not replace the last one, and a `root` that the user
    names must hold the run.
    """
    folder = run_of(checkpoint)
    if folder is None or (root is not None and not lies_within(folder.path, root)):
        return None
    return folder if absolute(checkpoint) == absolute(folder.last) else None


def new_folder(command: str, name: str, root: PathLike | None, source: Path | None) -> RunFolder:
    """Claim `root/<name>/version_<n>`. A run from the checkpoint `source` takes that run's name."""
    earlier = run_of(source) if source else None
    name = name_of(earlier) if earlier else name
    parent = absolute(root or DEFAULT_ROOT) / (name if command == "fit" else f"{name}-{command}")
    if command == "fit" and root is None and earlier and earlier.path.name.startswith(VERSION):
        parent = earlier.path.parent
    # The other ranks write nothing, and Lightning tells them where the checkpoints go.
    return RunFolder(rank_zero_only(claim_folder, default=parent / VERSION)(parent, VERSION))


def job_mark(identity: str) -> str | None:
    """Name the file by which a SLURM job finds the folder of one of its commands again."""
    job = os.environ.get("SLURM_JOB_ID")
    return f"slurm_{file_name(job)}_{identity}" if job else None


@contextmanager
def occupied(folder: RunFolder, mark: str | None = None) -> Iterator[None]:
    """Keep other commands out of a folder, and clear what a killed one left half written."""
    if rank_zero_only.rank:  # type: ignore[attr-defined]
        yield
        return
    with _locked(folder):
        if mark:
            (folder.path / mark).write_bytes(b"")
        yield


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    # An object store has no locks, and no half-written files either.
    if is_remote(folder.path):
        yield
        return
    # The system frees this lock when its process dies.
    lock = FileLock(folder.lock, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(f"Another command is still running in {folder.path}.") from None
    try:
        for leftover in folder.path.rglob(".*.[0-9]*.tmp"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def requeued_checkpoint(root: PathLike | None, mark: str | None) -> Path | None:
    """Return a command's newest checkpoint from before SLURM restarted its job."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" or not mark:
        return None
    saved: list[Path] = []
    for path in absolute(root or DEFAULT_ROOT).glob(f"*/*/{mark}"):
        folder = RunFolder(path.parent)
        saved += folder.checkpoints.glob(folder.last.name)
        saved += folder.path.glob("hpc_ckpt_*.ckpt")
    return max(saved, key=lambda path: path.stat().st_mtime, default=None)
