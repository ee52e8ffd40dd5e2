"""The names of a run's files."""

from dataclasses import dataclass
from pathlib import Path

from lightning_tricks.storage.paths import absolute

LAST, BEST = "last", "best"
CHECKPOINTS, FIGURES, SNAPSHOTS = "checkpoints", "figures", "snapshots"


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, on this machine or remote. Lightning's loggers lay theirs out alike."""

    path: Path

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        """Return the folder that holds a checkpoint, or its `checkpoints`."""
        parent = checkpoint.parent
        # `checkpoints` may be a link to another disk, so look at its name before following it.
        if parent.name != CHECKPOINTS:
            parent = absolute(parent)
        return cls(absolute(parent.parent) if parent.name == CHECKPOINTS else parent)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def recipes(self) -> Path:
        return self.path / "recipes.json"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb_id"

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    @property
    def last(self) -> Path:
        return self.checkpoints / f"{LAST}.ckpt"

    @property
    def figures(self) -> Path:
        return self.path / FIGURES

    @property
    def snapshots(self) -> Path:
        return self.path / SNAPSHOTS

    def report(self, split: str) -> Path:
        return self.path / f"{split}_report.html"

    def is_ours(self) -> bool:
        """Tell whether one of our commands made it. Any project may have a `config.yaml`."""
        return self.config.is_file() and (self.lock.exists() or self.metrics.exists())

    def default_checkpoint(self) -> Path:
        """Return `last.ckpt`, which no validation split has chosen, or else the only one."""
        found = sorted([*self.checkpoints.glob("*.ckpt"), *self.path.glob("*.ckpt")], key=str)
        for path in found:
            if path.stem == LAST or len(found) == 1:
                return path
        if not found:
            raise FileNotFoundError(f"There is no checkpoint in {self.path}, so it is no run.")
        names = ", ".join(path.name for path in found[:8])
        raise ValueError(f"{self.path} has no {LAST}.ckpt. Name one of its checkpoints: {names}.")


def run_of(checkpoint: Path) -> RunFolder | None:
    """Return the folder of our command that a checkpoint lies in, if it does."""
    folder = RunFolder.around(checkpoint)
    return folder if folder.is_ours() else None
