"""How the Trainer of a command reads and writes its checkpoints."""

from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.paths import as_path
from lightning_tricks.storage.torch_files import write_torch_file


class RunCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and then renames, and reads with our checks and migrations.

    Lightning's own goes through the system's temporary folder. From another file system that is a
    copy, over the previous checkpoint.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write_torch_file(as_path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        # A resumed run replaces the file.
        return Checkpoint.read(path, mapped=False).content
